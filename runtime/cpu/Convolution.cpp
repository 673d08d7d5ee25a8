// A convolution as products with patches: a patch is the row of the input's
// values that the filter meets at one position of the output. One thread sums
// each element in full, so results do not depend on the number of threads.

#include "cpu/Convolution.h"

#include "cpu/Matrix.h"
#include "cpu/Parallel.h"

#include <algorithm>

namespace quipc::runtime::cpu {
namespace {

/// The patches that a thread holds at once.
constexpr int64_t positionsPerTile = 256;

/// A dense view in f32 or f64.
template <typename Real>
class Operand {
public:
  Operand(const Image &image, const fb::ViewT &view, bool isResult)
      : stored{image.address(view), view.dtype, 1, fb::elementCount(view),
               fb::elementCount(view)},
        wide(stored) {
    if (fb::elementBytes(view.dtype) != sizeof(Real))
      wide = isResult ? scratch.take(1, stored.columns) : scratch.widen(stored);
  }

  Real *data() const { return wide.row<Real>(0); }

  void writeBack() const {
    if (wide.data != stored.data)
      copy(wide, stored);
  }

private:
  Scratch scratch;
  Matrix stored, wide;
};

template <typename Real>
class Convolver {
public:
  Convolver(const Image &image, const fb::ConvolutionT &convolution)
      : convolution(convolution),
        input(image, *convolution.input, computes(fb::Computed::Input)),
        filter(image, *convolution.filter, computes(fb::Computed::Filter)),
        output(image, *convolution.output, computes(fb::Computed::Output)) {}

  void run() const {
    if (computes(fb::Computed::Output)) {
      int64_t tiles = (positions + positionsPerTile - 1) / positionsPerTile;
      parallelFor(tiles * groups, [&](int64_t task) { computeOutput(task); });
      output.writeBack();
    } else if (computes(fb::Computed::Input)) {
      std::fill_n(input.data(), fb::elementCount(*convolution.input), 0);
      parallelFor(inputShape[0] * groups,
                  [&](int64_t task) { computeInput(task); });
      input.writeBack();
    } else {
      parallelFor(taps * groups, [&](int64_t task) { computeFilter(task); });
      filter.writeBack();
    }
  }

private:
  /// Some positions of the output, counted over the whole batch, for one group.
  struct Tile {
    int64_t first, count, group;
  };

  bool computes(fb::Computed which) const {
    return convolution.computed == which;
  }

  static Tile tileAt(int64_t first, int64_t end, int64_t group) {
    return {first, std::min(positionsPerTile, end - first), group};
  }

  static Matrix matrix(Real *data, int64_t rows, int64_t columns,
                       int64_t leadingDimension) {
    return {reinterpret_cast<std::byte *>(data),
            std::is_same_v<Real, double> ? fb::DType::F64 : fb::DType::F32,
            rows, columns, leadingDimension};
  }

  Matrix filterOf(int64_t group) const {
    return matrix(filter.data() + group * filters * patchSize, filters,
                  patchSize, patchSize);
  }

  Matrix outputOf(Tile tile) const {
    return matrix(output.data() + tile.first * outputShape[3] +
                      tile.group * filters,
                  tile.count, filters, outputShape[3]);
  }

  /// The group's channels under one tap of the filter; null in the padding.
  Real *pixelAt(int64_t position, int64_t tap, int64_t group) const {
    auto along = [&](size_t axis, int64_t place, int64_t offset) {
      return place * convolution.stride[axis] - convolution.padding[axis] +
             offset * convolution.dilation[axis];
    };
    int64_t y =
        along(0, position % area / outputShape[2], tap / filterShape[2]);
    int64_t x = along(1, position % outputShape[2], tap % filterShape[2]);
    if (y < 0 || y >= inputShape[1] || x < 0 || x >= inputShape[2])
      return nullptr;
    int64_t pixel = (position / area * inputShape[1] + y) * inputShape[2] + x;
    return input.data() + pixel * inputShape[3] + group * channels;
  }

  Matrix gatherPatches(Tile tile, int64_t firstTap, int64_t tapCount,
                       std::vector<Real> &patches) const {
    int64_t width = tapCount * channels;
    patches.assign(tile.count * width, 0);
    for (int64_t row = 0; row < tile.count; ++row)
      for (int64_t tap = 0; tap < tapCount; ++tap)
        if (Real *pixel = pixelAt(tile.first + row, firstTap + tap, tile.group))
          std::copy_n(pixel, channels, &patches[row * width + tap * channels]);
    return matrix(patches.data(), tile.count, width, width);
  }

  void computeOutput(int64_t task) const {
    Tile tile =
        tileAt(task / groups * positionsPerTile, positions, task % groups);
    std::vector<Real> patches;
    multiply(gatherPatches(tile, 0, taps, patches),
             filterOf(tile.group).transposed(), outputOf(tile));
  }

  void computeInput(int64_t task) const {
    int64_t start = task / groups * area, end = start + area;
    std::vector<Real> patches(std::min(area, positionsPerTile) * patchSize);
    for (int64_t first = start; first < end; first += positionsPerTile) {
      Tile tile = tileAt(first, end, task % groups);
      multiply(outputOf(tile), filterOf(tile.group),
               matrix(patches.data(), tile.count, patchSize, patchSize));
      for (int64_t row = 0; row < tile.count; ++row)
        for (int64_t tap = 0; tap < taps; ++tap)
          if (Real *pixel = pixelAt(first + row, tap, tile.group))
            std::transform(pixel, pixel + channels,
                           &patches[row * patchSize + tap * channels], pixel,
                           std::plus());
    }
  }

  void computeFilter(int64_t task) const {
    int64_t tap = task / groups, group = task % groups;
    Matrix result = filterOf(group).sliceColumns(tap * channels, channels);
    std::vector<Real> patches;
    for (int64_t first = 0; first < positions; first += positionsPerTile) {
      Tile tile = tileAt(first, positions, group);
      multiply(outputOf(tile).transposed(),
               gatherPatches(tile, tap, 1, patches), result, 1,
               first == 0 ? 0 : 1);
    }
  }

  const fb::ConvolutionT &convolution;
  Operand<Real> input, filter, output;
  const std::vector<int64_t> &inputShape = convolution.input->shape;
  const std::vector<int64_t> &filterShape = convolution.filter->shape;
  const std::vector<int64_t> &outputShape = convolution.output->shape;
  int64_t groups = convolution.groups;
  /// Of each group.
  int64_t channels = filterShape[3], filters = filterShape[0] / groups;
  int64_t taps = filterShape[1] * filterShape[2], patchSize = taps * channels;
  int64_t area = outputShape[1] * outputShape[2];
  int64_t positions = outputShape[0] * area;
};

} // namespace

void runConvolution(const Image &image, const fb::ConvolutionT &convolution) {
  if (convolution.input->dtype == fb::DType::F64)
    Convolver<double>(image, convolution).run();
  else
    Convolver<float>(image, convolution).run();
}

} // namespace quipc::runtime::cpu
