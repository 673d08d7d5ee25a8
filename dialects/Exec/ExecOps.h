//===- ExecOps.h - The qexec dialect ----------------------------*- C++ -*-===//

#ifndef QUIPC_DIALECTS_EXEC_EXECOPS_H
#define QUIPC_DIALECTS_EXEC_EXECOPS_H

#include "mlir/Bytecode/BytecodeOpInterface.h"
#include "mlir/IR/Builders.h"
#include "mlir/IR/OpImplementation.h"
#include "mlir/IR/SymbolTable.h"
#include "mlir/Interfaces/SideEffectInterfaces.h"

#include "dialects/Exec/ExecDialect.h.inc"
#include "dialects/Exec/ExecEnums.h.inc"
#include "dialects/Exec/ExecInterfaces.h.inc"

#define GET_TYPEDEF_CLASSES
#include "dialects/Exec/ExecTypes.h.inc"

#define GET_OP_CLASSES
#include "dialects/Exec/ExecOps.h.inc"

namespace quipc::qexec {

/// The buffer under a command's operand.
inline BufferOp getBufferOf(mlir::Value view) {
  return view.getDefiningOp<ViewOp>().getBuffer().getDefiningOp<BufferOp>();
}

/// Whether `op` waits for other devices or ranks.
inline bool isLink(mlir::Operation *op) {
  return llvm::isa<SendOp, ReceiveOp, AllReduceOp, AgreeOp>(op);
}

struct Access {
  BufferOp buffer;
  bool writes;
};

/// The buffers that `command` touches, leaving out empty ones.
llvm::SmallVector<Access> getAccesses(mlir::Operation *command);

} // namespace quipc::qexec

#endif // QUIPC_DIALECTS_EXEC_EXECOPS_H
