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

/// An untimed choice has more than one only for other cards, which an artifact
/// without PTX does not serve.
inline llvm::MutableArrayRef<mlir::Region>
getKeptAlternatives(qexec::ChoiceOp choice, bool onAnyCard) {
  return onAnyCard || choice.getTimed() ? choice.getAlternatives()
                                        : choice.getAlternatives().take_front();
}

/// Compiles them too, and calls `meanwhile` once they have their numbers.
mlir::LogicalResult addKernels(
    mlir::ModuleOp module, const CompileOptions &options,
    fb::ArtifactT &artifact,
    llvm::function_ref<mlir::LogicalResult(const KernelNumbers &)> meanwhile);

mlir::LogicalResult addPrograms(mlir::ModuleOp module,
                                const CompileOptions &options, uint32_t device,
                                const Addresses &addresses,
                                const KernelNumbers &kernels,
                                fb::ArtifactT &artifact);

} // namespace quipc

#endif // QUIPC_LIB_PIPELINE_ARTIFACTPARTS_H
