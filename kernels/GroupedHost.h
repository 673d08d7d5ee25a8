// Grouped products on the CPU. The prelude, both headers of arguments, the
// types Input and Result, a `form` and QUIPC_ROUND come first.

namespace quipc::grouped::host {

using Real = decltype(unpack(Input()));
constexpr int vectorBytes = 32;
typedef Real Vector __attribute__((vector_size(vectorBytes)));

/// A strip's sums stay in registers.
constexpr int lanes = sizeof(Vector) / sizeof(Real), stripRows = 6,
              stripVectors = 2, stripColumns = stripVectors * lanes;
constexpr int tileDepth = 128;

struct Tile {
  Real lhs[tileRows][tileDepth];
  alignas(vectorBytes) Real rhs[tileDepth][tileColumns],
      sums[tileRows][tileColumns];
  int height, width, depth;
};

#ifdef __x86_64__
__attribute__((target_clones("avx2", "default")))
#endif
static void addProduct(Tile &tile) {
  for (int left = 0; left < tile.width; left += stripColumns)
    for (int top = 0; top < tile.height; top += stripRows) {
      Vector sums[stripRows * stripVectors] = {};
      for (int at = 0; at < tile.depth; ++at)
#pragma GCC unroll 12
        for (int index = 0; index < stripRows * stripVectors; ++index)
          sums[index] += tile.lhs[top + index / stripVectors][at] *
                         reinterpret_cast<Vector *>(tile.rhs[at] +
                                                    left)[index % stripVectors];
#pragma GCC unroll 12
      for (int index = 0; index < stripRows * stripVectors; ++index)
        reinterpret_cast<Vector *>(tile.sums[top + index / stripVectors] +
                                   left)[index % stripVectors] += sums[index];
    }
}

inline int divideUp(int number, int divisor) {
  return (number + divisor - 1) / divisor;
}

inline const Input *findRow(const void *matrix, long long stride, int row) {
  return static_cast<const Input *>(matrix) + row * stride;
}

inline void copy(Real *target, int step, const Input *source, int count) {
  for (int at = 0; at < count; ++at)
    target[at * step] = unpack(source[at]);
}

/// The grid suffices for the worst routing, so a block may have no tile.
inline void multiplyTile(const Problem &problem, long block) {
  int columns = divideUp(problem.columns, tileColumns);
  int left = block % columns * tileColumns, top = block / columns * tileRows;
  int group = 0, begin, end, height;
  for (;; top -= divideUp(height, tileRows) * tileRows) {
    if (group == problem.groups)
      return;
    begin = problem.getStart(group);
    end = problem.getStart(group + 1);
    height = form.isOuter ? problem.lhsColumns : end - begin;
    if (top < height)
      break;
    ++group;
  }

  Tile tile = {};
  tile.height = Min::of(height - top, tileRows);
  tile.width = Min::of(problem.columns - left, tileColumns);
  int firstPlace = fp8::findFirstTile(group, begin) * fp8::tileRows;
  auto findLhs = [&](int place) {
    if (form.isOuter && form.isFp8)
      return findRow(problem.lhs, problem.lhsStride, place) + firstPlace;
    return findRow(problem.lhs, problem.lhsStride,
                   problem.getRow(begin + place) / form.lhsShare);
  };
  auto findRhs = [&](int row) {
    if (form.isOuter && form.isFp8)
      return findRow(problem.rhs, problem.rhsStride, row) + firstPlace;
    return form.isOuter ? findRow(problem.rhs, problem.rhsStride,
                                  problem.getRow(begin + row) / form.rhsShare)
                        : findRow(problem.rhs, problem.rhsStride, row) +
                              group * problem.groupStride;
  };
  int depth = form.isOuter ? end - begin : problem.lhsColumns;
  for (int first = 0; first < depth; first += tileDepth) {
    tile.depth = Min::of(depth - first, tileDepth);
    if (form.hasRowsAsDepth())
      for (int at = 0; at < tile.depth; ++at)
        copy(tile.lhs[0] + at, tileDepth, findLhs(first + at) + top,
             tile.height);
    else
      for (int at = 0; at < tile.height; ++at)
        copy(tile.lhs[at], 1, findLhs(top + at) + first, tile.depth);
    if (form.isTransposed)
      for (int at = 0; at < tile.width; ++at)
        copy(tile.rhs[0] + at, tileColumns, findRhs(left + at) + first,
             tile.depth);
    else
      for (int at = 0; at < tile.depth; ++at)
        copy(tile.rhs[at], 1, findRhs(first + at) + left, tile.width);
    addProduct(tile);
  }

  for (int inTile = 0; inTile < tile.height; ++inTile) {
    long long row = form.isOuter ? group * problem.lhsColumns + top + inTile
                                 : problem.getRow(begin + top + inTile);
    for (int column = 0; column < tile.width; ++column) {
      long long at = row * problem.columns + left + column;
      Real sum = tile.sums[inTile][column];
      if (form.isFp8)
        sum *= getScale(problem, form, row);
      if (problem.addend)
        sum += unpack(static_cast<const Result *>(problem.addend)[at]);
      pack(static_cast<Result *>(problem.result)[at], QUIPC_ROUND(sum));
    }
  }
}

} // namespace quipc::grouped::host
