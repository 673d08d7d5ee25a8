//===- RowPlace.h - Where a tensor has a batch's rows -----------*- C++ -*-===//

#ifndef QUIPC_LIB_TRAINING_ROWPLACE_H
#define QUIPC_LIB_TRAINING_ROWPLACE_H

#include "dialects/Quip/QuipOps.h"

namespace quipc {

using quip::PerOperand;

/// Where a tensor has a batch's rows. Along `dim` it runs through them once or
/// more often, and stays with each for `inner` positions.
struct RowPlace {
  /// None if the rows straddle dimensions. `stride` is the distance between two
  /// rows in row-major order, which no reshape changes.
  static std::optional<RowPlace> find(mlir::Value value, int64_t stride,
                                      int64_t rows);
  int64_t getStride(mlir::Value value) const;

  int64_t dim, inner;
};

/// If each row of the result needs only that row of its operands, gives their
/// strides.
std::optional<PerOperand> findOperandStrides(mlir::Operation *op,
                                             int64_t stride, int64_t rows);

} // namespace quipc

#endif // QUIPC_LIB_TRAINING_ROWPLACE_H
