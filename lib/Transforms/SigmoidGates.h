//===- SigmoidGates.h - Gates that are spelled with tanh --------*- C++ -*-===//

#ifndef QUIPC_LIB_TRANSFORMS_SIGMOIDGATES_H
#define QUIPC_LIB_TRANSFORMS_SIGMOIDGATES_H

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace quipc {

/// p (1 + tanh q) is 2p sigmoid(2q). With its gradient that takes half as many
/// instructions, and it does not cancel where tanh is near -1.
void gateWithSigmoids(mlir::func::FuncOp function);

} // namespace quipc

#endif // QUIPC_LIB_TRANSFORMS_SIGMOIDGATES_H
