//===- Lifetimes.h - When each buffer is in use -----------------*- C++ -*-===//

#ifndef QUIPC_MEMORY_LIFETIMES_H
#define QUIPC_MEMORY_LIFETIMES_H

#include "dialects/Exec/ExecOps.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "quipc/Support/Epilogue.h"
#include "llvm/ADT/MapVector.h"

namespace quipc {

/// On the module: the bytes of temporaries that lie in the gradients' memory.
inline constexpr llvm::StringLiteral kBorrowedBytesAttr =
    "qexec.borrowed_bytes";

/// The numbers of the first and the last command that touch a buffer.
struct Lifetime {
  int64_t first, last;
};

/// In order of first use.
inline llvm::MapVector<qexec::BufferOp, Lifetime>
computeLifetimes(mlir::func::FuncOp program) {
  llvm::MapVector<qexec::BufferOp, Lifetime> lifetimes;
  int64_t number = 0;
  for (qexec::CommandOpInterface command :
       program.getOps<qexec::CommandOpInterface>()) {
    // A kernel that joins products writes while they still read.
    auto joined = command->getAttrOfType<mlir::IntegerAttr>(kJoinsAttr);
    int64_t first = joined ? number - joined.getInt() : number;
    for (qexec::Access access : qexec::getAccesses(command))
      lifetimes.try_emplace(access.buffer, Lifetime{first, number})
          .first->second.last = number;
    ++number;
  }
  return lifetimes;
}

} // namespace quipc

#endif // QUIPC_MEMORY_LIFETIMES_H
