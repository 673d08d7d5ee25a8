//===- Windows.cpp - Sliding windows along a dimension --------------------===//

#include "Ops/Windows.h"

namespace quipc::importer {

FailureOr<Shape> readPerDimension(Call &call, StringRef name, int64_t rank,
                                  int64_t least, Dims ifNone) {
  Dims given = call.integers(name).empty() ? ifNone : call.integers(name);
  Shape numbers = given.size() == 1 ? Shape(rank, given.front()) : Shape(given);
  auto fits = [&](int64_t number) {
    return number >= least && number <= kMaxElements;
  };
  if (std::cmp_equal(numbers.size(), rank) && llvm::all_of(numbers, fits))
    return numbers;
  return call.error("argument '" + name + "' must be " + Twine(rank) +
                    " numbers, each " + Twine(least) + " or more");
}

FailureOr<Windows> readWindows(Call &call, Dims lengths, Dims taps, bool tiles,
                               bool roundsUp) {
  auto rank = static_cast<int64_t>(lengths.size());
  Shape ones(rank, 1);
  FailureOr<Shape> strides =
      readPerDimension(call, "stride", rank, 1, tiles ? taps : ones);
  FailureOr<Shape> paddings = readPerDimension(call, "padding", rank, 0, {0});
  FailureOr<Shape> dilations =
      readPerDimension(call, "dilation", rank, 1, ones);
  if (failed(strides) || failed(paddings) || failed(dilations))
    return failure();

  Windows windows;
  for (int64_t dim : llvm::seq(rank)) {
    Window window{taps[dim], (*strides)[dim], (*paddings)[dim],
                  (*dilations)[dim], lengths[dim]};
    if (failed(call.expectCountable({window.taps, window.dilation})))
      return failure();
    int64_t room = window.length + 2 * window.padding - window.span() +
                   (roundsUp ? window.stride - 1 : 0);
    window.count = room < 0 ? 0 : room / window.stride + 1;
    // A window that only rounding adds must start inside the input.
    if (roundsUp &&
        (window.count - 1) * window.stride >= window.length + window.padding)
      --window.count;
    if (window.count < 1)
      return call.error("a window of " + describe(taps) + " does not fit " +
                        describe(lengths));
    windows.push_back(window);
  }
  return windows;
}

Shape countWindows(ArrayRef<Window> windows) {
  return llvm::map_to_vector<4>(windows, std::mem_fn(&Window::count));
}

Value padToReach(TensorBuilder &b, Value x, int64_t dim, const Window &window,
                 double filler) {
  return padWith(b, x, b.constant({}, elementOf(x), filler), dim,
                 window.padding,
                 window.reach() - window.padding - window.length);
}

SmallVector<Value> sliceTaps(TensorBuilder &b, Value x, int64_t dim,
                             const Window &window) {
  return llvm::map_to_vector(llvm::seq(window.taps), [&](int64_t tap) {
    return b.slice(x, dim, tap * window.dilation, window.count, window.stride);
  });
}

Value addTapsBack(TensorBuilder &b, ArrayRef<Value> taps, int64_t dim,
                  const Window &window) {
  Value sum;
  for (int64_t tap : llvm::seq(window.taps)) {
    Value term = b.unslice(b.widen(taps[tap]), dim, tap * window.dilation,
                           window.reach(), window.stride);
    sum = sum ? b.add(sum, term) : term;
  }
  sum = padWith(b, sum, b.constant({}, elementOf(sum), 0), dim, -window.padding,
                window.length + window.padding - window.reach());
  return b.convert(sum, elementOf(taps.front()));
}

static Shape channelsLastOrder(int64_t rank) {
  Shape order = replaceDims(dimRange(0, rank), 1, 1, {});
  order.push_back(1);
  return order;
}

Value toChannelsLast(TensorBuilder &b, Value x) {
  return b.transpose(x, channelsLastOrder(rankOf(x)));
}

Value fromChannelsLast(Call &call, Value x) {
  call.context.channelsLast.insert(x);
  return call.b.transpose(x, invertPermutation(channelsLastOrder(rankOf(x))));
}

//===----------------------------------------------------------------------===//
// Ops that give the windows themselves
//===----------------------------------------------------------------------===//

/// Adds a dimension of taps at `at`, counted without it.
static Value stackTaps(TensorBuilder &b, Value x, int64_t dim,
                       const Window &window, int64_t at) {
  SmallVector<Value> taps =
      sliceTaps(b, padToReach(b, x, dim, window, 0), dim, window);
  for (Value &tap : taps)
    tap = b.reshape(tap, replaceDims(shapeOf(tap), at, 0, {1}));
  return b.concat(taps, at);
}

static LogicalResult importUnfold(Call &call) {
  TensorBuilder &b = call.b;
  Tensor *self = call.tensor("self");
  int64_t dim = call.integer("dimension"), length = self->shape[dim];
  int64_t size = call.integer("size"), step = call.integer("step");
  if (size < 1 || size > length || step < 1)
    return call.error("size and step do not fit a length of " + Twine(length));
  Shape windows{(length - size) / step + 1, size};
  Shape shape = replaceDims(self->shape, dim, 1, windows.front());
  shape.push_back(size);
  if (failed(call.expectShape(shape)))
    return failure();
  Value positions =
      b.add(b.mul(b.iota(windows, 0), asNumber(std::min(step, length))),
            b.iota(windows, 1));
  Shape order = replaceDims(dimRange(0, self->rank() + 1), dim + 1, 1, {});
  order.push_back(dim + 1);
  return call.giveCopyForView(
      self, b.transpose(take(b, call.read(self), dim, positions), order));
}

/// PyTorch addresses the storage, which is known only if `self` covers it in
/// order.
static LogicalResult importAsStrided(Call &call) {
  TensorBuilder &b = call.b;
  Tensor *self = call.tensor("self");
  Dims shape = call.integers("size"), strides = call.integers("stride");
  if (failed(call.expectShape(shape)))
    return failure();
  if (!self->layout || !self->layout->isDense())
    return call.error("it needs a contiguous tensor");
  int64_t first = call.has("storage_offset")
                      ? std::clamp(call.integer("storage_offset"),
                                   -kMaxElements, kMaxElements) -
                            self->layout->offset
                      : 0;
  StridedLayout layout{Shape(shape), Shape(strides), first};
  bool isCountable =
      llvm::equal(shape, strides, [](int64_t size, int64_t stride) {
        return countElements({size, stride}).has_value();
      });
  if (!isCountable || first < 0 || endOf(layout) > product(self->shape))
    return call.error("it reaches outside its argument");
  Value positions = b.integer(shape, b.builder.getI64Type(), first);
  for (int64_t dim : llvm::seq(rankOf(positions)))
    positions =
        b.add(positions, b.mul(b.iota(shape, dim), asNumber(strides[dim])));
  return call.giveCopyForView(
      self,
      take(b, b.reshape(call.read(self), product(self->shape)), 0, positions));
}

static FailureOr<Windows> readPatches(Call &call, Dims lengths) {
  FailureOr<Shape> taps = readPerDimension(call, "kernel_size", 2, 1);
  if (failed(taps) || failed(call.expectFewSteps((*taps)[0] + (*taps)[1])))
    return failure();
  return readWindows(call, lengths, *taps, /*tiles=*/false);
}

static LogicalResult importImageToColumns(Call &call) {
  Value x = call.value("self");
  Shape shape(shapeOf(x));
  int64_t rank = rankOf(x);
  if (rank != 3 && rank != 4)
    return call.error("it needs an image or a batch of them");
  FailureOr<Windows> windows = readPatches(call, Dims(shape).take_back(2));
  if (failed(windows))
    return failure();
  const Window &rows = (*windows)[0], &columns = (*windows)[1];
  shape = replaceDims(
      shape, rank - 3, 3,
      {countElements({shape[rank - 3], rows.taps, columns.taps}).value_or(-1),
       countElements(countWindows(*windows)).value_or(-1)});
  if (failed(call.expectShape(shape)))
    return failure();
  x = stackTaps(call.b, x, rank - 2, rows, rank - 2);
  return call.give(
      call.b.reshape(stackTaps(call.b, x, rank, columns, rank - 1), shape));
}

/// The transpose of `stackTaps`. `dim` is counted without the taps' dimension.
static Value unstackTaps(TensorBuilder &b, Value x, int64_t dim,
                         const Window &window, int64_t at) {
  auto taps = llvm::map_to_vector(llvm::seq(window.taps), [&](int64_t tap) {
    return b.reshape(b.slice(x, at, tap, 1),
                     replaceDims(shapeOf(x), at, 1, {}));
  });
  return addTapsBack(b, taps, dim, window);
}

static LogicalResult importColumnsToImage(Call &call) {
  TensorBuilder &b = call.b;
  Value x = call.value("self");
  int64_t rank = rankOf(x);
  FailureOr<Shape> lengths = readPerDimension(call, "output_size", 2, 1);
  if (failed(lengths))
    return failure();
  FailureOr<Windows> windows = readPatches(call, *lengths);
  if (failed(windows))
    return failure();
  const Window &rows = (*windows)[0], &columns = (*windows)[1];
  int64_t taps = rows.taps * columns.taps;
  if ((rank != 2 && rank != 3) || shapeOf(x)[rank - 2] % taps != 0 ||
      countElements(countWindows(*windows)) != shapeOf(x).back())
    return call.error("columns of shape " + describe(shapeOf(x)) +
                      " do not make an image of " + describe(*lengths));
  int64_t channels = shapeOf(x)[rank - 2] / taps;
  if (failed(call.expectShape(replaceDims(
          shapeOf(x), rank - 2, 2, {channels, rows.length, columns.length}))))
    return failure();
  x = b.reshape(x, replaceDims(shapeOf(x), rank - 2, 2,
                               {channels, rows.taps, columns.taps, rows.count,
                                columns.count}));
  x = unstackTaps(b, b.widen(x), rank + 1, columns, rank);
  return call.give(b.convert(unstackTaps(b, x, rank - 1, rows, rank - 1),
                             call.tensor("self")->element));
}

void addWindows(OpTable &table) {
  table.add("unfold", "Tensor self, Dim dimension, Int size, Int step",
            importUnfold);
  table.add("as_strided",
            "Tensor self, Ints size, Ints stride, Int? storage_offset",
            importAsStrided);
  StringRef patches = "FloatTensor self, Ints kernel_size, Ints dilation, Ints "
                      "padding, Ints stride";
  table.add("im2col", patches, importImageToColumns);
  table.add("col2im", patches + ", Ints output_size", importColumnsToImage);
}

} // namespace quipc::importer
