//===- OwnLosses.h - Sums and averages of the parts' own losses -*- C++ -*-===//

#ifndef QUIPC_LIB_TRAINING_OWNLOSSES_H
#define QUIPC_LIB_TRAINING_OWNLOSSES_H

#include "quipc/Transforms/StepEditor.h"

namespace quipc {

/// The function for the short micro-batch that follows those of `function`, or
/// null.
mlir::func::FuncOp findContinuation(mlir::func::FuncOp function,
                                    StepEditor &editor);

/// Makes the loss and the metrics of `function`, and of its continuation, add
/// up or average over the parts. A part with nothing to count adds 0 instead of
/// 0 / 0, unless all are so.
void combineOwnLosses(mlir::func::FuncOp function, bool averages,
                      StepEditor &editor);

} // namespace quipc

#endif // QUIPC_LIB_TRAINING_OWNLOSSES_H
