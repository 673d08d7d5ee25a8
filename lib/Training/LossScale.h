//===- LossScale.h - Keeps fp16 gradients in range --------------*- C++ -*-===//
//
// Backward starts from the scale instead of 1, so the gradient states hold
// scaled values until the update, or the end of a `gradients` program.
//
//===----------------------------------------------------------------------===//

#ifndef QUIPC_LIB_TRAINING_LOSSSCALE_H
#define QUIPC_LIB_TRAINING_LOSSSCALE_H

#include "quipc/Transforms/StepEditor.h"

namespace quipc {

/// The f64 scalar that takes the scale out again; null without a scale.
mlir::Value buildUnscaling(StepEditor &editor, Inserter &b);

void unscaleReportedGradients(StepEditor &editor,
                              llvm::ArrayRef<quip::StateOp> gradients);

/// Halves the scale after an overflow, and doubles it after many steps that
/// were applied.
void adaptLossScale(StepEditor &editor, Inserter &b, mlir::Value overflows,
                    mlir::Value applies);

} // namespace quipc

#endif // QUIPC_LIB_TRAINING_LOSSSCALE_H
