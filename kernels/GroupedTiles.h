// What the GPU's kernels for grouped products share.

#ifndef QUIPC_KERNELS_GROUPEDTILES_H
#define QUIPC_KERNELS_GROUPEDTILES_H

// It makes no difference to kernels without tensor cores.
#ifndef QUIPC_BF16
#define QUIPC_BF16 1
#endif

#include "GroupedArguments.h"
#include "WarpProducts.h"

namespace quipc::grouped {

using namespace hopper;

/// One copy moves 16 bytes.
constexpr int chunkColumns = 8, chunkBytes = 16;

/// A tile of the result.
struct Job {
  int group;
  /// Places in the order of the rows: the tile's own, or those that an outer
  /// product sums over.
  int begin, end;
  /// Only an outer product has a `top`, which is a column of its lhs.
  int top, left;
};

constexpr int bandTiles = 8;

/// A tile's column and row. Blocks walk down a band of rows before they go on
/// to the next columns, so that those which run together share both operands.
inline int2 locateTile(int tile, int rows, int columns, int band = bandTiles) {
  int firstRow = tile / (band * columns) * band,
      height = min(band, rows - firstRow), inBand = tile - firstRow * columns;
  return {inBand / height, firstRow + inBand % height};
}

/// Of this lane's number and those of the lanes before it.
inline int sumUpToLane(int number) {
  for (int distance = 1; distance < warpThreads; distance *= 2)
    if (int earlier = __shfl_up_sync(wholeWarp, number, distance);
        lane() >= distance)
      number += earlier;
  return number;
}

template <int Share>
const Element *findRow(const void *matrix, long long stride, unsigned row) {
  return static_cast<const Element *>(matrix) + row / Share * stride;
}

/// The tile of a block that takes only one, if there is any left for it. The
/// grid suffices for the worst routing.
template <int Size>
bool findOwnJob(const Problem &problem, bool isOuter, Job &job) {
  int columns = divideUp(problem.columns, Size);
  int2 tile = locateTile(blockIdx.x, gridDim.x / columns, columns);
  job.left = tile.x * Size;
  if (isOuter) {
    int perGroup = divideUp(problem.lhsColumns, Size);
    job.group = tile.y / perGroup;
    job.top = tile.y % perGroup * Size;
    job.begin = problem.getStart(job.group);
    job.end = problem.getStart(job.group + 1);
    return true;
  }
  for (int first = 0; first < problem.groups; first += warpThreads) {
    int begin = problem.getStart(min(first + lane(), problem.groups)),
        end = problem.getStart(min(first + lane() + 1, problem.groups));
    int own = divideUp(end - begin, Size), reached = sumUpToLane(own);
    if (unsigned later = __ballot_sync(wholeWarp, tile.y < reached)) {
      int owner = __ffs(later) - 1;
      job.group = first + owner;
      job.begin = __shfl_sync(wholeWarp,
                              begin + (tile.y - reached + own) * Size, owner);
      job.end = min(__shfl_sync(wholeWarp, end, owner), job.begin + Size);
      return true;
    }
    tile.y -= __shfl_sync(wholeWarp, reached, warpThreads - 1);
  }
  return false;
}

/// The row of the result that is the tile's row `inTile`, or -1.
inline int findResultRow(const Problem &problem, bool isOuter, const Job &job,
                         int inTile) {
  if (isOuter)
    return job.top + inTile < problem.lhsColumns
               ? job.group * problem.lhsColumns + job.top + inTile
               : -1;
  return job.begin + inTile < job.end ? problem.getRow(job.begin + inTile) : -1;
}

} // namespace quipc::grouped

#endif // QUIPC_KERNELS_GROUPEDTILES_H
