// What attention's kernels for Hopper share. A block stays on its
// multiprocessor and works off jobs. One warp finds out which tiles a job
// needs, and loads them. The warp groups run freely, and meet only at rings of
// shared memory.

#ifndef QUIPC_KERNELS_ATTENTIONHOPPER_H
#define QUIPC_KERNELS_ATTENTIONHOPPER_H

#include "AttentionScores.h"

namespace quipc::attention {

/// Two warp groups multiply.
constexpr int workerWarps = 2 * groupWarps;

template <int Rows, int Columns>
struct alignas(1024) Panels {
  Element elements[Rows * Columns];

  template <Along Direction>
  Operand<Direction, Rows> operand(int firstRow = 0, int firstPanel = 0) const {
    return {addressOf(elements) +
            (firstPanel * Rows + firstRow) * panelRowBytes};
  }

  template <int Size = Columns>
  void load(const TensorMap &map, int batch, int first, int head, Barrier &done,
            int firstPanel = 0) {
#pragma unroll
    for (int panel = 0; panel < Size / panelColumns; ++panel)
      loadBox(operand<Depth>(0, firstPanel + panel).start, map,
              int4{panel * panelColumns, first, head, batch}, done);
  }

  /// As the only writer of a ring's turn, with `moreBytes` to follow.
  template <typename RingT>
  void fill(RingT &ring, unsigned turn, const TensorMap &map, int batch,
            int first, int head, int moreBytes = 0) {
    ring.full(turn).arriveAndExpect(sizeof(elements) + moreBytes);
    load(map, batch, first, head, ring.full(turn));
  }
};

template <bool OwnsKeys, int Rows, int Columns>
struct Job {
  Owned<OwnsKeys, Rows> owned;
  Walk<Columns> walk;

  bool exists() const { return walk.steps >= 0; }

  /// The loading warp's first lane calls `load` with each of the block's jobs
  /// and its turn, and at last with one that does not exist.
  template <typename Load>
  static void takeAll(const Arguments &args, Load load) {
    unsigned turn = 0;
    for (int number = blockIdx.x; number < decltype(owned)::count(args);
         ++turn) {
      auto taken = decltype(owned)::find(args, number);
      Job job{taken, Walk<Columns>::survey(args, taken)};
      if (lane() == 0) {
        load(job, turn);
        // Without a counter, the blocks take their jobs back and forth.
        number = args.tickets
                     ? gridDim.x + atomicAdd(args.tickets + OwnsKeys, 1)
                     : 2 * (turn + 1) * gridDim.x - 1 - number;
      }
      number = __shfl_sync(wholeWarp, number, 0);
    }
    if (lane() == 0)
      load(Job{{}, {-1}}, turn);
  }
};

/// The queries that a block which owns keys walks over.
template <unsigned Slots>
struct QueryTiles {
  Panels<tileQueries, keySize> queries[Slots];
  Panels<tileQueries, valueSize> gradOutputs[Slots];
};

/// What goes with them, apart so that it needs no padding.
template <unsigned Slots>
struct QuerySteps {
  struct alignas(16) Step {
    int tile, head, firstQuery;
    Mode mode;
  };

  float4 terms[Slots][2][tileQueries / 4];
  Step steps[Slots];
  Ring<Slots> queryRing, gradOutputRing;

  /// A job's parts take turns with the tiles of its heads' queries.
  template <typename JobT>
  static int count(const Arguments &args, const JobT &job) {
    return divideUp(job.walk.steps * (args.heads / args.keyHeads) -
                        job.owned.part,
                    args.parts);
  }

  /// All jobs begin with the last queries, so that they find each other's in
  /// the cache.
  template <typename JobT>
  void load(const Arguments &args, const JobT &job, QueryTiles<Slots> &tiles,
            unsigned &turn) {
    int group = args.heads / args.keyHeads, batch = job.owned.batch;
    for (int index = job.owned.part; index < job.walk.steps * group;
         index += args.parts, ++turn) {
      int head = job.owned.head * group + index / job.walk.steps,
          first =
              job.walk.columnOf(job.walk.steps - 1 - index % job.walk.steps),
          tile = tileOfQuery(args, batch, head, first);
      unsigned slot = queryRing.slot(turn);
      queryRing.awaitEmpty(turn);
      steps[slot] = {tile, head, first, job.walk.modeOf(first)};
      tiles.queries[slot].fill(queryRing, turn, args.queryMap, batch, first,
                               head, sizeof(terms[0]));
      loadBytes(addressOf(terms[slot]), termsOfTile(args, tile),
                sizeof(terms[0]), queryRing.full(turn));
      gradOutputRing.awaitEmpty(turn);
      tiles.gradOutputs[slot].fill(gradOutputRing, turn, args.gradOutputMap,
                                   batch, first, head);
    }
  }

  Patch<true> getPatch(const Arguments &args, int batch, int firstKey,
                       unsigned turn) const {
    Step step = steps[turn % Slots];
    return {args, batch, step.head, firstKey, step.firstQuery, step.mode};
  }
  ColumnTerms getStats(unsigned turn) const { return {terms[turn % Slots][0]}; }
  ColumnTerms getMeans(unsigned turn) const { return {terms[turn % Slots][1]}; }
};

} // namespace quipc::attention

#endif // QUIPC_KERNELS_ATTENTIONHOPPER_H
