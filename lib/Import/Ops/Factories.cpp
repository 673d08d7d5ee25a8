//===- Factories.cpp - New tensors, copies and conversions ----------------===//

#include "Ops/Formulas.h"

#include <cmath>

namespace quipc::importer {

/// Autocast never changes what a factory gives, so its record can be trusted.
static Type factoryType(Call &call) {
  return call.dtype("dtype", call.recordedType());
}

/// Memory that PyTorch leaves uninitialized holds zeros.
enum class Fill : uint8_t { Zero, One, Argument };

static LogicalResult giveFilled(Call &call, Fill fill, Dims shape,
                                Type element) {
  if (failed(call.expectShape(shape)))
    return failure();
  if (fill == Fill::Argument)
    return call.give(call.b.broadcast(call.as("fill_value", element), shape));
  return call.give(call.b.constant(shape, element, fill == Fill::One));
}

template <Fill Kind>
static LogicalResult importFilled(Call &call) {
  return giveFilled(call, Kind, call.integers("size"), factoryType(call));
}

template <Fill Kind>
static LogicalResult importFilledLike(Call &call) {
  Tensor *like = call.tensor("self");
  return giveFilled(call, Kind, like->shape,
                    call.dtype("dtype", like->element));
}

template <Fill Kind>
static LogicalResult importNewFilled(Call &call) {
  return giveFilled(call, Kind, call.integers("size"),
                    call.dtype("dtype", call.tensor("self")->element));
}

static LogicalResult importArange(Call &call) {
  TensorBuilder &b = call.b;
  double count = std::ceil((call.number("end") - call.number("start")) /
                           call.number("step"));
  if (!(count >= 1 && count <= static_cast<double>(kMaxElements)))
    return call.error("start, end and step do not make a range");
  Shape shape{static_cast<int64_t>(count)};
  if (failed(call.expectShape(shape)))
    return failure();
  bool isWhole = !isFloatType(factoryType(call)) ||
                 (call.argument("start").kind != Argument::Kind::Float &&
                  call.argument("step").kind != Argument::Kind::Float);
  Type exact = isWhole ? Type(b.builder.getI64Type()) : b.builder.getF64Type();
  Value steps = b.mul(b.convert(b.iota(shape), exact), call.as("step", exact));
  return call.give(
      b.convert(b.add(steps, call.as("start", exact)), factoryType(call)));
}

static LogicalResult importLinspace(Call &call) {
  TensorBuilder &b = call.b;
  int64_t steps = call.integer("steps");
  if (failed(call.expectShape(steps)))
    return failure();
  double start = call.number("start"), end = call.number("end");
  auto last = static_cast<double>(steps - 1);
  double step = steps > 1 ? (end - start) / last : 0;
  Value position = b.convert(b.iota(steps), b.builder.getF64Type());
  // Each half counts from its own end, so that both ends are exact.
  Value line = b.select(b.compare(Comparison::Le, position, last / 2),
                        b.add(start, b.mul(position, step)),
                        b.sub(end, b.mul(b.sub(last, position), step)));
  return call.give(b.convert(line, factoryType(call)));
}

static LogicalResult importEye(Call &call) {
  TensorBuilder &b = call.b;
  Shape shape{call.integer("n"), call.integer(call.has("m") ? "m" : "n")};
  if (failed(call.expectShape(shape)))
    return failure();
  Value onDiagonal =
      b.compare(Comparison::Eq, b.iota(shape, 0), b.iota(shape, 1));
  return call.give(b.convert(onDiagonal, factoryType(call)));
}

/// Whether the result's strides are the argument's, as when it already has the
/// memory format that was asked for.
static bool keepsLayout(Call &call) {
  const StridedLayout &result = call.recorded().layout;
  const std::optional<StridedLayout> &input = call.tensor("self")->layout;
  if (!input || input->shape != result.shape)
    return false;
  return llvm::all_of(llvm::seq(result.shape.size()), [&](size_t dim) {
    return result.shape[dim] == 1 || result.strides[dim] == input->strides[dim];
  });
}

static LogicalResult giveConverted(Call &call, Type element, bool mustCopy) {
  Tensor *self = call.tensor("self");
  if (!mustCopy && element == self->element && keepsLayout(call))
    return call.giveArgument(self);
  return call.give(call.as("self", element));
}

static LogicalResult giveCopyOf(Call &call, StringRef source) {
  return call.give(call.b.broadcast(call.operand(source), call.commonShape));
}

void addFactories(OpTable &table) {
  StringRef options = "ScalarType? dtype, Layout? layout, Hint device, Hint "
                      "pin_memory, Hint memory_format";
  table.add("zeros empty", "Ints size, " + options, importFilled<Fill::Zero>);
  table.add("empty_strided", "Ints size, Hint stride, " + options,
            importFilled<Fill::Zero>);
  table.add("ones", "Ints size, " + options, importFilled<Fill::One>);
  table.add("full", "Ints size, Number fill_value, " + options,
            importFilled<Fill::Argument>);
  table.add("zeros_like empty_like", "Tensor self, " + options,
            importFilledLike<Fill::Zero>);
  table.add("ones_like", "Tensor self, " + options,
            importFilledLike<Fill::One>);
  table.add("full_like", "Tensor self, Number fill_value, " + options,
            importFilledLike<Fill::Argument>);
  table.add("new_zeros new_empty", "AnyTensor self, Ints size, " + options,
            importNewFilled<Fill::Zero>);
  table.add("new_ones", "AnyTensor self, Ints size, " + options,
            importNewFilled<Fill::One>);
  table.add("new_full",
            "AnyTensor self, Ints size, Number fill_value, " + options,
            importNewFilled<Fill::Argument>);
  table.add("scalar_tensor", "Number s, " + options, [](Call &call) {
    return call.give(call.as("s", factoryType(call)));
  });
  table.add("arange", "Number start=0, Number end, Number step=1, " + options,
            importArange);
  table.add("linspace", "Number start, Number end, Int steps, " + options,
            importLinspace);
  table.add("eye", "Int n, Int? m, " + options, importEye);

  table.add("clone lift_fresh_copy", "Tensor self, Hint memory_format",
            [](Call &call) { return call.give(call.value("self")); });
  table.add("contiguous", "Tensor self, Hint memory_format", [](Call &call) {
    return giveConverted(call, call.tensor("self")->element, false);
  });
  table.add("to", "Tensor self, Hint non_blocking, Bool copy=False, " + options,
            [](Call &call) {
              Type element = call.dtype("dtype", call.tensor("self")->element);
              return giveConverted(call, element, call.flag("copy"));
            });
  table.add("to.other type_as",
            "Tensor self, AnyTensor other, Hint non_blocking, Bool copy=False, "
            "Hint memory_format",
            [](Call &call) {
              return giveConverted(call, call.tensor("other")->element,
                                   call.flag("copy"));
            });
  table.add("_to_copy", "Tensor self, Hint non_blocking, " + options,
            [](Call &call) {
              Type element = call.dtype("dtype", call.tensor("self")->element);
              return giveConverted(call, element, true);
            });
  table.add("copy", "Operand self, Filler src, Hint non_blocking",
            [](Call &call) { return giveCopyOf(call, "src"); });
  table.add("fill", "Operand self, Filler value",
            [](Call &call) { return giveCopyOf(call, "value"); });
  table.add("zero", "Operand self", [](Call &call) {
    return call.give(call.b.constant(call.commonShape, call.commonType, 0));
  });
}

} // namespace quipc::importer
