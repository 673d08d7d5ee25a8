//===- Phases.h - The pipeline in parts -------------------------*- C++ -*-===//

#ifndef QUIPC_LIB_PIPELINE_PHASES_H
#define QUIPC_LIB_PIPELINE_PHASES_H

#include "StateLayouts.h"

namespace quipc {

/// How hard to save memory. An absent limit costs no time.
struct MemoryLimits {
  /// For a chunk of logits, or of an MLP's wide values.
  std::optional<int64_t> chunkBytes;
  /// For the temporaries that are live at once.
  std::optional<int64_t> liveBytes;
  /// For the decoded weights that are kept.
  int64_t decodedBytes = 0;
  /// Whether forgotten residual sums are computed for each of their readers.
  bool fusesChains = false;
  /// For the temporaries that wait on the host.
  int64_t parkedBytes = 0;
  StateLayout state = {};
};

/// Runs the phases from `first` to `last`.
mlir::LogicalResult runPhases(mlir::ModuleOp module,
                              const CompileOptions &options,
                              MemoryLimits limits, Phase first, Phase last);

/// Gives `module` the contents and the attributes of `other`.
inline void takeModule(mlir::ModuleOp module, mlir::ModuleOp other) {
  module.getBodyRegion().takeBody(other.getBodyRegion());
  module->setAttrs(other->getAttrs());
}

/// A copy of a prepared module without the variants whose inputs are nowhere
/// larger than another's. Null if it has none such.
mlir::OwningOpRef<mlir::ModuleOp> keepLargestVariants(mlir::ModuleOp module);

struct FittedModule {
  /// For each device. They all have the same chunks.
  llvm::SmallVector<MemoryLimits> limits;
  mlir::OwningOpRef<mlir::ModuleOp> packed;
};

/// Finds the mildest limits with which a prepared module fits the budgets, if
/// it has any, or says what would do.
mlir::FailureOr<FittedModule> fitBudget(mlir::ModuleOp module,
                                        const CompileOptions &options);

} // namespace quipc

#endif // QUIPC_LIB_PIPELINE_PHASES_H
