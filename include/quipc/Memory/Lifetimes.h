//===- Lifetimes.h - When each buffer is in use -----------------*- C++ -*-===//

#ifndef QUIPC_MEMORY_LIFETIMES_H
#define QUIPC_MEMORY_LIFETIMES_H

#include "dialects/Exec/ExecOps.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "llvm/ADT/MapVector.h"

namespace quipc {

/// The numbers of the first and the last command that touch a buffer.
struct Lifetime {
  int64_t first, last;
};

inline bool isUnplaced(qexec::BufferOp buffer, qexec::Space space) {
  return !buffer.getSegment() && buffer.getSpace() == space;
}

/// In order of first use.
inline llvm::MapVector<qexec::BufferOp, Lifetime>
computeLifetimes(mlir::func::FuncOp program) {
  llvm::MapVector<qexec::BufferOp, Lifetime> lifetimes;
  int64_t number = 0, count = static_cast<int64_t>(llvm::range_size(
                          program.getOps<qexec::CommandOpInterface>()));
  for (qexec::CommandOpInterface command :
       program.getOps<qexec::CommandOpInterface>()) {
    int64_t last =
        std::min(number + quip::kOverlapped.getOr(command, 0), count - 1);
    for (qexec::Access access : qexec::getAccesses(command)) {
      Lifetime &lifetime =
          lifetimes.try_emplace(access.buffer, Lifetime{number, last})
              .first->second;
      lifetime.last = std::max(lifetime.last, last);
    }
    ++number;
  }
  return lifetimes;
}

} // namespace quipc

#endif // QUIPC_MEMORY_LIFETIMES_H
