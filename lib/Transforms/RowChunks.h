//===- RowChunks.h - Builds row-wise ops for some of their rows -*- C++ -*-===//
//
// A row is a tensor's last dimension.
//
//===----------------------------------------------------------------------===//

#ifndef QUIPC_LIB_TRANSFORMS_ROWCHUNKS_H
#define QUIPC_LIB_TRANSFORMS_ROWCHUNKS_H

#include "LabelledRows.h"

#include <map>

namespace quipc {

inline int64_t getWidth(mlir::Value value) {
  return quip::rankOf(value) == 0 ? 0 : quip::shapeOf(value).back();
}
inline int64_t getRows(mlir::Value value) {
  return quip::sizeOf(value) / getWidth(value);
}

/// Whether `op` only drops or reorders whole rows.
bool rearrangesRows(mlir::Operation *op);
/// Whether each row of the result comes from the same row of the operands.
bool worksByRow(mlir::Operation *op);
/// Whether it is one row, repeated.
bool isBias(mlir::Value value);

/// Builds one chunk of rows of some ops' values, as matrices.
class ChunkBuilder {
public:
  /// The ops that rearrange a value's rows before a chunk is taken, last one
  /// first.
  using Views = std::vector<mlir::Operation *>;
  /// By value, the matrices that all chunks take their rows from.
  using Matrices = std::map<std::pair<void *, Views>, mlir::Value>;

  /// `labelled` is null if all rows matter.
  ChunkBuilder(Inserter &b, const llvm::DenseSet<mlir::Operation *> &ops,
               LabelledRows *labelled, Matrices &taken, int64_t first,
               int64_t count)
      : b(b), ops(ops), labelled(labelled), taken(taken), first(first),
        count(count) {}

  mlir::Value get(mlir::Value value, const Views &views = {});
  /// For an op that leaves a column or so of each row.
  mlir::Value buildEnd(mlir::Operation *op);

private:
  mlir::Value take(mlir::Value value, const Views &views);
  mlir::Value rearrange(mlir::Value value, const Views &views);
  mlir::Value compute(mlir::Operation *op, Views views);
  mlir::Value repeatRow(mlir::Value bias);

  Inserter &b;
  const llvm::DenseSet<mlir::Operation *> &ops;
  LabelledRows *labelled;
  Matrices &taken;
  int64_t first, count;
  std::map<std::pair<mlir::Operation *, Views>, mlir::Value> chunks;
};

} // namespace quipc

#endif // QUIPC_LIB_TRANSFORMS_ROWCHUNKS_H
