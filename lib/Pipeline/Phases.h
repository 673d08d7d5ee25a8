//===- Phases.h - The pipeline in parts -------------------------*- C++ -*-===//

#ifndef QUIPC_LIB_PIPELINE_PHASES_H
#define QUIPC_LIB_PIPELINE_PHASES_H

#include "quipc/Pipeline/Pipeline.h"

namespace quipc {

/// How hard to save memory. An absent limit costs no time.
struct MemoryLimits {
  /// For a chunk of logits.
  std::optional<int64_t> chunkBytes;
  /// For the temporaries that are live at once.
  std::optional<int64_t> liveBytes;
};

/// Runs the phases from `first` to `last`.
mlir::LogicalResult runPhases(mlir::ModuleOp module,
                              const CompileOptions &options,
                              MemoryLimits limits, Phase first, Phase last);

struct FittedModule {
  MemoryLimits limits;
  mlir::OwningOpRef<mlir::ModuleOp> packed;
};

/// Finds the mildest limits with which a prepared module fits the budget, or
/// says what would do.
mlir::FailureOr<FittedModule> fitBudget(mlir::ModuleOp module,
                                        const CompileOptions &options);

} // namespace quipc

#endif // QUIPC_LIB_PIPELINE_PHASES_H
