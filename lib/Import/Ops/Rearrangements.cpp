//===- Rearrangements.cpp - Joining, repeating, padding and masking -------===//

#include "Ops/Formulas.h"

namespace quipc::importer {

static Type promoteAll(ArrayRef<Tensor *> tensors) {
  Type element;
  for (Tensor *tensor : tensors)
    element = promoteTypes(element, tensor->element);
  return element;
}

/// Tensors without elements count only for the type.
static LogicalResult importCat(Call &call) {
  Type element = promoteAll(call.tensors("tensors"));
  SmallVector<Value> pieces;
  for (Tensor *tensor : call.tensors("tensors"))
    if (!tensor->isEmpty())
      pieces.push_back(call.b.convert(call.read(tensor), element));
  if (pieces.empty())
    return call.error("it has no elements to join");
  Dims first = shapeOf(pieces.front());
  int64_t dim = call.integer("dim"), rank = rankOf(pieces.front());
  if (failed(call.wrapDim(dim, rank)))
    return failure();
  for (Value piece : pieces)
    if (rankOf(piece) != rank ||
        replaceDims(shapeOf(piece), dim, 1, first[dim]) != first)
      return call.error("it cannot join " + describe(first) + " and " +
                        describe(shapeOf(piece)));
  return call.give(call.b.concat(pieces, dim));
}

static LogicalResult importStack(Call &call) {
  Type element = promoteAll(call.tensors("tensors"));
  Tensor *first = call.tensor("tensors");
  int64_t dim = call.integer("dim");
  if (failed(call.wrapDim(dim, first->rank() + 1)))
    return failure();
  SmallVector<Value> pieces;
  for (Tensor *tensor : call.tensors("tensors")) {
    if (tensor->shape != first->shape)
      return call.error("it cannot join " + describe(first->shape) + " and " +
                        describe(tensor->shape));
    pieces.push_back(call.b.reshape(call.b.convert(call.read(tensor), element),
                                    replaceDims(first->shape, dim, 0, {1})));
  }
  return call.give(call.b.concat(pieces, dim));
}

static LogicalResult giveTiled(Call &call, Dims given) {
  Shape shape = call.tensor("self")->shape, counts(given);
  size_t rank = std::max(shape.size(), counts.size());
  shape.insert(shape.begin(), rank - shape.size(), 1);
  counts.insert(counts.begin(), rank - counts.size(), 1);
  Shape tiled;
  for (auto [size, count] : llvm::zip(shape, counts))
    tiled.push_back(countElements({size, count}).value_or(-1));
  if (failed(call.expectShape(tiled)))
    return failure();
  Value x = call.b.reshape(call.value("self"), shape);
  for (int64_t dim : llvm::seq(rankOf(x)))
    x = repeatAlong(call.b, x, dim, dim, counts[dim]);
  return call.give(x);
}

static LogicalResult importRepeatInterleave(Call &call) {
  Value x = call.value("self");
  if (!call.has("dim"))
    x = call.b.reshape(x, sizeOf(x));
  int64_t dim = call.integer("dim"), count = call.integer("repeats");
  int64_t size = countElements({shapeOf(x)[dim], count}).value_or(-1);
  if (failed(call.expectShape(replaceDims(shapeOf(x), dim, 1, size))))
    return failure();
  return call.give(repeatAlong(call.b, x, dim, dim + 1, count));
}

/// The position that each element of a padded dimension copies.
static FailureOr<Value> paddedPositions(Call &call, StringRef mode,
                                        int64_t size, int64_t before,
                                        int64_t after) {
  TensorBuilder &b = call.b;

  auto last = static_cast<double>(size - 1);
  Value position =
      b.sub(b.iota(before + size + after), static_cast<double>(before));
  int64_t reach = std::max(before, after);
  if (mode == "replicate")
    return b.binary<MinOp>(b.binary<MaxOp>(position, 0.0), last);
  if (mode == "reflect" && reach < size)
    return b.sub(last, b.unary<AbsOp>(b.sub(last, b.unary<AbsOp>(position))));
  if (mode == "circular" && reach <= size && std::min(before, after) >= 0) {
    position = b.select(b.compare(Comparison::Lt, position, 0.0),
                        b.add(position, last + 1), position);
    return b.select(b.compare(Comparison::Gt, position, last),
                    b.sub(position, last + 1), position);
  }
  return call.error("it cannot pad a size of " + Twine(size) + " by " +
                    describe({before, after}) + " in mode '" + mode + "'");
}

static LogicalResult givePadded(Call &call, Dims amounts, StringRef mode) {
  Value x = call.value("self");

  auto count = static_cast<int64_t>(amounts.size() / 2);
  if (amounts.size() % 2 != 0 || count > rankOf(x))
    return call.error("it needs two amounts for each padded dimension");
  Shape padded(shapeOf(x));
  for (int64_t i : llvm::seq(count))
    padded[rankOf(x) - 1 - i] += amounts[2 * i] + amounts[2 * i + 1];
  if (failed(call.expectShape(padded)))
    return failure();

  for (int64_t i : llvm::seq(count)) {
    int64_t dim = rankOf(x) - 1 - i;
    int64_t before = amounts[2 * i], after = amounts[2 * i + 1];
    if (mode == "constant") {
      x = padWith(call.b, x, call.as("value", elementOf(x)), dim, before,
                  after);
      continue;
    }
    FailureOr<Value> positions =
        paddedPositions(call, mode, shapeOf(x)[dim], before, after);
    if (failed(positions))
      return failure();
    x = take(call.b, x, dim, *positions);
  }
  return call.give(x);
}

static LogicalResult importFlip(Call &call) {
  TensorBuilder &b = call.b;
  Value x = call.value("self");
  for (int64_t dim : call.integers("dims")) {
    int64_t size = shapeOf(x)[dim];
    x = take(b, x, dim, b.sub(static_cast<double>(size - 1), b.iota(size)));
  }
  return call.give(x);
}

static LogicalResult importRoll(Call &call) {
  TensorBuilder &b = call.b;
  Value x = call.value("self");
  Shape dims(call.integers("dims"));
  if (dims.empty()) {
    x = b.reshape(x, sizeOf(x));
    dims.push_back(0);
  }
  if (dims.size() != call.integers("shifts").size())
    return call.error("shifts and dims differ in length");
  for (auto [dim, shift] : llvm::zip(dims, call.integers("shifts"))) {
    int64_t size = shapeOf(x)[dim], moved = llvm::mod(shift, size);
    if (moved != 0)
      x = b.concat({b.slice(x, dim, size - moved, moved),
                    b.slice(x, dim, 0, size - moved)},
                   dim);
  }
  return call.give(b.reshape(x, call.tensor("self")->shape));
}

template <Comparison Keeps>
static LogicalResult importTriangle(Call &call) {
  TensorBuilder &b = call.b;
  Value x = call.value("self");
  if (rankOf(x) < 2)
    return call.error("it needs a matrix");
  Dims matrix = shapeOf(x).take_back(2);
  Value diagonal = b.sub(b.iota(matrix, 1), b.iota(matrix, 0));
  Value kept =
      b.compare(Keeps, diagonal, call.as("diagonal", elementOf(diagonal)));
  return call.give(b.select(kept, x, 0.0));
}

void addRearrangements(OpTable &table) {
  table.add("cat concat concatenate", "AnyTensors tensors, Int dim=0",
            importCat);
  table.add("stack", "Tensors tensors, Int dim=0", importStack);
  table.add("repeat", "Tensor self, Ints repeats", [](Call &call) {
    return giveTiled(call, call.integers("repeats"));
  });
  table.add("tile", "Tensor self, Ints dims",
            [](Call &call) { return giveTiled(call, call.integers("dims")); });
  table.add("repeat_interleave.self_int",
            "Tensor self, Int repeats, Dim? dim, Hint output_size",
            importRepeatInterleave);
  table.add("pad constant_pad_nd",
            "Tensor self, Ints pad, String mode=constant, Number value=0",
            [](Call &call) {
              return givePadded(call, call.integers("pad"), call.text("mode"));
            });
  table.add("reflection_pad1d reflection_pad2d reflection_pad3d",
            "Tensor self, Ints padding", [](Call &call) {
              return givePadded(call, call.integers("padding"), "reflect");
            });
  table.add("replication_pad1d replication_pad2d replication_pad3d",
            "Tensor self, Ints padding", [](Call &call) {
              return givePadded(call, call.integers("padding"), "replicate");
            });
  table.add("flip", "Tensor self, Dims dims", importFlip);
  table.add("roll", "Tensor self, Ints shifts, Dims? dims", importRoll);
  table.add("tril", "Tensor self, Int diagonal=0",
            importTriangle<Comparison::Le>);
  table.add("triu", "Tensor self, Int diagonal=0",
            importTriangle<Comparison::Ge>);
}

} // namespace quipc::importer
