//===- ArtifactParts.h - What the artifact's writers share ------*- C++ -*-===//

#ifndef QUIPC_LIB_PIPELINE_ARTIFACTPARTS_H
#define QUIPC_LIB_PIPELINE_ARTIFACTPARTS_H

#include "quipc/Format/Artifact_generated.h"
#include "quipc/Pipeline/Pipeline.h"

namespace quipc {

template <typename T>
T &append(std::vector<std::unique_ptr<T>> &list) {
  return *list.emplace_back(std::make_unique<T>());
}

/// Emits and compiles the kernels of all devices.
mlir::LogicalResult addKernels(mlir::ModuleOp module,
                               const CompileOptions &options,
                               fb::ArtifactT &artifact);

} // namespace quipc

#endif // QUIPC_LIB_PIPELINE_ARTIFACTPARTS_H
