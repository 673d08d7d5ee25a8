//===- Plan.h - What a step trains and needs --------------------*- C++ -*-===//

#ifndef QUIPC_LIB_PIPELINE_PLAN_H
#define QUIPC_LIB_PIPELINE_PLAN_H

#include "mlir/IR/BuiltinOps.h"
#include "quipc/Format/Artifact_generated.h"

namespace quipc {

/// The artifact's `plan`, as JSON.
std::string describePlan(mlir::ModuleOp module, const fb::ArtifactT &artifact);

} // namespace quipc

#endif // QUIPC_LIB_PIPELINE_PLAN_H
