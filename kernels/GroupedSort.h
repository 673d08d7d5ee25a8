// `quip.sort_rows` on any card.

#ifndef QUIPC_KERNELS_GROUPEDSORT_H
#define QUIPC_KERNELS_GROUPEDSORT_H

#include "GroupedTiles.h"

namespace quipc::grouped {

/// Writes one group's part of the table. Each warp takes a range of the
/// rows, so they keep their order.
inline void sortRows(const Sorting &sorting) {
  const long long *choices = sorting.choices;
  int *table = sorting.table, rows = sorting.rows;
  __shared__ int earlierOfWarp[warpThreads], ownOfWarp[warpThreads];
  int group = blockIdx.x, groups = gridDim.x, range = warp();
  int length = divideUp(rows, sortingThreads) * warpThreads;
  auto choose = [&](int at) {
    int row = range * length + at + lane();
    return row < rows ? int(min(max(choices[row], 0LL), groups - 1LL)) : groups;
  };

  int earlier = 0, own = 0;
#pragma unroll 8
  for (int at = 0; at < length; at += warpThreads) {
    int choice = choose(at);
    earlier += choice < group;
    own += choice == group;
  }
  earlierOfWarp[range] = __reduce_add_sync(wholeWarp, earlier);
  ownOfWarp[range] = __reduce_add_sync(wholeWarp, own);
  __syncthreads();
  int start = __reduce_add_sync(wholeWarp, earlierOfWarp[lane()]);
  if (threadIdx.x == 0) {
    table[group] = start;
    if (group == 0)
      table[groups] = rows;
  }

  start += __reduce_add_sync(wholeWarp, lane() < range ? ownOfWarp[lane()] : 0);
  constexpr int ahead = 8;
  for (int first = 0; first < length; first += ahead * warpThreads) {
    bool isOwn[ahead];
#pragma unroll
    for (int index = 0; index < ahead; ++index) {
      int at = first + index * warpThreads;
      isOwn[index] = at < length && choose(at) == group;
    }
#pragma unroll
    for (int index = 0; index < ahead; ++index) {
      unsigned lanes = __ballot_sync(wholeWarp, isOwn[index]);
      if (isOwn[index]) {
        int place = start + __popc(lanes & ((1U << lane()) - 1)),
            row = range * length + first + index * warpThreads + lane();
        table[groups + 1 + place] = row;
        table[groups + 1 + rows + row] = place;
      }
      start += __popc(lanes);
    }
  }
}

} // namespace quipc::grouped

#endif // QUIPC_KERNELS_GROUPEDSORT_H
