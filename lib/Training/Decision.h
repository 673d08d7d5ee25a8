//===- Decision.h - Whether a step is applied -------------------*- C++ -*-===//

#ifndef QUIPC_LIB_TRAINING_DECISION_H
#define QUIPC_LIB_TRAINING_DECISION_H

#include "quipc/Transforms/StepEditor.h"

namespace quipc {

/// Scalars that are the same on all devices and ranks.
struct Decision {
  /// The step's last function, which computes them.
  mlir::func::FuncOp update;
  mlir::Value applies, norm;
  /// What the gradients have to be multiplied by, or null.
  mlir::Value unscaling;
};

/// Ends the step with all of its update but that of the weights and buffers.
/// `gradients` are those that this device counts in the norm, and `shards`
/// likewise, of which the other ranks have the rest.
Decision decideStep(StepEditor &editor, llvm::ArrayRef<quip::StateOp> gradients,
                    llvm::ArrayRef<quip::StateOp> shards, bool skipNonfinite);

} // namespace quipc

#endif // QUIPC_LIB_TRAINING_DECISION_H
