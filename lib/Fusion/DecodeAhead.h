//===- DecodeAhead.h - Decodes a weight behind an earlier call --*- C++ -*-===//

#ifndef QUIPC_LIB_FUSION_DECODEAHEAD_H
#define QUIPC_LIB_FUSION_DECODEAHEAD_H

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "quipc/Providers/Providers.h"

namespace quipc {

/// The bytes of a function's temporaries that are in use at each command.
class LiveBytes {
public:
  explicit LiveBytes(mlir::func::FuncOp function);

  int64_t getPeak() const;
  /// Counts the result of `decode` from the earlier command `from` on, unless
  /// that would exceed `mostBytes`.
  bool extend(mlir::Operation *decode, mlir::Operation *from,
              int64_t mostBytes);

private:
  llvm::DenseMap<mlir::Operation *, size_t> numbers;
  std::vector<int64_t> bytes;
};

/// Whether `command` decodes a weight into a temporary, and `earlier` leaves
/// its codes alone.
bool canDecodeBefore(mlir::Operation *command, mlir::Operation *earlier,
                     mlir::SymbolTable &symbols);

/// Moves each decode into the epilogue of the nearest call before it whose
/// kernel can take it, as far as `mostBytes` of temporaries allow.
void decodeAhead(mlir::func::FuncOp function, int64_t mostBytes,
                 const Providers &providers, mlir::SymbolTable &symbols);

} // namespace quipc

#endif // QUIPC_LIB_FUSION_DECODEAHEAD_H
