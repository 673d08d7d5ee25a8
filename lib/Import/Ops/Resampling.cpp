//===- Resampling.cpp - Interpolation and grid sampling -------------------===//

#include "Ops/Formulas.h"

#include "llvm/Support/FormatVariadic.h"

#include <cmath>

namespace quipc::importer {

namespace {
/// A position to read, which may lie outside the input, and its weight.
struct Tap {
  Value position, weight;
};

enum class Kernel : uint8_t {
  Nearest,
  NearestExact,
  Linear,
  Cubic,
  SmoothLinear,
  SmoothCubic
};
} // namespace

/// Keys' cubic at a distance from 0 to 2.
static Value cubic(TensorBuilder &b, Value x, double a, bool isNear) {
  if (isNear)
    return b.add(b.mul(b.mul(b.sub(b.mul(x, a + 2), a + 3), x), x), 1.0);
  return b.mul(b.sub(b.mul(b.add(b.mul(b.sub(x, 5.0), x), 8.0), x), 4.0), a);
}

/// The neighbours of the float positions `at`.
static SmallVector<Tap> interpolate(TensorBuilder &b, Value at, Kernel kernel) {
  Value below = b.unary<FloorOp>(at), fraction = b.sub(at, below);
  if (kernel == Kernel::Linear)
    return {{below, b.sub(1.0, fraction)}, {b.add(below, 1.0), fraction}};
  return llvm::map_to_vector(llvm::seq(-1, 3), [&](int offset) {
    Value distance =
        offset > 0 ? b.sub(offset, fraction) : b.sub(fraction, offset);
    return Tap{b.add(below, offset),
               cubic(b, distance, -0.75, offset == 0 || offset == 1)};
  });
}

//===----------------------------------------------------------------------===//
// Resizing
//===----------------------------------------------------------------------===//

namespace {
struct Resize {
  int64_t length, count;
  /// The input's positions for each of the output's.
  double step;
  bool alignsCorners;
};
} // namespace

/// PyTorch finds the positions in f32 whatever the tensor's type.
static Value resizeNearest(TensorBuilder &b, Value x, int64_t dim,
                           const Resize &resize, Kernel kernel) {
  int64_t factor = resize.count / resize.length;
  if (resize.count % resize.length == 0 && llvm::isPowerOf2_64(factor) &&
      (resize.step * asNumber(factor) == 1 ||
       (factor <= 2 && kernel == Kernel::Nearest)))
    return repeatAlong(b, x, dim, dim + 1, factor);
  Value at = b.add(b.convert(b.iota(resize.count), b.builder.getF32Type()),
                   kernel == Kernel::NearestExact ? 0.5 : 0.0);
  return take(b, x, dim,
              b.binary<MinOp>(toIndex(b, b.mul(at, resize.step)),
                              asNumber(resize.length - 1)));
}

static int64_t countSmoothTaps(const Resize &resize, Kernel kernel) {
  double radius =
      (kernel == Kernel::SmoothCubic ? 2 : 1) * std::max(resize.step, 1.0);
  return static_cast<int64_t>(
      std::min(2 * std::ceil(radius) + 1, asNumber(resize.length)));
}

/// With antialiasing, the kernel widens as the image shrinks, and its weights
/// inside the image add up to 1.
static SmallVector<Tap> smoothTaps(TensorBuilder &b, Value outputs,
                                   const Resize &resize, Kernel kernel) {
  bool isCubic = kernel == Kernel::SmoothCubic;
  double width = std::max(resize.step, 1.0), radius = isCubic ? 2 : 1;
  Value centre = b.mul(b.add(outputs, 0.5), resize.step), total;
  Value first = b.binary<MaxOp>(
      b.unary<FloorOp>(b.add(centre, 0.5 - radius * width)), 0.0);
  SmallVector<Tap> taps;
  for (int64_t offset : llvm::seq(countSmoothTaps(resize, kernel))) {
    Value position = b.add(first, asNumber(offset));
    Value distance =
        b.unary<AbsOp>(b.div(b.sub(b.add(position, 0.5), centre), width));
    Value weight = isCubic ? b.select(b.compare(Comparison::Lt, distance, 1.0),
                                      cubic(b, distance, -0.5, true),
                                      cubic(b, distance, -0.5, false))
                           : b.sub(1.0, distance);
    Value counts =
        b.both(b.compare(Comparison::Lt, distance, radius),
               b.compare(Comparison::Lt, position, asNumber(resize.length)));
    taps.push_back({position, b.select(counts, weight, 0.0)});
    total = total ? b.add(total, taps.back().weight) : taps.back().weight;
  }
  for (Tap &tap : taps)
    tap.weight = b.div(tap.weight, total);
  return taps;
}

static Value resizeSmoothly(TensorBuilder &b, Value x, int64_t dim,
                            const Resize &resize, Kernel kernel) {
  Value outputs = b.convert(b.iota(resize.count), elementOf(x));
  Value at = resize.alignsCorners
                 ? b.mul(outputs, resize.step)
                 : b.sub(b.mul(b.add(outputs, 0.5), resize.step), 0.5);
  if (kernel == Kernel::Linear)
    at = b.binary<MaxOp>(at, 0.0);
  Value sum;
  for (auto [position, weight] : kernel > Kernel::Cubic
                                     ? smoothTaps(b, outputs, resize, kernel)
                                     : interpolate(b, at, kernel)) {
    Value indices =
        clampTo(b, toIndex(b, position), 0.0, asNumber(resize.length - 1));
    Value term =
        b.mul(take(b, x, dim, indices),
              b.reshape(weight, lineShape(rankOf(x), dim, resize.count)));
    sum = sum ? b.add(sum, term) : term;
  }
  return sum;
}

/// The factor that the user gave for dimension `index` of `rank`, or 0.
static double readFactor(Call &call, int64_t index, int64_t rank) {
  if (index < std::ssize(call.numbers("scale_factors")))
    return call.numbers("scale_factors")[index];
  constexpr StringRef kNames[] = {"scales_d", "scales_h", "scales_w"};
  return call.number(rank == 1 ? "scales" : kNames[3 - rank + index]);
}

static FailureOr<SmallVector<Resize>> readResizes(Call &call, int64_t rank) {
  Tensor *input = call.tensor(call.has("self") ? "self" : "input");
  Dims sizes = call.integers("output_size");
  if (input->rank() != rank + 2 ||
      std::ssize(sizes) + std::ssize(call.numbers("scale_factors")) != rank ||
      (!sizes.empty() && std::ssize(sizes) != rank))
    return call.error(
        "it needs a batch, channels, and a size or a factor for " +
        Twine(rank) + " more dimensions");
  SmallVector<Resize> resizes;
  Shape shape = input->shape;
  for (int64_t index : llvm::seq(rank)) {
    int64_t length = shape[index + 2];
    double factor = readFactor(call, index, rank);
    double count = sizes.empty() ? std::floor(asNumber(length) * factor)
                                 : asNumber(sizes[index]);
    if (!(count >= 1 && count <= asNumber(kMaxElements)))
      return call.error("a size is not positive, or too large");
    bool aligns = call.flag("align_corners");
    double step = aligns ? (count > 1 ? asNumber(length - 1) / (count - 1) : 0)
                  : factor > 0 ? 1 / factor
                               : asNumber(length) / count;
    shape[index + 2] = static_cast<int64_t>(count);
    resizes.push_back({length, shape[index + 2], step, aligns});
    if (failed(call.expectCountable(shape)))
      return failure();
  }
  if (failed(call.expectShape(shape)))
    return failure();
  return resizes;
}

template <Kernel Kind, int64_t Rank>
static LogicalResult importResize(Call &call) {
  TensorBuilder &b = call.b;
  if (call.has("self") == call.has("input"))
    return call.error("it needs one tensor");
  FailureOr<SmallVector<Resize>> resizes = readResizes(call, Rank);
  if (failed(resizes))
    return failure();
  Value input = call.value(call.has("self") ? "self" : "input"), x = input;
  for (auto [dim, resize] : llvm::zip(dimRange(2, Rank + 2), *resizes)) {
    if (Kind > Kernel::Cubic &&
        failed(call.expectFewSteps(countSmoothTaps(resize, Kind))))
      return failure();
    if (Kind <= Kernel::NearestExact)
      x = resizeNearest(b, x, dim, resize, Kind);
    else if (resize.count != resize.length || Kind == Kernel::Cubic)
      x = resizeSmoothly(b, b.widen(x), dim, resize, Kind);
  }
  return call.give(b.convert(x, elementOf(input)));
}

//===----------------------------------------------------------------------===//
// Grid sampling
//===----------------------------------------------------------------------===//

namespace {
/// ATen's numbers.
enum Interpolation : uint8_t { Bilinear, Nearest, Bicubic };
enum Padding : uint8_t { Zeros, Border, Reflection };
} // namespace

/// Brings a position into the input, as the padding mode says. One on the
/// border has no gradient.
static Value confine(Call &call, Value at, int64_t length) {
  TensorBuilder &b = call.b;
  int64_t padding = call.integer("padding_mode");
  double last = asNumber(length - 1),
         margin = call.flag("align_corners") ? 0 : 0.5,
         span = last + 2 * margin;
  if (padding == Zeros)
    return at;
  if (padding == Reflection && span > 0) {
    Value offset = b.add(at, margin);
    offset = b.sub(offset,
                   b.mul(b.unary<FloorOp>(b.div(offset, 2 * span)), 2 * span));
    at = b.sub(b.select(b.compare(Comparison::Lt, offset, span), offset,
                        b.sub(2 * span, offset)),
               margin);
  }
  return b.select(b.compare(Comparison::Le, at, 0.0), 0.0,
                  b.select(b.compare(Comparison::Ge, at, last), last, at));
}

/// `coordinate` runs from -1 to 1 over the input.
static SmallVector<Tap> findGridTaps(Call &call, Value coordinate,
                                     int64_t length) {
  TensorBuilder &b = call.b;
  Value at = b.add(coordinate, 1.0);
  at = call.flag("align_corners")
           ? b.mul(at, asNumber(length - 1) / 2)
           : b.mul(b.sub(b.mul(at, asNumber(length)), 1.0), 0.5);
  if (call.integer("interpolation_mode") == Bilinear)
    return interpolate(b, confine(call, at, length), Kernel::Linear);
  if (call.integer("interpolation_mode") == Nearest) {
    at = confine(call, at, length);
    Value above = b.unary<FloorOp>(b.add(at, 0.5)), half = b.mul(above, 0.5);
    Value isOddTie =
        b.both(b.compare(Comparison::Eq, b.sub(above, at), 0.5),
               b.compare(Comparison::Ne, half, b.unary<FloorOp>(half)));
    return {{b.sub(above, b.convert(isOddTie, elementOf(at))),
             b.constantLike(at, 1)}};
  }
  SmallVector<Tap> taps = interpolate(b, at, Kernel::Cubic);
  for (Tap &tap : taps)
    tap.position = confine(call, tap.position, length);
  return taps;
}

static LogicalResult importGridSampler(Call &call) {
  TensorBuilder &b = call.b;
  Value x = b.widen(call.value("input")), grid = call.as("grid", elementOf(x));
  Dims shape = shapeOf(x);
  int64_t rank = rankOf(x) - 2;
  if ((rank != 2 && rank != 3) || rankOf(grid) != rank + 2 ||
      shapeOf(grid).back() != rank || shapeOf(grid).front() != shape[0])
    return call.error("a grid of " + describe(shapeOf(grid)) +
                      " does not fit " + describe(shape));
  for (StringRef mode : {"interpolation_mode", "padding_mode"})
    if (call.integer(mode) < 0 || call.integer(mode) > 2)
      return call.error("argument '" + mode + "' must be 0, 1 or 2");
  Shape result = replaceDims(shapeOf(grid).drop_back(), 1, 0, shape[1]);
  if (failed(call.expectShape(result)))
    return failure();

  Shape flat{shape[0], shape[1], product(Dims(result).drop_front(2))};
  grid = b.reshape(grid, {shape[0], 1, flat[2], rank});
  SmallVector<Tap> corners = {{b.integer({}, b.builder.getI64Type(), 0),
                               b.constant({}, elementOf(x), 1)}};
  for (int64_t index : llvm::seq(rank)) {
    double length = asNumber(shape[index + 2]);
    Value coordinate = b.reshape(b.slice(grid, 3, rank - 1 - index, 1),
                                 shapeOf(grid).drop_back());
    SmallVector<Tap> outer = std::exchange(corners, {});
    for (auto [position, weight] :
         findGridTaps(call, coordinate, shape[index + 2])) {
      Value isInside = b.both(b.compare(Comparison::Ge, position, 0.0),
                              b.compare(Comparison::Lt, position, length));
      Value place = toIndex(b, b.select(isInside, position, 0.0));
      for (const Tap &corner : outer)
        corners.push_back(
            {b.add(b.mul(corner.position, length), place),
             b.mul(corner.weight, b.select(isInside, weight, 0.0))});
    }
  }
  x = b.reshape(x, {shape[0], shape[1], product(shape.drop_front(2))});
  Value sum = b.constant(flat, elementOf(x), 0);
  for (auto [position, weight] : corners)
    sum =
        b.add(sum, b.mul(b.gather(x, b.broadcast(position, flat), 2), weight));
  return call.give(
      b.convert(b.reshape(sum, result), call.tensor("input")->element));
}

template <Kernel Kind, int64_t Rank>
static void addResize(OpTable &table, const std::string &name) {
  // The .vec overloads call the tensor input, and the others self.
  table.add(
      name,
      "FloatTensor? input, FloatTensor? self, Ints? output_size, Floats? "
      "scale_factors, Bool align_corners=False, "
      "Number? scales, Number? scales_d, Number? scales_h, Number? scales_w",
      importResize<Kind, Rank>, Autocast::Fp32);
}

template <int64_t Rank>
static void addResizesOfRank(OpTable &table, StringRef linear) {
  addResize<Kernel::Nearest, Rank>(table,
                                   llvm::formatv("upsample_nearest{0}d", Rank));
  addResize<Kernel::NearestExact, Rank>(
      table, llvm::formatv("_upsample_nearest_exact{0}d", Rank));
  addResize<Kernel::Linear, Rank>(
      table, llvm::formatv("upsample_{0}{1}d", linear, Rank));
}

void addResampling(OpTable &table) {
  addResizesOfRank<1>(table, "linear");
  addResizesOfRank<2>(table, "bilinear");
  addResizesOfRank<3>(table, "trilinear");
  addResize<Kernel::Cubic, 2>(table, "upsample_bicubic2d");
  addResize<Kernel::SmoothLinear, 2>(table, "_upsample_bilinear2d_aa");
  addResize<Kernel::SmoothCubic, 2>(table, "_upsample_bicubic2d_aa");
  table.add("grid_sampler grid_sampler_2d grid_sampler_3d",
            "FloatTensor input, FloatTensor grid, Int interpolation_mode, Int "
            "padding_mode, Bool align_corners",
            importGridSampler, Autocast::Widest);
}

} // namespace quipc::importer
