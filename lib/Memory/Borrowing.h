//===- Borrowing.h - Activations in the gradients' memory -------*- C++ -*-===//

#ifndef QUIPC_LIB_MEMORY_BORROWING_H
#define QUIPC_LIB_MEMORY_BORROWING_H

#include "dialects/Quip/QuipOps.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace quipc {

/// Places temporaries that are live at the program's peak in gradients that it
/// writes only after their last use. Gives their bytes.
int64_t borrowGradients(mlir::func::FuncOp program,
                        llvm::ArrayRef<quip::StateOp> gradients);

} // namespace quipc

#endif // QUIPC_LIB_MEMORY_BORROWING_H
