//===- OwnLosses.h - Sums and averages of the parts' own losses -*- C++ -*-===//

#ifndef QUIPC_LIB_TRAINING_OWNLOSSES_H
#define QUIPC_LIB_TRAINING_OWNLOSSES_H

#include "quipc/Transforms/StepEditor.h"

namespace quipc {

/// Makes `function`'s loss and metrics add up, or average, over the parts. A
/// part with nothing to count adds 0 instead of 0 / 0, unless all are so.
void combineOwnLosses(mlir::func::FuncOp function, bool averages,
                      StepEditor &editor);

/// Gives all ranks the first one's values of the buffers that `function` has
/// written, as DDP does before the next forward pass.
void shareFirstRanksBuffers(mlir::func::FuncOp function, StepEditor &editor);

} // namespace quipc

#endif // QUIPC_LIB_TRAINING_OWNLOSSES_H
