//===- Random.cpp - Random numbers, all made from uniform ones ------------===//

#include "Ops/Formulas.h"

#include <numbers>

namespace quipc::importer {

/// In [0, 1).
static Value drawUniform(Call &call, Dims shape, Type element) {
  TensorBuilder &b = call.b;
  Value middle = b.constant(
      shape, element.isF64() ? element : b.builder.getF32Type(), 0.5);
  auto noise = DropoutOp::create(b.builder, b.location, middle,
                                 llvm::APFloat(0.5), call.context.streams++);
  noise.setAddsNoise(true);
  return noise;
}

static Value drawExponential(Call &call, Dims shape, Type element) {
  TensorBuilder &b = call.b;
  // Never 0, since callers take its logarithm.
  Value uniform = b.binary<MaxOp>(drawUniform(call, shape, element), 0x1p-54);
  return b.unary<NegOp>(b.unary<Log1pOp>(b.unary<NegOp>(uniform)));
}

/// By Box and Muller's method.
static Value drawNormal(Call &call, Dims shape, Type element) {
  TensorBuilder &b = call.b;
  Value radius =
      b.unary<SqrtOp>(b.mul(drawExponential(call, shape, element), 2.0));
  return b.mul(radius, b.unary<CosOp>(b.mul(drawUniform(call, shape, element),
                                            2 * std::numbers::pi)));
}

static Value drawBetween(Call &call, Dims shape, Type element, double from,
                         double to) {
  TensorBuilder &b = call.b;
  Value x = b.convert(
      b.add(b.mul(drawUniform(call, shape, element), to - from), from),
      element);
  // Rounding can reach the end, which is excluded.
  return b.select(b.compare(Comparison::Eq, x, to), from, x);
}

using Draw = Value (*)(Call &, Dims shape, Type element);

/// For an op that takes a `size` or is like `self`.
template <Draw Function, bool NeedsFloats = true>
static LogicalResult importDraw(Call &call) {
  Tensor *like = call.has("self") ? call.tensor("self") : nullptr;
  Dims shape = like ? Dims(like->shape) : call.integers("size");
  Type element =
      call.dtype("dtype", like ? like->element : call.recordedType());
  if (NeedsFloats && !isFloatType(element))
    return call.error("it needs floats");
  if (failed(call.expectShape(shape)))
    return failure();
  return call.give(call.b.convert(Function(call, shape, element), element));
}

static Value uniform(Call &call, Dims shape, Type element) {
  return drawBetween(call, shape, element, call.number("from"),
                     call.number("to"));
}

static Value exponential(Call &call, Dims shape, Type element) {
  return call.b.div(drawExponential(call, shape, element),
                    call.number("lambd"));
}

static Value scaledNormal(Call &call, Dims shape, Type element) {
  return call.b.add(
      call.b.mul(drawNormal(call, shape, element), call.number("std")),
      call.number("mean"));
}

static Value wholeNumber(Call &call, Dims shape, Type) {
  return call.b.unary<FloorOp>(
      drawBetween(call, shape, call.b.builder.getF64Type(), call.number("low"),
                  call.number("high")));
}

static LogicalResult giveBernoulli(Call &call, StringRef probability) {
  TensorBuilder &b = call.b;

  Value drawn = drawUniform(call, call.commonShape, call.commonType);
  Value chance = call.as(probability, elementOf(drawn));
  return call.giveRounded(b.compare(Comparison::Lt, drawn, chance));
}

void addRandom(OpTable &table) {

  StringRef made = "Tensor? self, Ints? size, ScalarType? dtype, Layout? "
                   "layout, Hint device, Hint pin_memory, Hint memory_format";
  table.add("rand rand_like uniform", made + ", Number from=0, Number to=1",
            importDraw<uniform>);
  table.add("randn randn_like normal normal_functional",
            made + ", Number mean=0, Number std=1", importDraw<scaledNormal>);
  table.add("exponential", made + ", Number lambd=1", importDraw<exponential>);
  table.add("randint randint_like", made + ", Int low=0, Int high",
            importDraw<wholeNumber, false>);
  table.add("bernoulli.default", "Operand self",
            [](Call &call) { return giveBernoulli(call, "self"); });
  table.add("bernoulli", "Operand self, Filler p=0.5",
            [](Call &call) { return giveBernoulli(call, "p"); });
}

} // namespace quipc::importer
