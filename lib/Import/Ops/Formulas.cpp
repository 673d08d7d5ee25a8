//===- Formulas.cpp - Pieces that several rules share ---------------------===//

#include "Ops/Formulas.h"

#include <cmath>

namespace quipc::importer {

Shape replaceDims(Dims shape, int64_t first, int64_t count, Dims sizes) {
  Shape result(shape.take_front(first));
  llvm::append_range(result, sizes);
  llvm::append_range(result, shape.drop_front(first + count));
  return result;
}

Shape lineShape(int64_t rank, int64_t dim, int64_t size) {
  Shape shape(rank, 1);
  shape[dim] = size;
  return shape;
}

Value isInfinite(TensorBuilder &b, Value x) {
  return b.compare(Comparison::Eq, b.unary<AbsOp>(x), kInfinity);
}

Value logSigmoid(TensorBuilder &b, Value x) {
  Value decay = b.unary<ExpOp>(b.unary<NegOp>(b.unary<AbsOp>(x)));
  return b.sub(b.binary<MinOp>(x, 0.0), b.unary<Log1pOp>(decay));
}

Value xLogY(TensorBuilder &b, Value x, Value y) {
  Value vanishes = b.both(b.compare(Comparison::Eq, x, 0.0),
                          b.compare(Comparison::Le, y, 0.0));
  return b.mul(x, b.unary<LogOp>(b.select(vanishes, 1.0, y)));
}

static Value multiplyOut(TensorBuilder &b, Value x, uint64_t exponent) {
  if (exponent == 1)
    return x;
  Value half = multiplyOut(b, x, exponent / 2);
  Value even = b.mul(half, half);
  return exponent % 2 ? b.mul(even, x) : even;
}

Value power(TensorBuilder &b, Value x, double exponent) {
  if (exponent == 0)
    return b.constantLike(x, 1);
  if (!isFloat(x))
    return multiplyOut(b, x, static_cast<uint64_t>(exponent));
  if (exponent == 0.5)
    return b.unary<SqrtOp>(x);
  if (exponent == -0.5)
    return b.unary<RsqrtOp>(x);
  if (exponent != std::floor(exponent) || exponent < -2 || exponent > 4)
    return b.binary<PowOp>(x, exponent);
  Value result = multiplyOut(b, x, static_cast<uint64_t>(std::abs(exponent)));
  return exponent < 0 ? b.div(1.0, result) : result;
}

Value root(TensorBuilder &b, Value x, double exponent) {
  Value isZero = b.compare(Comparison::Eq, x, 0.0);
  return b.select(isZero, 0.0, power(b, b.select(isZero, 1.0, x), exponent));
}

Value vectorNorm(TensorBuilder &b, Value x, double order, Dims dims) {
  if (order == 2)
    return root(b, b.reduce(ReduceKind::Sum, b.mul(x, x), dims), 0.5);
  if (order == 0)
    return b.reduce(ReduceKind::Sum, b.convert(toBool(b, x), elementOf(x)),
                    dims);
  Value magnitude = b.unary<AbsOp>(x);
  if (std::isinf(order))
    return b.reduce(order > 0 ? ReduceKind::Max : ReduceKind::Min, magnitude,
                    dims);
  if (order == 1)
    return b.reduce(ReduceKind::Sum, magnitude, dims);
  Value terms = order > 0 && order < 1 ? root(b, magnitude, order)
                                       : power(b, magnitude, order);
  return root(b, b.reduce(ReduceKind::Sum, terms, dims), 1 / order);
}

Value checkIndices(TensorBuilder &b, Value indices, int64_t lower,
                   int64_t upper, std::optional<int64_t> ignored) {
  indices = toIndex(b, indices);
  mlir::IntegerAttr exception;
  if (ignored)
    exception = b.builder.getIntegerAttr(
        b.builder.getIntegerType(64, /*isSigned=*/true), *ignored);
  return b.create<CheckIndexOp>(indices.getType(), indices, lower, upper,
                                exception);
}

Value take(TensorBuilder &b, Value input, int64_t dim, Value indices) {
  int64_t count = sizeOf(indices);
  Value line = b.reshape(indices, lineShape(rankOf(input), dim, count));
  Value spread = b.broadcast(line, replaceDims(shapeOf(input), dim, 1, count));
  return b.reshape(b.gather(input, spread, dim),
                   replaceDims(shapeOf(input), dim, 1, shapeOf(indices)));
}

} // namespace quipc::importer
