//===- Dimensions.h - The dimensions that an op runs along ------*- C++ -*-===//

#ifndef QUIPC_LIB_TRAINING_DIMENSIONS_H
#define QUIPC_LIB_TRAINING_DIMENSIONS_H

#include "dialects/Quip/QuipOps.h"

namespace quipc {

/// An entry for each operand. None stands for an operand that is read whole.
using PerOperand = llvm::SmallVector<std::optional<int64_t>, 4>;

/// If each position along `dim` of the result needs only that position of its
/// operands, gives their dimensions.
std::optional<PerOperand> findOperandDims(mlir::Operation *op, int64_t dim);

/// The same for a dimension of an operand that `op` adds up, or takes the
/// extreme of.
std::optional<PerOperand> findReducedDims(mlir::OpOperand &operand,
                                          int64_t dim);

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

#endif // QUIPC_LIB_TRAINING_DIMENSIONS_H
