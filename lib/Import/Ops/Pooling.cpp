//===- Pooling.cpp - The largest or the mean of each window ---------------===//

#include "Ops/Windows.h"

#include "llvm/Support/FormatVariadic.h"

namespace quipc::importer {

/// Beyond this many taps, a loop over a window beats code for each tap.
constexpr int64_t kMostUnrolledTaps = 32;

static LogicalResult expectPooledRank(Call &call, int64_t pooled) {
  int64_t others = call.tensor("self")->rank() - pooled;
  if (others >= 1 || (others == 0 && pooled > 1))
    return success();
  return call.error("it needs " + Twine(pooled) +
                    " dimensions after the channels");
}

static LogicalResult expectPooledShape(Call &call, Dims counts) {
  Tensor *self = call.tensor("self");
  auto pooled = static_cast<int64_t>(counts.size());
  return call.expectShape(
      replaceDims(self->shape, self->rank() - pooled, pooled, counts));
}

static FailureOr<Windows> readPools(Call &call, int64_t pooled) {
  FailureOr<Shape> taps = readPerDimension(call, "kernel_size", pooled, 1);
  if (failed(taps) || failed(expectPooledRank(call, pooled)))
    return failure();
  FailureOr<Windows> windows =
      readWindows(call, Dims(call.tensor("self")->shape).take_back(pooled),
                  *taps, /*tiles=*/true, call.flag("ceil_mode"));
  if (failed(windows) ||
      failed(expectPooledShape(call, countWindows(*windows))) ||
      failed(call.expectCountable(
          replaceDims(call.recorded().layout.shape, 0, 0, *taps))))
    return failure();
  for (const Window &window : *windows)
    if (window.padding > window.span() / 2)
      return call.error("padding may be at most half of the window");
  return windows;
}

static FailureOr<Shape> readAdaptiveCounts(Call &call, int64_t pooled) {
  FailureOr<Shape> counts = readPerDimension(call, "output_size", pooled, 1);
  if (failed(counts) || failed(expectPooledRank(call, pooled)) ||
      failed(expectPooledShape(call, *counts)) ||
      failed(call.expectCountable(
          replaceDims(call.tensor("self")->shape, 0, 0, *counts))))
    return failure();
  return counts;
}

/// Where each window starts, which may be in the padding.
static Value findStarts(TensorBuilder &b, const Window &window) {
  return b.sub(b.mul(b.iota(window.count), asNumber(window.stride)),
               asNumber(window.padding));
}

namespace {
/// The positions of each window along one dimension, as a [windows, taps]
/// tensor, and the first and last of each that count, as [windows, 1].
struct Taps {
  /// Repeats the nearest position that counts in place of one that does not.
  Value clamped(TensorBuilder &b) const {
    return clampTo(b, positions, first, last);
  }

