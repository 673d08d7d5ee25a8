//===- Views.cpp - Ops whose results share their argument's memory --------===//

#include "Ops/Formulas.h"

#include <algorithm>

namespace quipc::importer {

//===----------------------------------------------------------------------===//
// Reshaping
//===----------------------------------------------------------------------===//

enum class MayCopy : bool { No, Yes };

/// One size may be -1.
static LogicalResult giveReshaped(Call &call, Dims sizes, MayCopy mayCopy) {
  Tensor *self = call.tensor("self");
  Shape shape(sizes);
  if (auto *free = llvm::find(shape, -1); free != shape.end()) {
    *free = 1;
    *free = product(self->shape) /
            std::max<int64_t>(countElements(shape).value_or(1), 1);
  }
  if (countElements(shape) != product(self->shape))
    return call.error("it cannot reshape " + describe(self->shape) + " to " +
                      describe(sizes));
  if (mayCopy == MayCopy::Yes &&
      !(self->layout && self->layout->reshape(shape)))
    return call.give(call.b.reshape(call.read(self), shape));
  return call.giveView(call.memory.reshape(self, shape));
}

static LogicalResult importFlatten(Call &call) {
  Tensor *self = call.tensor("self");
  if (self->rank() == 0)
    return giveReshaped(call, {1}, MayCopy::No);
  int64_t first = call.integer("start_dim"), last = call.integer("end_dim");
  if (failed(call.wrapDim(first, self->rank())) ||
      failed(call.wrapDim(last, self->rank())))
    return failure();
  if (first > last)
    return call.error("start_dim comes after end_dim");
  if (first == last)
    return call.giveArgument(self);
  return giveReshaped(call,
                      replaceDims(self->shape, first, last - first + 1, {-1}),
                      MayCopy::Yes);
}

static LogicalResult importSqueeze(Call &call) {
  Shape shape;
  for (auto [dim, size] : llvm::enumerate(call.tensor("self")->shape))
    if (size != 1 ||
        (call.has("dim") &&
         !llvm::is_contained(call.integers("dim"), static_cast<int64_t>(dim))))
      shape.push_back(size);
  return giveReshaped(call, shape, MayCopy::No);
}

static LogicalResult importUnsqueeze(Call &call) {
  Tensor *self = call.tensor("self");
  int64_t dim = call.integer("dim");
  if (failed(call.wrapDim(dim, self->rank() + 1)))
    return failure();
  return giveReshaped(call, replaceDims(self->shape, dim, 0, {1}), MayCopy::No);
}

/// A size of -1 keeps the tensor's.
static LogicalResult giveExpanded(Call &call, Tensor *tensor, Dims sizes) {
  Shape shape(sizes);
  for (auto [size, old] :
       llvm::zip(llvm::reverse(shape), llvm::reverse(tensor->shape)))
    size = size == -1 ? old : size;
  if (!countElements(shape) || !broadcastsTo(tensor->shape, shape))
    return call.error("it cannot expand " + describe(tensor->shape) + " to " +
                      describe(sizes));
  return call.giveView(call.memory.broadcast(tensor, shape));
}

static LogicalResult importBroadcastTensors(Call &call) {
  for (Tensor *tensor : call.tensors("tensors"))
    if (failed(giveExpanded(call, tensor, call.recorded().layout.shape)))
      return failure();
  return success();
}

static void addReshapes(OpTable &table) {
  table.add("view _unsafe_view", "Tensor self, Ints size", [](Call &call) {
    return giveReshaped(call, call.integers("size"), MayCopy::No);
  });
  table.add("view.dtype", "Tensor self, ScalarType dtype", [](Call &call) {
    return call.dtype("dtype") == call.tensor("self")->element
               ? call.giveView(call.memory.detach(call.tensor("self")))
               : call.error("it reinterprets bits, which is not supported");
  });
  table.add("reshape", "Tensor self, Ints shape", [](Call &call) {
    return giveReshaped(call, call.integers("shape"), MayCopy::Yes);
  });
  table.add("view_as reshape_as", "Tensor self, Tensor other", [](Call &call) {
    return giveReshaped(call, call.tensor("other")->shape, MayCopy::Yes);
  });
  table.add("flatten", "Tensor self, Int start_dim=0, Int end_dim=-1",
            importFlatten);
  table.add("ravel", "Tensor self", [](Call &call) {
    Tensor *self = call.tensor("self");
    if (self->layout && self->layout->isDense())
      return giveReshaped(call, {-1}, MayCopy::No);
    return call.give(call.b.reshape(call.read(self), product(self->shape)));
  });
  table.add("unflatten", "Tensor self, Dim dim, Ints sizes", [](Call &call) {
    return giveReshaped(call,
                        replaceDims(call.tensor("self")->shape,
                                    call.integer("dim"), 1,
                                    call.integers("sizes")),
                        MayCopy::No);
  });
  table.add("squeeze", "Tensor self, Dims? dim", importSqueeze);
  table.add("unsqueeze", "Tensor self, Int dim", importUnsqueeze);
  table.add("expand broadcast_to", "Tensor self, Ints size, Hint implicit",
            [](Call &call) {
              return giveExpanded(call, call.tensor("self"),
                                  call.integers("size"));
            });
  table.add("expand_as", "Tensor self, Tensor other", [](Call &call) {
    return giveExpanded(call, call.tensor("self"), call.tensor("other")->shape);
  });
  table.add("broadcast_tensors", "Tensors tensors", importBroadcastTensors);
  table.add("alias lift_fresh", "Tensor self", [](Call &call) {
    return giveReshaped(call, call.tensor("self")->shape, MayCopy::No);
  });
  table.add("detach", "Tensor self", [](Call &call) {
    return call.giveView(call.memory.detach(call.tensor("self")));
  });
  // torch.tensor(..) ends with this, and may gain a gradient in place later.
  table.add("detach_", "Tensor self", [](Call &call) {
    Tensor *self = call.tensor("self");
    return call.memory.carriesGradient(call.read(self))
               ? call.giveView(call.memory.detach(self))
               : call.giveArgument(self);
  });
}

//===----------------------------------------------------------------------===//
// Transposing
//===----------------------------------------------------------------------===//

static LogicalResult givePermuted(Call &call, Dims permutation) {
  Tensor *self = call.tensor("self");
  if (permutation.size() != self->shape.size())
    return call.error("it must list each of " + Twine(self->rank()) +
                      " dimensions");
  return call.giveView(call.memory.transpose(self, permutation));
}

static LogicalResult giveSwapped(Call &call, int64_t first, int64_t second) {
  int64_t rank = call.tensor("self")->rank();
  if (failed(call.wrapDim(first, rank)) || failed(call.wrapDim(second, rank)))
    return failure();
  Shape permutation = dimRange(0, rank);
  std::swap(permutation[first], permutation[second]);
  return givePermuted(call, permutation);
}

/// Keeps the other dimensions in their order.
static Shape movingPermutation(int64_t rank, Dims sources, Dims destinations) {
  Shape permutation(rank, -1);
  for (auto [source, destination] : llvm::zip(sources, destinations))
    permutation[destination] = source;
  for (int64_t dim : llvm::seq(rank))
    if (!llvm::is_contained(sources, dim))
      *llvm::find(permutation, -1) = dim;
  return permutation;
}

static LogicalResult importMoveDim(Call &call) {
  Dims sources = call.integers("source");
  Dims destinations = call.integers("destination");
  if (sources.size() != destinations.size())
    return call.error("source and destination differ in length");
  return givePermuted(call, movingPermutation(call.tensor("self")->rank(),
                                              sources, destinations));
}

static void addTransposes(OpTable &table) {
  table.add("permute", "Tensor self, Dims dims", [](Call &call) {
    return givePermuted(call, call.integers("dims"));
  });
  table.add(
      "transpose swapdims", "Tensor self, Int dim0, Int dim1", [](Call &call) {
        return giveSwapped(call, call.integer("dim0"), call.integer("dim1"));
      });
  table.add("swapaxes", "Tensor self, Int axis0, Int axis1", [](Call &call) {
    return giveSwapped(call, call.integer("axis0"), call.integer("axis1"));
  });
  table.add("mT", "Tensor self",
            [](Call &call) { return giveSwapped(call, -2, -1); });
  table.add("t numpy_T", "Tensor self", [](Call &call) {
    Shape permutation = dimRange(0, call.tensor("self")->rank());
    std::reverse(permutation.begin(), permutation.end());
    return givePermuted(call, permutation);
  });
  table.add("movedim moveaxis", "Tensor self, Dims source, Dims destination",
            importMoveDim);
}

//===----------------------------------------------------------------------===//
// Slicing
//===----------------------------------------------------------------------===//

static int64_t sizeAlongDim(Call &call) {
  return call.tensor("self")->shape[call.integer("dim")];
}

static LogicalResult giveSlice(Call &call, int64_t start, int64_t size,
                               int64_t step = 1) {
  return call.giveView(call.memory.slice(
      call.tensor("self"), call.integer("dim"), start, size, step));
}

/// As Python reads the bounds of a slice.
static int64_t clampBound(int64_t bound, int64_t size) {
  return std::clamp<int64_t>(bound < 0 ? bound + size : bound, 0, size);
}

/// The slice that the arguments name, of a tensor like `self`.
static FailureOr<Tensor *> findSlice(Call &call, Tensor *tensor) {
  int64_t size = sizeAlongDim(call), step = call.integer("step");
  if (step < 1)
    return call.error("step must be positive");
  int64_t start = clampBound(call.integer("start"), size);
  int64_t end = call.has("end") ? clampBound(call.integer("end"), size) : size;
  return call.memory.slice(tensor, call.integer("dim"), start,
                           end > start ? (end - start - 1) / step + 1 : 0,
                           step);
}

static LogicalResult giveView(Call &call, FailureOr<Tensor *> view) {
  return failed(view) ? failure() : call.giveView(*view);
}

static LogicalResult importNarrow(Call &call) {
  int64_t size = sizeAlongDim(call), length = call.integer("length");
  int64_t start = call.integer("start");
  start = start < 0 ? start + size : start;
  if (start < 0 || length < 0 || length > size - start)
    return call.error("the range does not fit a size of " + Twine(size));
  return giveSlice(call, start, length);
}

static FailureOr<Tensor *> findSelected(Call &call, Tensor *self,
                                        int64_t index) {
  int64_t dim = call.integer("dim"), size = self->shape[dim];
  if (index < -size || index >= size)
    return call.error("index " + Twine(index) + " is out of range for size " +
                      Twine(size));
  Tensor *slice = call.memory.slice(self, dim, (index + size) % size, 1);
  return call.memory.reshape(slice, replaceDims(self->shape, dim, 1, {}));
}

static FailureOr<Tensor *> findIndexed(Call &call, Tensor *tensor) {
  return findSelected(call, tensor, call.integer("index"));
}

static LogicalResult importUnbind(Call &call) {
  if (failed(call.expectResults(sizeAlongDim(call))))
    return failure();
  for (int64_t index : llvm::seq(sizeAlongDim(call)))
    if (failed(giveView(call, findSelected(call, call.tensor("self"), index))))
      return failure();
  return success();
}

static LogicalResult givePieces(Call &call, Dims sizes) {
  int64_t start = 0, total = sizeAlongDim(call);
  for (int64_t size : sizes) {
    if (size < 0 || size > total - start ||
        failed(giveSlice(call, start, size)))
      break;
    start += size;
  }
  if (start != total)
    return call.error("the sizes " + describe(sizes) + " do not add up to " +
                      Twine(total));
  return success();
}

static LogicalResult giveEqualPieces(Call &call, int64_t size) {
  int64_t total = sizeAlongDim(call);
  if (size < 1)
    return call.error("pieces must have a positive size and number");
  if (failed(call.expectResults(llvm::divideCeilSigned(total, size))))
    return failure();
  Shape sizes(total / size, size);
  if (total % size != 0)
    sizes.push_back(total % size);
  return givePieces(call, sizes);
}

static FailureOr<Tensor *> findDiagonal(Call &call, Tensor *view) {
  Memory &memory = call.memory;
  int64_t rank = view->rank(), offset = call.integer("offset");
  int64_t rowDim = call.integer("dim1"), columnDim = call.integer("dim2");
  int64_t rows = view->shape[rowDim], columns = view->shape[columnDim];
  if (rowDim == columnDim || offset <= -rows || offset >= columns)
    return call.error("there is no such diagonal");
  view = memory.transpose(
      view, movingPermutation(rank, {rowDim, columnDim}, {rank - 2, rank - 1}));
  view = memory.reshape(view,
                        replaceDims(view->shape, rank - 2, 2, rows * columns));
  int64_t row = std::max<int64_t>(-offset, 0);
  int64_t column = std::max<int64_t>(offset, 0);
  return memory.slice(view, rank - 2, row * columns + column,
                      std::min(rows - row, columns - column), columns + 1);
}

using PartFinder = FailureOr<Tensor *> (*)(Call &, Tensor *);

/// Gives a copy of `self` with `src` in place of one part.
template <PartFinder Find>
static LogicalResult importWithPart(Call &call) {
  Tensor *copy = call.memory.allocate(call.value("self"));
  FailureOr<Tensor *> part = Find(call, copy);
  if (failed(part))
    return failure();
  if ((*part)->shape != call.tensor("src")->shape)
    return call.error("values of shape " + describe(call.tensor("src")->shape) +
                      " do not fit " + describe((*part)->shape));
  llvm::cantFail(call.memory.write(call.b, *part, call.as("src", copy->element),
                                   /*gradEnabled=*/true));
  return call.give(call.read(copy));
}

template <PartFinder Find>
static void addPart(OpTable &table, StringRef name, StringRef arguments) {
  table.add(name, "Tensor self, " + arguments, [](Call &call) {
    return giveView(call, Find(call, call.tensor("self")));
  });
  table.add((name + "_scatter").str(), "Tensor self, Tensor src, " + arguments,
            importWithPart<Find>);
}

static void addSlices(OpTable &table) {
  addPart<findSlice>(table, "slice",
                     "Dim dim=0, Int start=0, Int? end, Int step=1");
  addPart<findIndexed>(table, "select", "Dim dim, Int index");
  addPart<findDiagonal>(table, "diagonal",
                        "Int offset=0, Dim dim1=0, Dim dim2=1");
  table.add("narrow", "Tensor self, Dim dim, Int start, Int length",
            importNarrow);
  table.add("unbind", "Tensor self, Dim dim=0", importUnbind);
  table.add("split unsafe_split", "Tensor self, Int split_size, Dim dim=0",
            [](Call &call) {
              return giveEqualPieces(call, call.integer("split_size"));
            });
  table.add(
      "split.sizes", "Tensor self, Ints split_size, Dim dim=0",
      [](Call &call) { return givePieces(call, call.integers("split_size")); });
  table.add("split_with_sizes", "Tensor self, Ints split_sizes, Dim dim=0",
            [](Call &call) {
              return givePieces(call, call.integers("split_sizes"));
            });
  table.add("chunk unsafe_chunk", "Tensor self, Int chunks, Dim dim=0",
            [](Call &call) {
              int64_t chunks = call.integer("chunks");
              return giveEqualPieces(
                  call, chunks > 0
                            ? llvm::divideCeilSigned(sizeAlongDim(call), chunks)
                            : 0);
            });
}

void addViews(OpTable &table) {
  addReshapes(table);
  addTransposes(table);
  addSlices(table);
}

} // namespace quipc::importer
