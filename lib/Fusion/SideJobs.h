//===- SideJobs.h - Makes an operand behind an earlier call -----*- C++ -*-===//

#ifndef QUIPC_LIB_FUSION_SIDEJOBS_H
#define QUIPC_LIB_FUSION_SIDEJOBS_H

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "quipc/Providers/Providers.h"

namespace quipc {

/// The bytes of a function's temporaries that are in use at each command.
class LiveBytes {
public:
  explicit LiveBytes(mlir::func::FuncOp function);

  int64_t getPeak() const;
  /// Counts the result of `job` from the earlier command `from` on, unless
  /// that would exceed `mostBytes`.
  bool extend(mlir::Operation *job, mlir::Operation *from, int64_t mostBytes);

private:
  llvm::DenseMap<mlir::Operation *, size_t> numbers;
  std::vector<int64_t> bytes;
};

/// Whether `command` decodes a weight or transposes 8 bits into a temporary,
/// and `earlier` leaves its inputs alone.
bool canRunBefore(mlir::Operation *command, mlir::Operation *earlier,
                  mlir::SymbolTable &symbols);

/// Moves each such job into the epilogue of the nearest call before it whose
/// kernel can take it, as far as `mostBytes` of temporaries allow.
void joinSideJobs(mlir::func::FuncOp function, int64_t mostBytes,
                  const Providers &providers, mlir::SymbolTable &symbols);

} // namespace quipc

#endif // QUIPC_LIB_FUSION_SIDEJOBS_H
