//===- Routes.h - The experts that tokens chose, as results -----*- C++ -*-===//

#ifndef QUIPC_LIB_TRAINING_ROUTES_H
#define QUIPC_LIB_TRAINING_ROUTES_H

#include "quipc/Transforms/StepEditor.h"

namespace quipc {

/// Stores each layer's choices for every micro-batch, so that a verification
/// can tell rounding from a fault. The batch must have been split.
void reportRoutes(mlir::func::FuncOp function, StepEditor &editor);

} // namespace quipc

#endif // QUIPC_LIB_TRAINING_ROUTES_H
