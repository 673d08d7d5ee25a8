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
inline double asNumber(int64_t integer) { return static_cast<double>(integer); }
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

/// A max or min of any type. Keeps `dims` with size 1.
Value extreme(TensorBuilder &b, ReduceKind kind, Value x, Dims dims);
/// The position of the first extreme, or of the first NaN.
Value findExtreme(TensorBuilder &b, ReduceKind kind, Value x, int64_t dim);
/// Multiplies halves until one is left, so zeros get their exact gradient.
Value productAlong(TensorBuilder &b, Value x, int64_t dim);
inline Value clampTo(TensorBuilder &b, Value x, TensorBuilder::Operand lower,
                     TensorBuilder::Operand upper) {
  return b.binary<MinOp>(b.binary<MaxOp>(x, lower), upper);
}

/// Repeats `x` along a new dimension at `at`, and merges that into `dim`.
Value repeatAlong(TensorBuilder &b, Value x, int64_t dim, int64_t at,
                  int64_t count);
/// Negative amounts crop.
Value padWith(TensorBuilder &b, Value x, Value filler, int64_t dim,
              int64_t before, int64_t after);

using GradientBuilder = llvm::function_ref<SmallVector<Value>(
    Value gradient, mlir::ValueRange saved)>;
/// `value`, with the gradients for `inputs` that `build` makes. That may use
/// only its arguments.
Value withGradient(TensorBuilder &b, Value value, mlir::ValueRange inputs,
                   mlir::ValueRange saved, GradientBuilder build);

/// The rule for an op that is one unary op of the dialect.
template <typename OpT>
LogicalResult importUnary(Call &call) {
  return call.giveRounded(call.b.unary<OpT>(call.wideOperand("self")));
}

/// The type that a sum or a product asks for, or else its own with integers as
/// i64.
Type totalType(Call &call);
/// `self` as the type that it is added up or multiplied in.
Value accumulated(Call &call);

} // namespace quipc::importer

#endif // QUIPC_LIB_IMPORT_OPS_FORMULAS_H
