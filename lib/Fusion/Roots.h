//===- Roots.h - Which values get memory ------------------------*- C++ -*-===//

#ifndef QUIPC_LIB_FUSION_ROOTS_H
#define QUIPC_LIB_FUSION_ROOTS_H

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace quipc {

/// Chooses the values that are computed once. Each of the others is computed
/// again wherever it is needed, from the roots before it. A root that only its
/// own kernel reads is never stored. Inserts `quip.copy` where a value needs
/// memory of its own.
llvm::DenseSet<mlir::Value> chooseRoots(mlir::func::FuncOp function);

} // namespace quipc

#endif // QUIPC_LIB_FUSION_ROOTS_H
