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
  Value terms =
      order < 1 ? root(b, magnitude, order) : power(b, magnitude, order);
  Value norm = root(b, b.reduce(ReduceKind::Sum, terms, dims), 1 / order);
  if (order > 0)
    return norm;
  // One zero makes the sum infinite, and so the norm and all its gradients 0.
  Value hasZero =
      extreme(b, ReduceKind::Max, b.compare(Comparison::Eq, x, 0.0), dims);
  return b.select(hasZero, 0.0, norm);
}

/// Whether `clampTo` has put them into [lower, upper).
static bool areClamped(Value indices, int64_t lower, int64_t upper) {
  while (llvm::isa_and_nonnull<ReshapeOp, TransposeOp>(indices.getDefiningOp()))
    indices = indices.getDefiningOp()->getOperand(0);
  auto cap = indices.getDefiningOp<MinOp>();
  auto floor = cap ? cap.getLhs().getDefiningOp<MaxOp>() : MaxOp();
  if (!floor)
    return false;
  std::optional<double> least = matchNumber(floor.getRhs()),
                        most = matchNumber(cap.getRhs());
  return least && most && std::min(*least, *most) >= asNumber(lower) &&
         *most < asNumber(upper);
}

Value checkIndices(TensorBuilder &b, Value indices, int64_t lower,
                   int64_t upper, std::optional<int64_t> ignored) {
  indices = toIndex(b, indices);
  if (areClamped(indices, lower, upper))
    return indices;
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

/// Bools are ordered as 0 and 1.
static Value ordered(TensorBuilder &b, Value x) {
  return isBoolType(elementOf(x)) ? b.convert(x, b.builder.getI32Type()) : x;
}

Value extreme(TensorBuilder &b, ReduceKind kind, Value x, Dims dims) {
  return b.convert(b.reduce(kind, ordered(b, x), dims), elementOf(x));
}

Value findExtreme(TensorBuilder &b, ReduceKind kind, Value x, int64_t dim) {
  Value hits = b.compare(Comparison::Eq, x, extreme(b, kind, x, dim));
  if (isFloat(x))
    hits = b.either(hits, isNan(b, x));
  auto size = static_cast<double>(shapeOf(x)[dim]);
  return b.reduce(ReduceKind::Min,
                  b.select(hits, b.iota(shapeOf(x), dim), size), dim);
}

Value repeatAlong(TensorBuilder &b, Value x, int64_t dim, int64_t at,
                  int64_t count) {
  if (count == 1)
    return x;
  Dims shape = shapeOf(x);
  Value copies = b.broadcast(b.reshape(x, replaceDims(shape, at, 0, {1})),
                             replaceDims(shape, at, 0, count));
  return b.reshape(copies, replaceDims(shape, dim, 1, shape[dim] * count));
}

Value padWith(TensorBuilder &b, Value x, Value filler, int64_t dim,
              int64_t before, int64_t after) {
  Dims shape = shapeOf(x);
  auto fill = [&](int64_t size) {
    return b.broadcast(filler, replaceDims(shape, dim, 1, size));
  };
  int64_t start = std::max<int64_t>(-before, 0);
  int64_t kept = shape[dim] - start + std::min<int64_t>(after, 0);
  if (kept <= 0)
    return fill(before + shape[dim] + after);
  SmallVector<Value> pieces;
  if (before > 0)
    pieces.push_back(fill(before));
  pieces.push_back(b.slice(x, dim, start, kept));
  if (after > 0)
    pieces.push_back(fill(after));
  return b.concat(pieces, dim);
}

Value productAlong(TensorBuilder &b, Value x, int64_t dim) {
  for (int64_t size = shapeOf(x)[dim]; size > 1; size = shapeOf(x)[dim]) {
    int64_t half = (size + 1) / 2;
    x = b.mul(b.slice(x, dim, 0, half),
              b.pad(b.slice(x, dim, half, size - half), dim, 0, size % 2, 1));
  }
  return x;
}

Value withGradient(TensorBuilder &b, Value value, mlir::ValueRange inputs,
                   mlir::ValueRange saved, GradientBuilder build) {
  auto op = CustomGradientOp::create(b.builder, b.location, value.getType(),
                                     value, inputs, saved);
  mlir::OpBuilder::InsertionGuard guard(b.builder);
  mlir::Block *body = b.builder.createBlock(&op.getBodyRegion());
  Value gradient = body->addArgument(value.getType(), b.location);
  for (Value kept : saved)
    body->addArgument(kept.getType(), b.location);
  YieldOp::create(b.builder, b.location,
                  build(gradient, body->getArguments().drop_front()));
  return op;
}

Type totalType(Call &call) {
  Type own = call.tensor("self")->element;
  return call.dtype("dtype",
                    isFloatType(own) ? own : call.b.builder.getI64Type());
}

Value accumulated(Call &call) {
  Value x = call.as("self", totalType(call));
  return isFloat(x) ? call.b.widen(x) : toIndex(call.b, x);
}

} // namespace quipc::importer
