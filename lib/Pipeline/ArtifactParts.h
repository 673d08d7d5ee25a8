//===- ArtifactParts.h - The parts of the artifact's writer -----*- C++ -*-===//

#ifndef QUIPC_LIB_PIPELINE_ARTIFACTPARTS_H
#define QUIPC_LIB_PIPELINE_ARTIFACTPARTS_H

#include "quipc/Pipeline/Pipeline.h"
#include "quipc/Providers/Addresses.h"

namespace quipc {

template <typename Item>
Item &append(std::vector<std::unique_ptr<Item>> &items) {
  return *items.emplace_back(std::make_unique<Item>());
}

/// The artifact's number for each generated or external kernel of any device.
using KernelNumbers = llvm::DenseMap<mlir::Operation *, uint32_t>;

/// Compiles them too, and calls `meanwhile` once they have their numbers.
mlir::LogicalResult addKernels(
    mlir::ModuleOp module, const CompileOptions &options,
    fb::ArtifactT &artifact,
    llvm::function_ref<mlir::LogicalResult(const KernelNumbers &)> meanwhile);

mlir::LogicalResult addPrograms(mlir::ModuleOp module, uint32_t device,
                                const Addresses &addresses,
                                const KernelNumbers &kernels,
                                fb::ArtifactT &artifact);

} // namespace quipc

#endif // QUIPC_LIB_PIPELINE_ARTIFACTPARTS_H