  Value positions, first, last;
};
} // namespace

static Taps findTaps(TensorBuilder &b, const Window &window) {
  double dilation = asNumber(window.dilation);
  Value start = b.reshape(findStarts(b, window), {window.count, 1});
  Value skipped =
      b.div(b.add(b.binary<MaxOp>(b.unary<NegOp>(start), 0.0), dilation - 1),
            dilation);
  Value fitting = b.div(b.sub(asNumber(window.length - 1), start), dilation);
  return {b.add(start, b.mul(b.iota({1, window.taps}), dilation)),
          b.add(start, b.mul(skipped, dilation)),
          b.add(start, b.mul(fitting, dilation))};
}

static Taps findAdaptiveTaps(TensorBuilder &b, int64_t length, int64_t count) {
  Value scaled = b.mul(b.iota({count, 1}), asNumber(length));
  Value first = b.div(scaled, asNumber(count));
  Value last = b.div(b.add(scaled, asNumber(length - 1)), asNumber(count));
  int64_t most =
      std::min(length, length / count + (length % count == 0 ? 0 : 2));
  return {b.add(first, b.iota({1, most})), first, last};
}

//===----------------------------------------------------------------------===//
// Means
//===----------------------------------------------------------------------===//

/// Reduces runs of `size` neighbours.
static Value reduceTiles(TensorBuilder &b, ReduceKind kind, Value x,
                         int64_t dim, int64_t size) {
  int64_t count = shapeOf(x)[dim] / size;
  Value tiles = b.reshape(x, replaceDims(shapeOf(x), dim, 1, {count, size}));
  return b.reshape(b.reduce(kind, tiles, dim + 1),
                   replaceDims(shapeOf(x), dim, 1, count));
}

/// A tensor whose first dimensions are `dim` and those after it, to broadcast
/// against one of `rank`.
static Value alongDim(TensorBuilder &b, Value line, int64_t rank, int64_t dim) {
  return b.reshape(
      line, replaceDims(Shape(rank, 1), dim, rankOf(line), shapeOf(line)));
}

static Value sumTaps(TensorBuilder &b, Value x, int64_t dim, const Taps &taps) {
  Value clamped = taps.clamped(b),
        counts = b.compare(Comparison::Eq, clamped, taps.positions);
  Value terms = b.select(alongDim(b, counts, rankOf(x) + 1, dim),
                         take(b, x, dim, clamped), 0.0);
  return b.reshape(b.reduce(ReduceKind::Sum, terms, dim + 1),
                   replaceDims(shapeOf(terms), dim + 1, 1, {}));
}

static Value sumWindows(TensorBuilder &b, Value x, int64_t dim,
                        const Window &window) {
  if (window.taps > kMostUnrolledTaps && window.stride != window.taps &&
      window.count > 1)
    return sumTaps(b, x, dim, findTaps(b, window));
  x = padToReach(b, x, dim, window, 0);
  if (window.count == 1 || window.taps > kMostUnrolledTaps)
    return reduceTiles(b, ReduceKind::Sum, x, dim, window.taps);
  SmallVector<Value> taps = sliceTaps(b, x, dim, window);
  Value sum = taps.front();
  for (Value tap : llvm::drop_begin(taps))
    sum = b.add(sum, tap);
  return sum;
}

/// How many of each window's taps lie within `margin` of the input.
static Value countTaps(TensorBuilder &b, const Window &window, int64_t margin) {
  if (margin >= window.padding &&
      window.reach() <= window.padding + window.length + margin)
    return b.integer({1}, b.builder.getI64Type(), window.taps);
  Value start = findStarts(b, window);
  return b.sub(b.binary<MinOp>(b.add(start, asNumber(window.taps)),
                               asNumber(window.length + margin)),
               b.binary<MaxOp>(start, asNumber(-margin)));
}

template <int64_t Pooled>
static LogicalResult importAveragePool(Call &call) {
  TensorBuilder &b = call.b;
  FailureOr<Windows> windows = readPools(call, Pooled);
  if (failed(windows))
    return failure();
  if (!call.integers("dilation").empty())
    return call.error("it takes no dilation");
  Value x = b.widen(call.value("self")),
        divisor = b.constant({}, elementOf(x), 1);
  int64_t dim = rankOf(x) - Pooled;
  for (const Window &window : *windows) {
    x = sumWindows(b, x, dim, window);
    Value count = countTaps(
        b, window, call.flag("count_include_pad") ? window.padding : 0);
    divisor = b.mul(
        divisor, alongDim(b, b.convert(count, elementOf(x)), rankOf(x), dim++));
  }
  if (call.has("divisor_override"))
    divisor = call.as("divisor_override", elementOf(x));
  return call.give(b.convert(b.div(x, divisor), call.tensor("self")->element));
}

template <int64_t Pooled>
static LogicalResult importAdaptiveAveragePool(Call &call) {
  TensorBuilder &b = call.b;
  FailureOr<Shape> counts = readAdaptiveCounts(call, Pooled);
  if (failed(counts))
    return failure();
  Value x = b.widen(call.value("self"));
  int64_t rank = rankOf(x);
  if (product(*counts) == 1)
    x = b.reduce(ReduceKind::Mean, x, dimRange(rank - Pooled, rank));
  for (auto [dim, count] : llvm::zip(dimRange(rank - Pooled, rank), *counts)) {
    int64_t length = shapeOf(x)[dim];
    if (length % count != 0) {
      Taps taps = findAdaptiveTaps(b, length, count);
      Value size = b.reshape(b.add(b.sub(taps.last, taps.first), 1.0), count);
      x = b.div(sumTaps(b, x, dim, taps),
                alongDim(b, b.convert(size, elementOf(x)), rank, dim));
    } else if (length != count) {
      x = reduceTiles(b, ReduceKind::Mean, x, dim, length / count);
    }
  }
  return call.give(b.convert(x, call.tensor("self")->element));
}

//===----------------------------------------------------------------------===//
// Maxima. The first of equal ones gets the gradient.
//===----------------------------------------------------------------------===//

/// Works for any windows, and finds the positions too.
static LogicalResult giveMaximaAt(Call &call, ArrayRef<Taps> allTaps,
                                  bool givesPositions) {
  TensorBuilder &b = call.b;
  Value x = call.value("self");
  auto pooled = static_cast<int64_t>(allTaps.size());
  int64_t dim = rankOf(x) - pooled;
  Value flat = b.integer({}, b.builder.getI64Type(), 0);
  for (int64_t index : llvm::seq(pooled)) {
    Value clamped = allTaps[index].clamped(b);
    Shape shape = lineShape(2 * pooled, index, shapeOf(clamped)[0]);
    shape[pooled + index] = shapeOf(clamped)[1];
    flat = b.add(b.mul(flat, asNumber(shapeOf(x)[dim + index])),
                 b.reshape(clamped, shape));
  }
  int64_t count = product(shapeOf(flat).take_front(pooled));
  flat = b.reshape(flat, {count, sizeOf(flat) / count});
  x = b.reshape(x, replaceDims(shapeOf(x), dim, pooled,
                               product(shapeOf(x).take_back(pooled))));

  Value candidates = take(b, x, dim, flat);
  Value positions =
      b.gather(b.broadcast(flat, shapeOf(candidates)),
               findExtreme(b, ReduceKind::Max, candidates, dim + 1), dim + 1);
  positions = b.reshape(positions, shapeOf(positions).drop_back());
  Dims shape = call.recorded().layout.shape;
  if (failed(call.give(b.reshape(b.gather(x, positions, dim), shape))))
    return failure();
  return givesPositions ? call.give(b.reshape(positions, shape)) : success();
}

namespace {
/// The input in tiles of one stride. Element r of tile q can only be a tap of
/// the windows q - shift, for a few shifts, and `shift * stride + r` tells
/// which tap.
struct Tiling {
  explicit Tiling(const Window &window)
      : window(window),
        tiles(llvm::divideCeilSigned(window.length, window.stride)),
        firstShift(llvm::divideFloorSigned(-window.padding, window.stride)),
        shifts(llvm::divideFloorSigned(window.span() - 1 - window.padding,
                                       window.stride) -
               firstShift + 1) {}

