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

/// How long to go on with a module that does not fit as it is.
enum class Effort : uint8_t { None, IfStateFits, Full };

struct Attempt {
  std::optional<FittedModule> fitted;
  /// Or else the device that is furthest over its budget, as last planned.
  mlir::OwningOpRef<mlir::ModuleOp> worst = {};
  size_t device = 0;
  int64_t excess = 0;
};

/// Looks for the mildest limits with which a prepared module fits the budgets,
/// if it has any.
mlir::FailureOr<Attempt> attemptBudget(mlir::ModuleOp module,
                                       const CompileOptions &options,
                                       Effort effort);
/// Says what would do.
mlir::LogicalResult refuseBudget(const Attempt &attempt,
                                 const CompileOptions &options);

/// Attempts one level of sharding after another, and refuses if none fits.
mlir::FailureOr<FittedModule> fitBudget(mlir::ModuleOp module,
                                        const CompileOptions &options);

} // namespace quipc

#endif // QUIPC_LIB_PIPELINE_PHASES_H
