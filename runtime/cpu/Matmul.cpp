// Splits a product's result into tiles, each of which one thread sums in full.

#include "cpu/Matmul.h"

#include "cpu/Matrix.h"
#include "cpu/Parallel.h"
#include "quipc/Format/Layout.h"

#include <algorithm>
#include <numeric>
#include <span>

namespace quipc::runtime::cpu {
namespace {

/// Multiply-adds that are worth a thread.
constexpr double leastTileWork = 1 << 18;
/// Stands in for the thread count where rounding must not depend on it.
constexpr int deterministicThreads = 16;
/// Keeps the BLAS on its full-width kernels.
constexpr int64_t tileMultiple = 16;

struct Tile {
  int64_t rows, columns;
};

/// Cuts a matrix into about `parts` tiles that are as square as possible.
Tile chooseTile(Tile tile, int64_t parts) {
  for (int64_t factor = 2; parts > 1; ++factor) {
    for (; parts % factor == 0; parts /= factor) {
      int64_t &longer = tile.rows > tile.columns ? tile.rows : tile.columns;
      longer = fb::divideUp(longer, factor * tileMultiple) * tileMultiple;
    }
  }
  return tile;
}

/// A result or an addend, whose rows may all be in the same place.
Matrix rowsAt(const Image &image, const fb::ViewT &view, int64_t batch) {
  return {image.address(view) +
              batch * view.strides[0] * fb::elementBytes(view.dtype),
          view.dtype, view.shape[1], view.shape[2],
          view.shape[1] == 1 ? view.shape[2] : view.strides[1]};
}

Matrix operandAt(const Image &image, const fb::ViewT &view, int64_t batch) {
  Matrix matrix = rowsAt(image, view, batch);
  fb::MatrixLayout layout = fb::matrixLayout(view);
  matrix.leadingDimension = layout.leadingDimension;
  matrix.rowMajor = layout.rowMajor;
  return matrix;
}

/// The factor of each row of an E4M3 product.
struct Scales {
  const float *ofRows;
  bool varies;
  float ofAll;

  void apply(const Matrix &wide) const {
    for (int64_t row = 0; row < wide.rows; ++row)
      for (float factor = ofRows[varies ? row : 0] * ofAll;
           float &element : std::span(wide.row<float>(row), wide.columns))
        element *= factor;
  }
};

std::optional<Scales> scalesFrom(const Image &image, const fb::MatmulT &matmul,
                                 int64_t row) {
  if (!matmul.lhs_scales)
    return std::nullopt;
  auto numbersOf = [&](const fb::ViewT &view) {
    return reinterpret_cast<const float *>(image.address(view));
  };
  bool varies = matmul.lhs_scales->shape[0] > 1;
  return Scales{numbersOf(*matmul.lhs_scales) + (varies ? row : 0), varies,
                *numbersOf(*matmul.rhs_scales)};
}

void multiplyTile(const Matrix &lhs, const Matrix &rhs,
                  const std::optional<Scales> &scales,
                  const std::optional<Matrix> &addend, const Matrix &result) {
  thread_local Scratch lhsScratch, rhsScratch, sumScratch;
  bool narrowOperands = fb::elementBytes(lhs.dtype) <= 2;
  bool narrowResult = fb::elementBytes(result.dtype) == 2;

  Matrix sum =
      narrowResult ? sumScratch.take(result.rows, result.columns) : result;
  if (addend && addend->data != sum.data)
    copy(*addend, sum);
  Matrix wideLhs = narrowOperands ? lhsScratch.widen(lhs) : lhs;
  if (scales)
    scales->apply(wideLhs);
  multiply(wideLhs, narrowOperands ? rhsScratch.widen(rhs) : rhs, sum, 1,
           addend ? 1 : 0);
  if (narrowResult)
    copy(sum, result);
}

} // namespace

void runMatmul(const Image &image, const fb::MatmulT &matmul) {
  const std::vector<int64_t> &shape = matmul.result->shape;
  int64_t batches = shape[0], rows = shape[1], columns = shape[2];
  int threads =
      image.artifact->deterministic ? deterministicThreads : threadCount();
  double work = static_cast<double>(rows * columns) *
                static_cast<double>(matmul.lhs->shape[2]);
  int64_t evenParts = threads / std::gcd(batches, threads);
  auto parts = static_cast<int64_t>(
      std::clamp(work / leastTileWork, 1.0, static_cast<double>(evenParts)));
  Tile tile = chooseTile({rows, columns}, batches >= 4L * threads ? 1 : parts);

  int64_t tilesPerRow = fb::divideUp(columns, tile.columns);
  int64_t tiles = fb::divideUp(rows, tile.rows) * tilesPerRow;
  parallelFor(batches * tiles, [&](int64_t task) {
    int64_t batch = task / tiles;
    int64_t row = task % tiles / tilesPerRow * tile.rows;
    int64_t column = task % tilesPerRow * tile.columns;
    int64_t height = std::min(tile.rows, rows - row);
    int64_t width = std::min(tile.columns, columns - column);
    auto tileOf = [&](const fb::ViewT &view) {
      return rowsAt(image, view, batch)
          .sliceRows(row, height)
          .sliceColumns(column, width);
    };
    multiplyTile(
        operandAt(image, *matmul.lhs, batch).sliceRows(row, height),
        operandAt(image, *matmul.rhs, batch).sliceColumns(column, width),
        scalesFrom(image, matmul, row),
        matmul.addend ? std::optional(tileOf(*matmul.addend)) : std::nullopt,
        tileOf(*matmul.result));
  });
}

} // namespace quipc::runtime::cpu
