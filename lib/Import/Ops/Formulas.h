//===- Formulas.h - Pieces that several rules share -------------*- C++ -*-===//

#ifndef QUIPC_LIB_IMPORT_OPS_FORMULAS_H
#define QUIPC_LIB_IMPORT_OPS_FORMULAS_H

#include "Call.h"

#include <limits>

namespace quipc::importer {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// `first`, and the dimensions after it up to but not including `end`.
inline Shape dimRange(int64_t first, int64_t end) {
  return llvm::to_vector<4>(llvm::seq(first, end));
}
inline int64_t product(Dims shape) {
  return mlir::ShapedType::getNumElements(shape);
}
/// `shape` with `count` dimensions from `first` on replaced by `sizes`.
Shape replaceDims(Dims shape, int64_t first, int64_t count, Dims sizes);
/// A shape of ones, but for `size` at `dim`.
Shape lineShape(int64_t rank, int64_t dim, int64_t size);

inline Value toBool(TensorBuilder &b, Value x) {
  return b.convert(x, b.builder.getI1Type());
}
inline Value toIndex(TensorBuilder &b, Value x) {
  return b.convert(x, b.builder.getI64Type());
}
inline Value isNan(TensorBuilder &b, Value x) {
  return b.compare(Comparison::Ne, x, x);
}
Value isInfinite(TensorBuilder &b, Value x);
Value logSigmoid(TensorBuilder &b, Value x);
/// x * log(y), but 0 where x is 0.
Value xLogY(TensorBuilder &b, Value x, Value y);
/// `x` to the power `exponent`, through products where that is as exact.
Value power(TensorBuilder &b, Value x, double exponent);
/// `power`, with no gradient at 0, as PyTorch's norms have.
Value root(TensorBuilder &b, Value x, double exponent);
/// Keeps `dims` with size 1.
Value vectorNorm(TensorBuilder &b, Value x, double order, Dims dims);

/// `indices` as i64. The run reports any outside [lower, upper).
Value checkIndices(TensorBuilder &b, Value indices, int64_t lower,
                   int64_t upper, std::optional<int64_t> ignored = {});
/// Picks whole slices: the dimensions of `indices` replace `dim`.
Value take(TensorBuilder &b, Value input, int64_t dim, Value indices);

/// The rule for an op that is one unary op of the dialect.
template <typename OpT>
LogicalResult importUnary(Call &call) {
  return call.giveRounded(call.b.unary<OpT>(call.wideOperand("self")));
}

} // namespace quipc::importer

#endif // QUIPC_LIB_IMPORT_OPS_FORMULAS_H