  int64_t countDigits() const { return shifts * window.stride; }
  int64_t getDigit(int64_t tap) const {
    return tap * window.dilation - window.padding - firstShift * window.stride;
  }

  Window window;
  int64_t tiles, firstShift, shifts;
};

/// A value at every window or input element, with the number of the tap that it
/// belongs to.
struct Coded {
  Value value, code, isInside;
};
} // namespace

/// All taps, in row-major order.
static SmallVector<Coded> sliceCodedTaps(TensorBuilder &b, Value x,
                                         ArrayRef<Tiling> tilings,
                                         Type codeType) {
  for (auto [index, tiling] : llvm::enumerate(tilings))
    x = padToReach(b, x, static_cast<int64_t>(index) + 1, tiling.window,
                   -kInfinity);
  SmallVector<Coded> taps = {{x, b.integer({}, codeType, 0),
                              b.constant({}, b.builder.getI1Type(), 1)}};
  for (auto [index, tiling] : llvm::enumerate(tilings)) {
    auto dim = static_cast<int64_t>(index) + 1;
    const Window &window = tiling.window;
    Value start = alongDim(b, findStarts(b, window), rankOf(x), dim);
    for (const Coded &outer : std::exchange(taps, {})) {
      SmallVector<Value> slices = sliceTaps(b, outer.value, dim, window);
      for (int64_t tap : llvm::seq(window.taps)) {
        // Padding at the end never wins a tie, as it comes last.
        Value isInside = outer.isInside;
        if (tap * window.dilation < window.padding)
          isInside =
              b.both(isInside, b.compare(Comparison::Ge, start,
                                         asNumber(-tap * window.dilation)));
        taps.push_back({slices[tap],
                        b.add(b.mul(outer.code, asNumber(tiling.countDigits())),
                              asNumber(tiling.getDigit(tap))),
                        isInside});
      }
    }
  }
  return taps;
}

/// Each input element collects from the few windows that hold it, so no atomics
/// are needed.
static Value collectGradient(TensorBuilder &b, Value gradient, Value winner,
                             ArrayRef<Tiling> tilings) {
  int64_t rank = 2 * rankOf(gradient) - 2;
  Type codeType = elementOf(winner);
  struct Term {
    Value gradient, winner, code;
  };
  SmallVector<Term> terms = {{gradient, winner, b.integer({}, codeType, 0)}};
  for (auto [index, tiling] : llvm::enumerate(tilings)) {
    int64_t dim = 2 * static_cast<int64_t>(index) + 1,
            stride = tiling.window.stride;
    Value phase =
        alongDim(b, b.convert(b.iota(stride), codeType), rank, dim + 1);
    for (const Term &outer : std::exchange(terms, {})) {
      for (int64_t step : llvm::seq(tiling.shifts)) {
        int64_t shift = tiling.firstShift + step;
        auto align = [&](Value x) {
          x = padWith(b, x, b.constant({}, elementOf(x), 0), dim, shift,
                      tiling.tiles - shift - tiling.window.count);
          return b.reshape(x, replaceDims(shapeOf(x), dim + 1, 0, {1}));
        };
        Value digit = b.add(phase, asNumber(step * stride));
        terms.push_back(
            {align(outer.gradient), align(outer.winner),
             b.add(b.mul(outer.code, asNumber(tiling.countDigits())), digit)});
      }
    }
  }
  Value sum;
  for (const Term &term : terms) {
    Value part = b.select(b.compare(Comparison::Eq, term.winner, term.code),
                          b.widen(term.gradient), 0.0);
    sum = sum ? b.add(sum, part) : part;
  }
  for (auto [index, tiling] : llvm::enumerate(tilings)) {
    auto dim = static_cast<int64_t>(index) + 1;
    sum = b.reshape(sum, replaceDims(shapeOf(sum), dim, 2,
                                     tiling.tiles * tiling.window.stride));
    sum = b.slice(sum, dim, 0, tiling.window.length);
  }
  return b.convert(sum, elementOf(gradient));
}

/// For small windows over a channels-last `x`. Keeps a byte for each window for
/// the gradient.
static Value buildSmallMaxima(Call &call, Value x, ArrayRef<Tiling> tilings) {
  TensorBuilder &b = call.b;
  SmallVector<Coded> taps =
      sliceCodedTaps(b, x, tilings, b.builder.getI8Type());
  Value largest = taps.front().value;
  for (const Coded &tap : llvm::drop_begin(taps))
    largest = b.binary<MaxOp>(largest, tap.value);
  if (!call.context.gradEnabled || !call.memory.carriesGradient(x))
    return largest;
  Value winner = b.broadcast(taps.back().code, shapeOf(largest));
  for (const Coded &tap : llvm::drop_begin(llvm::reverse(taps)))
    winner = b.select(
        b.both(b.compare(Comparison::Eq, tap.value, largest), tap.isInside),
        tap.code, winner);
  return withGradient(
      b, largest, x, winner, [&](Value gradient, mlir::ValueRange saved) {
        return SmallVector{
            collectGradient(b, gradient, saved.front(), tilings)};
      });
}

/// Null unless `x` is the result of a ReLU.
static Value findReluInput(Value x) {
  auto select = x.getDefiningOp<SelectOp>();
  auto compare =
      select ? select.getCondition().getDefiningOp<CompareOp>() : CompareOp();
  bool matches = compare && compare.getComparison() == Comparison::Le &&
                 compare.getLhs() == select.getOnFalse() &&
                 matchNumber(compare.getRhs()) == 0.0 &&
                 matchNumber(select.getOnTrue()) == 0.0;
  return matches ? compare.getLhs() : Value();
}

template <int64_t Pooled, bool GivesPositions>
static LogicalResult importMaxPool(Call &call) {
  TensorBuilder &b = call.b;
  FailureOr<Windows> windows = readPools(call, Pooled);
  if (failed(windows))
    return failure();
  SmallVector<Tiling> tilings(windows->begin(), windows->end());
  Shape digits =
      llvm::map_to_vector<4>(tilings, std::mem_fn(&Tiling::countDigits));
  Shape taps = llvm::map_to_vector<4>(*windows, std::mem_fn(&Window::taps));
  Value x = call.value("self");
  if (GivesPositions || rankOf(x) != Pooled + 2 ||
      product(taps) > kMostUnrolledTaps ||
      countElements(digits).value_or(kMaxElements) > llvm::maxIntN(8))
    return giveMaximaAt(call,
                        llvm::map_to_vector(*windows,
                                            [&](const Window &window) {
                                              return findTaps(b, window);
                                            }),
                        GivesPositions);
  // A ReLU gives the same values and gradients after the pooling, where its
  // mask is much smaller.
  Value rectified = findReluInput(x);
  x = buildSmallMaxima(call, toChannelsLast(b, rectified ? rectified : x),
                       tilings);
  if (rectified)
    x = b.select(b.compare(Comparison::Le, x, 0.0), 0.0, x);
  return call.give(fromChannelsLast(call, x));
}

template <int64_t Pooled>
static LogicalResult importAdaptiveMaxPool(Call &call) {
  FailureOr<Shape> counts = readAdaptiveCounts(call, Pooled);
  if (failed(counts))
    return failure();
  SmallVector<Taps> taps;
  for (auto [length, count] :
       llvm::zip(Dims(call.tensor("self")->shape).take_back(Pooled), *counts))
    taps.push_back(findAdaptiveTaps(call.b, length, count));
  return giveMaximaAt(call, taps, /*givesPositions=*/true);
}

template <int64_t Pooled>
static void addPoolingOfRank(OpTable &table) {
  auto name = [](const char *pattern) {
    return llvm::formatv(pattern, Pooled).str();
  };
  StringRef sliding = "FloatTensor self, Ints kernel_size, Ints? stride, Ints? "
                      "padding, Ints? dilation, Bool ceil_mode=False";
  table.add(name("max_pool{0}d"), sliding, importMaxPool<Pooled, false>);
  table.add(name("max_pool{0}d_with_indices"), sliding,
            importMaxPool<Pooled, true>);
  table.add(name("avg_pool{0}d"),
            sliding + ", Bool count_include_pad=True, Int? divisor_override",
            importAveragePool<Pooled>);
  StringRef adaptive = "FloatTensor self, Ints output_size";
  table.add(name("adaptive_max_pool{0}d"), adaptive,
            importAdaptiveMaxPool<Pooled>);
  table.add(name(Pooled == 1 ? "adaptive_avg_pool{0}d"
                             : "adaptive_avg_pool{0}d _adaptive_avg_pool{0}d"),
            adaptive, importAdaptiveAveragePool<Pooled>);
}

void addPooling(OpTable &table) {
  addPoolingOfRank<1>(table);
  addPoolingOfRank<2>(table);
  addPoolingOfRank<3>(table);
}

} // namespace quipc::importer
