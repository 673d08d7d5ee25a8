//===- Convolutions.cpp - Convolutions in one to three dimensions ---------===//
//
// All become the dialect's two-dimensional, channels-last convolution, or a
// matrix product. Tensors here are [batch, positions.., channels], and filters
// [output channels, taps.., channels of a group].
//
//===----------------------------------------------------------------------===//

#include "Ops/Windows.h"

namespace quipc::importer {

/// Tensor cores need channels in multiples of this.
constexpr int64_t kChannelAlignment = 8;

static Value buildPlanar(TensorBuilder &b, ConvolutionKind kind, Value lhs,
                         Value rhs, Dims shape, ArrayRef<Window> windows,
                         int64_t groups) {
  const Window &rows = windows[0], &columns = windows[1];
  return b.create<ConvolutionOp>(
      typeOf(lhs).clone(shape), kind, lhs, rhs,
      Shape{rows.stride, columns.stride}, Shape{rows.padding, columns.padding},
      Shape{rows.dilation, columns.dilation}, groups);
}

/// Moves each tile of a stride's size into the channels.
static Value foldTiles(TensorBuilder &b, Value x, ArrayRef<Window> windows) {
  Dims shape = shapeOf(x);
  int64_t high = windows[0].stride, wide = windows[1].stride;
  Shape tiles{shape[0], shape[1] / high, high, shape[2] / wide,
              wide * shape[3]};
  return b.reshape(b.swapDims(b.reshape(x, tiles), 2, 3),
                   {shape[0], tiles[1], tiles[3], high * tiles[4]});
}

/// Makes the stride 1 and the padding 0. Windows that do not overlap get a
/// single tap, and the few channels of an image become enough for tensor cores.
static void foldStride(TensorBuilder &b, Value &x, Value &filter,
                       Windows &windows) {
  for (auto [index, window] : llvm::enumerate(windows)) {
    auto dim = static_cast<int64_t>(index) + 1;
    int64_t missing = llvm::mod(-window.taps, window.stride);
    window.taps += missing;
    filter = b.pad(filter, dim, 0, missing);
    x = padToReach(b, x, dim, window, 0);
  }
  x = foldTiles(b, x, windows);
  filter = foldTiles(b, filter, windows);
  for (Window &window : windows)
    window = {window.taps / window.stride,    1,           0, 1,
              window.reach() / window.stride, window.count};
  if (isHalf(elementOf(x))) {
    int64_t missing = llvm::mod(-shapeOf(x).back(), kChannelAlignment);
    x = b.pad(x, 3, 0, missing);
    filter = b.pad(filter, 3, 0, missing);
  }
}

static bool paysToFoldStride(Value x, ArrayRef<Window> windows) {
  bool tiles = true, hasFewChannels = isHalf(elementOf(x)) &&
                                      shapeOf(x).back() < kChannelAlignment;
  for (const Window &window : windows) {
    if (window.dilation != 1 || window.taps < window.stride)
      return false;
    tiles &= window.taps == window.stride;
  }
  return tiles || hasFewChannels;
}

/// A single tap with a stride is one without on a slice, whose gradient then
/// fuses with what follows.
static void sliceStride(TensorBuilder &b, Value &x, int64_t dim,
                        Window &window) {
  if (window.taps != 1 || window.padding != 0)
    return;
  x = b.slice(x, dim, 0, window.count, window.stride);
  window = {1, 1, 0, 1, window.count, window.count};
}

static Value convolvePlanes(TensorBuilder &b, Value x, Value filter,
                            Windows windows, int64_t groups) {
  Shape shape{shapeOf(x)[0], windows[0].count, windows[1].count,
              shapeOf(filter)[0]};
  if (windows[0].taps * windows[1].taps == 1)
    for (int64_t dim : {1, 2})
      sliceStride(b, x, dim, windows[dim - 1]);
  if (groups == 1 && paysToFoldStride(x, windows)) {
    foldStride(b, x, filter, windows);
    if (int64_t channels = shapeOf(x).back();
        sizeOf(filter) == shape.back() * channels) {
      Value rows = b.reshape(x, {sizeOf(x) / channels, channels});
      return b.reshape(b.matmul(rows, b.transposeMatrix(b.reshape(
                                          filter, {shape.back(), channels}))),
                       shape);
    }
  }
  return buildPlanar(b, ConvolutionKind::Output, x, filter, shape, windows,
                     groups);
}

/// Makes the taps of the first dimension channels, within each group.
static Value flattenFilter(TensorBuilder &b, Value filter) {
  Dims shape = shapeOf(filter);
  return b.reshape(b.transpose(filter, {0, 2, 3, 1, 4}),
                   {shape[0], shape[2], shape[3], shape[1] * shape[4]});
}

static Value convolveVolumes(TensorBuilder &b, Value x, Value filter,
                             const Windows &windows, int64_t groups) {
  Shape shape(shapeOf(x));
  const Window &depth = windows.front();
  x = b.reshape(x, replaceDims(shape, 4, 1, {groups, shape[4] / groups}));
  x = b.concat(sliceTaps(b, padToReach(b, x, 1, depth, 0), 1, depth), 5);
  x = b.reshape(
      x, {shape[0] * depth.count, shape[2], shape[3], shape[4] * depth.taps});
  Value y = convolvePlanes(b, x, flattenFilter(b, filter),
                           {windows[1], windows[2]}, groups);
  return b.reshape(y, replaceDims(shapeOf(y), 0, 1, {shape[0], depth.count}));
}

/// The gradient of a convolution's input, if `y` is that of its output.
static Value spreadPlanes(TensorBuilder &b, Value y, Value filter,
                          ArrayRef<Window> windows, int64_t groups) {
  Shape shape{shapeOf(y)[0], windows[0].length, windows[1].length,
              shapeOf(filter).back() * groups};
  return buildPlanar(b, ConvolutionKind::Input, filter, y, shape, windows,
                     groups);
}

static Value spreadVolumes(TensorBuilder &b, Value y, Value filter,
                           ArrayRef<Window> windows, int64_t groups) {
  const Window &depth = windows.front();
  int64_t batch = shapeOf(y)[0], channels = shapeOf(filter).back();
  y = b.reshape(y, replaceDims(shapeOf(y), 0, 2, batch * depth.count));
  Value x = spreadPlanes(b, y, flattenFilter(b, filter), windows.drop_front(),
                         groups);
  Shape shape{batch, depth.count, windows[1].length, windows[2].length,
              groups * channels};
  x = b.reshape(x, replaceDims(shape, 4, 1, {groups, depth.taps * channels}));
  auto taps = llvm::map_to_vector(llvm::seq(depth.taps), [&](int64_t tap) {
    return b.reshape(b.slice(x, 5, tap * channels, channels), shape);
  });
  return addTapsBack(b, taps, 1, depth);
}

static Value convolve(TensorBuilder &b, Value x, Value filter,
                      const Windows &windows, int64_t groups,
                      bool isTransposed) {
  if (windows.size() == 3)
    return isTransposed ? spreadVolumes(b, x, filter, windows, groups)
                        : convolveVolumes(b, x, filter, windows, groups);
  if (windows.size() == 2)
    return isTransposed ? spreadPlanes(b, x, filter, windows, groups)
                        : convolvePlanes(b, x, filter, windows, groups);
  auto asPlane = [&](Value line) {
    return b.reshape(line, replaceDims(shapeOf(line), 1, 0, {1}));
  };
  Value y = convolve(b, asPlane(x), asPlane(filter),
                     {Window(), windows.front()}, groups, isTransposed);
  return b.reshape(y, replaceDims(shapeOf(y), 1, 1, {}));
}

//===----------------------------------------------------------------------===//
// Arguments
//===----------------------------------------------------------------------===//

static Dims spatialShape(Value x) {
  return shapeOf(x).drop_front().drop_back();
}

/// For the paddings "valid" and "same". The dialect pads evenly, so an odd
/// position is added to `x`.
static FailureOr<Windows> readNamedPadding(Call &call, Value &x, Dims taps) {
  auto rank = static_cast<int64_t>(taps.size());
  FailureOr<Shape> dilations = readPerDimension(call, "dilation", rank, 1, {1});
  if (failed(dilations))
    return failure();
  if (call.text("padding") == "valid")
    return readWindows(call, spatialShape(x), taps, /*tiles=*/false);
  if (call.text("padding") != "same" ||
      llvm::any_of(call.integers("stride"),
                   [](int64_t step) { return step != 1; }))
    return call.error("padding must be 'valid', or 'same' with a stride of 1");
  Windows windows;
  for (int64_t dim : llvm::seq(rank)) {
    if (failed(call.expectCountable({taps[dim], (*dilations)[dim]})))
      return failure();
    int64_t total = (taps[dim] - 1) * (*dilations)[dim],
            length = spatialShape(x)[dim];
    x = call.b.pad(x, dim + 1, 0, total % 2);
    windows.push_back({taps[dim], 1, total / 2, (*dilations)[dim],
                       length + total % 2, length});
  }
  return windows;
}

/// The windows of the convolution whose output has the shape of `y`. Where
/// output_padding makes room for more, `y` gets zeros.
static FailureOr<Windows> readTransposedWindows(Call &call, Value &y,
                                                Dims taps) {
  auto rank = static_cast<int64_t>(taps.size());
  Dims lengths = Dims(call.recorded().layout.shape).take_back(rank);
  FailureOr<Shape> extra =
      readPerDimension(call, "output_padding", rank, 0, {0});
  if (failed(extra) || lengths.size() != taps.size())
    return call.error("output_padding does not fit its result");
  FailureOr<Windows> windows =
      readWindows(call, lengths, taps, /*tiles=*/false);
  if (failed(windows))
    return failure();
  for (int64_t dim : llvm::seq(rank)) {
    const Window &window = (*windows)[dim];
    int64_t added = (*extra)[dim] / window.stride;
    if (window.count != spatialShape(y)[dim] + added ||
        window.length !=
            window.reach() - 2 * window.padding + (*extra)[dim] % window.stride)
      return call.error("it does not give the shape that the graph records");
    y = call.b.pad(y, dim + 1, 0, added);
  }
  return windows;
}

static LogicalResult checkOperands(Call &call, bool isTransposed) {
  Tensor *input = call.tensor("input"), *weight = call.tensor("weight");
  int64_t rank = weight->rank(), groups = call.integer("groups");
  bool fits = rank >= 3 && rank <= 5 &&
              (input->rank() == rank || input->rank() == rank - 1) &&
              groups >= 1 && weight->shape[0] % groups == 0;
  if (!fits ||
      input->shape[input->rank() - rank + 1] !=
          (isTransposed ? weight->shape[0] : weight->shape[1] * groups))
    return call.error("a weight of " + describe(weight->shape) + " in " +
                      Twine(groups) + " groups does not fit an input of " +
                      describe(input->shape));
  for (StringRef name : {"weight", "bias"})
    if (call.has(name) && call.tensor(name)->element != input->element)
      return call.error(
          "it mixes " + describe(input->element) + " and " +
          describe(call.tensor(name)->element) +
          ", which needs autocast: use precision bf16, or convert one");
  return rank == 5 ? call.expectFewSteps(weight->shape[2]) : success();
}

static LogicalResult giveConvolution(Call &call, bool isTransposed) {
  TensorBuilder &b = call.b;
  if (failed(checkOperands(call, isTransposed)))
    return failure();
  Value x = call.value("input"),
        filter = toChannelsLast(b, call.value("weight"));
  int64_t rank = rankOf(x), groups = call.integer("groups");
  x = toChannelsLast(b, rank == rankOf(filter)
                            ? x
                            : b.reshape(x, replaceDims(shapeOf(x), 0, 0, {1})));
  Dims taps = spatialShape(filter);
  FailureOr<Windows> windows =
      isTransposed ? readTransposedWindows(call, x, taps)
      : call.text("padding").empty()
          ? readWindows(call, spatialShape(x), taps, /*tiles=*/false)
          : readNamedPadding(call, x, taps);
  if (failed(windows))
    return failure();

  int64_t channels =
      isTransposed ? shapeOf(filter).back() * groups : shapeOf(filter).front();
  Shape shape{shapeOf(x).front(), channels};
  for (const Window &window : *windows)
    shape.push_back(isTransposed ? window.length : window.count);
  if (failed(call.expectShape(Dims(shape).take_back(rank))))
    return failure();
  Value y = convolve(b, x, filter, *windows, groups, isTransposed);
  if (Value bias = call.value("bias")) {
    if (shapeOf(bias) != Dims(channels))
      return call.error("it needs a bias for each channel");
    y = b.add(y, bias);
  }
  return call.give(
      b.reshape(fromChannelsLast(call, y), Dims(shape).take_back(rank)));
}

void addConvolutions(OpTable &table) {
  constexpr Autocast kLower = Autocast::Lower;
  StringRef common = "FloatTensor input, FloatTensor weight, FloatTensor? "
                     "bias, Ints? stride, Ints? dilation, Int groups=1, ";
  Rule plain = [](Call &call) { return giveConvolution(call, false); };
  table.add("conv1d conv2d conv3d", common + "Ints? padding", plain, kLower);
  table.add("conv1d.padding conv2d.padding conv3d.padding",
            common + "String padding=valid", plain, kLower);
  table.add(
      "conv_transpose1d conv_transpose2d conv_transpose3d",
      common + "Ints? padding, Ints? output_padding",
      [](Call &call) { return giveConvolution(call, true); }, kLower);
  table.add(
      "convolution",
      common + "Ints padding, Bool transposed, Ints output_padding",
      [](Call &call) { return giveConvolution(call, call.flag("transposed")); },
      kLower);
}

} // namespace quipc::importer
