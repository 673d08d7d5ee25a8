//===- Special.cpp - Inverse functions and distances ----------------------===//

#include "Ops/Formulas.h"

#include <numbers>

namespace quipc::importer {

/// sqrt(1 - x^2), without cancellation near 1.
static Value otherLeg(TensorBuilder &b, Value x) {
  return b.unary<SqrtOp>(b.mul(b.sub(1.0, x), b.add(x, 1.0)));
}

static Value arcSine(TensorBuilder &b, Value x) {
  return b.binary<Atan2Op>(x, otherLeg(b, x));
}
static Value arcCosine(TensorBuilder &b, Value x) {
  return b.binary<Atan2Op>(otherLeg(b, x), x);
}
static Value arcTangent(TensorBuilder &b, Value x) {
  return b.binary<Atan2Op>(x, 1.0);
}

/// `exact` for moderate `x`, and log(2x) where its square could overflow.
static Value orLogOfDouble(TensorBuilder &b, Value x,
                           llvm::function_ref<Value(Value)> exact) {
  Value isLarge = b.compare(Comparison::Gt, x, 1e9);
  Value asymptote =
      b.add(b.unary<LogOp>(b.select(isLarge, x, 1.0)), std::numbers::ln2);
  return b.select(isLarge, asymptote, exact(b.select(isLarge, 2.0, x)));
}

static Value areaSine(TensorBuilder &b, Value x) {
  Value sign =
      b.select(b.compare(Comparison::Lt, x, 0.0), b.constantLike(x, -1), 1.0);
  return b.mul(
      sign, orLogOfDouble(b, b.mul(sign, x), [&](Value size) {
        Value square = b.mul(size, size);
        return b.unary<Log1pOp>(b.add(
            size,
            b.div(square, b.add(b.unary<SqrtOp>(b.add(square, 1.0)), 1.0))));
      }));
}

static Value areaCosine(TensorBuilder &b, Value x) {
  return orLogOfDouble(b, x, [&](Value size) {
    Value excess = b.sub(size, 1.0);
    return b.unary<Log1pOp>(
        b.add(excess, b.mul(b.unary<SqrtOp>(excess),
                            b.unary<SqrtOp>(b.add(size, 1.0)))));
  });
}

static Value areaTangent(TensorBuilder &b, Value x) {
  return b.mul(b.sub(b.unary<Log1pOp>(x), b.unary<Log1pOp>(b.unary<NegOp>(x))),
               0.5);
}

template <Value (*Function)(TensorBuilder &, Value)>
static LogicalResult importFunction(Call &call) {
  return call.giveRounded(Function(call.b, call.wideOperand("self")));
}

/// NaN loses against any number, and `self` wins a tie.
template <Comparison KeepsSelf>
static LogicalResult importExtremeOfNumbers(Call &call) {
  TensorBuilder &b = call.b;
  Value self = call.operand("self"), other = call.operand("other");
  return call.give(
      b.select(b.either(b.compare(KeepsSelf, self, other), isNan(b, other)),
               self, other));
}

/// Scales the legs first, so that their squares cannot overflow.
static LogicalResult importHypotenuse(Call &call) {
  TensorBuilder &b = call.b;
  Value x = call.wideOperand("self"), y = call.wideOperand("other");
  Value longer = call.memory.stopGradient(
      b, b.binary<MaxOp>(b.unary<AbsOp>(x), b.unary<AbsOp>(y)));
  Value unit = b.select(
      b.both(toBool(b, longer), b.compare(Comparison::Lt, longer, kInfinity)),
      longer, 1.0);
  Value squares =
      b.add(power(b, b.div(x, unit), 2), power(b, b.div(y, unit), 2));
  return call.giveRounded(b.mul(b.unary<SqrtOp>(squares), unit));
}

/// Between each row of `lhs` and each of `rhs`.
static FailureOr<Value> findDistances(Call &call, Value lhs, Value rhs) {
  TensorBuilder &b = call.b;
  auto refuse = [&] {
    return call.error("it cannot compare the rows of " +
                      describe(shapeOf(lhs)) + " and " +
                      describe(shapeOf(rhs)));
  };
  if (rankOf(lhs) < 2 || rankOf(rhs) < 2 ||
      shapeOf(lhs).back() != shapeOf(rhs).back() ||
      elementOf(lhs) != elementOf(rhs))
    return refuse();
  Shape left = replaceDims(shapeOf(lhs), rankOf(lhs) - 1, 0, {1}),
        right = replaceDims(shapeOf(rhs), rankOf(rhs) - 2, 0, {1});
  std::optional<Shape> pairs = broadcastShapes(left, right);
  if (!pairs || !countElements(*pairs))
    return refuse();
  Value differences =
      b.sub(b.reshape(b.widen(lhs), left), b.reshape(b.widen(rhs), right));
  Value norms =
      vectorNorm(b, differences, call.number("p"), rankOf(differences) - 1);
  return b.convert(b.reshape(norms, Dims(*pairs).drop_back()), elementOf(lhs));
}

/// The part of all distances that lies above the diagonal, row by row.
static LogicalResult importPairDistances(Call &call) {
  TensorBuilder &b = call.b;
  Value x = call.value("self");
  FailureOr<Value> all = findDistances(call, x, x);
  if (failed(all))
    return failure();
  int64_t rows = shapeOf(x).front(), count = rows * (rows - 1) / 2;
  if (rankOf(x) != 2 || failed(call.expectShape(count)))
    return call.error("it needs a matrix of at least two rows");
  // Counted from the end, pair k lies in the row that has floor((sqrt(8k + 1) -
  // 1) / 2) + 1 pairs.
  Value fromEnd = b.convert(b.sub(asNumber(count - 1), b.iota(count)),
                            b.builder.getF64Type());
  Value later = b.unary<FloorOp>(
      b.mul(b.sub(b.unary<SqrtOp>(b.add(b.mul(fromEnd, 8.0), 1.0)), 1.0), 0.5));
  Value column =
      b.sub(asNumber(rows - 1),
            b.sub(fromEnd, b.mul(b.mul(later, b.add(later, 1.0)), 0.5)));
  Value positions =
      b.add(b.mul(b.sub(asNumber(rows - 2), later), asNumber(rows)), column);
  return call.give(
      take(b, b.reshape(*all, sizeOf(*all)), 0, toIndex(b, positions)));
}

void addSpecial(OpTable &table) {
  constexpr Autocast kFp32 = Autocast::Fp32;
  StringRef unary = "FloatOperand self";
  table.add("asin", unary, importFunction<arcSine>, kFp32);
  table.add("acos", unary, importFunction<arcCosine>, kFp32);
  table.add("atan", unary, importFunction<arcTangent>);
  table.add("asinh", unary, importFunction<areaSine>);
  table.add("acosh", unary, importFunction<areaCosine>);
  table.add("atanh", unary, importFunction<areaTangent>);
  table.add(
      "atan2", unary + ", FloatOperand other",
      [](Call &call) {
        return call.giveRounded(call.b.binary<Atan2Op>(
            call.wideOperand("self"), call.wideOperand("other")));
      },
      Autocast::Widest);
  table.add("hypot", unary + ", FloatOperand other", importHypotenuse);
  table.add("fmax", "Operand self, Operand other",
            importExtremeOfNumbers<Comparison::Ge>);
  table.add("fmin", "Operand self, Operand other",
            importExtremeOfNumbers<Comparison::Le>);
  table.add(
      "cdist _cdist_forward",
      "FloatTensor x1, FloatTensor x2, Number p=2, Hint compute_mode",
      [](Call &call) {
        FailureOr<Value> distances =
            findDistances(call, call.value("x1"), call.value("x2"));
        return failed(distances) ? failure() : call.give(*distances);
      },
      kFp32);
  table.add("pdist _pdist_forward", "FloatTensor self, Number p=2",
            importPairDistances, kFp32);
}

} // namespace quipc::importer
