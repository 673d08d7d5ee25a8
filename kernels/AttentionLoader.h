// The shared memory of attention's backward pass, and the warp that fills it.
// QUIPC_BIAS says whether there is a bias.

#ifndef QUIPC_KERNELS_ATTENTIONLOADER_H
#define QUIPC_KERNELS_ATTENTIONLOADER_H

#include "AttentionTiles.h"

namespace quipc::hopper::attention {

constexpr unsigned querySlots = panels == 1 ? 4 : 2,
                   gradOutputSlots = panels == 1 ? 4 : 2,
                   gradScoreSlots = panels == 1 ? 4 : 2;

template <int Rows, int Columns>
struct alignas(1024) Panels {
  Element elements[Rows * Columns];

  template <Along Direction>
  Operand<Direction, Rows> operand(int firstRow = 0, int firstPanel = 0) const {
    return {addressOf(elements) +
            (firstPanel * Rows + firstRow) * panelRowBytes};
  }

  void load(const TensorMap &map, int batch, int first, int head,
            Barrier &done) {
#pragma unroll
    for (int panel = 0; panel < Columns / panelColumns; ++panel)
      loadBox(operand<Depth>(0, panel).start, map,
              int4{panel * panelColumns, first, head, batch}, done);
  }
};

struct Job {
  /// Negative once all jobs are taken.
  int steps;
  int batch, keyHead, firstKey;
};

struct alignas(16) Step {
  /// Among all heads' tiles of queries.
  int tile;
  int firstQuery;
  /// Negative if the tile's bias is all 0.
  int biasMatrix;
  /// Whether the diagonal or the end of the keys passes through it.
  int isCut;
};

struct Shared {
  Panels<tileKeys, headSize> keys[2], values;
  Panels<tileQueries, headSize> queries[querySlots],
      gradOutputs[gradOutputSlots];
  Panels<tileKeys, tileQueries> gradScores[gradScoreSlots];
  WarpSums staged[panels * groupWarps];
  float4 rowTerms[querySlots][2][tileQueries / 4];
  Step steps[querySlots];
  Job jobs[2];
  // A turn of the first two rings is a job, and of the others a step.
  Ring<2> keyRing;
  Ring<1> valueRing;
  Ring<querySlots> queryRing;
  Ring<gradOutputSlots> gradOutputRing;
  Ring<gradScoreSlots> gradScoreRing;
};
static_assert(sizeof(Shared) <= sharedBytes);

/// A job as the loading warp sees it. Within a round, the first keys come
/// first: under a causal mask theirs are the longest jobs.
struct Ticket {
  int batch, keyHead, keyTile, part, tilesPerHead, candidates;

  Ticket(const Arguments &args, int number) {
    int units = args.batches * args.keyHeads * args.parts;
    int round = ((number / args.keyTiles + 1LL) * args.rounds - 1) / units;
    int first = 1LL * round * units / args.rounds,
        count = (round + 1LL) * units / args.rounds - first;
    int inRound = number - first * args.keyTiles,
        unit = first + inRound % count;
    keyTile = inRound / count, part = unit % args.parts;
    keyHead = unit / args.parts % args.keyHeads;
    batch = unit / args.parts / args.keyHeads;
    int hidden = args.causal ? keyTile * tileKeys / tileQueries : 0;
    tilesPerHead = max(args.queryTiles - hidden, 0);
    candidates = divideUp(tilesPerHead * (args.heads / args.keyHeads) - part,
                          args.parts);
  }

  /// Whether the candidate has a visible score. All jobs begin with the last
  /// queries, so that they find each other's in the cache.
  bool describe(const Arguments &args, int candidate, Step &step,
                int &head) const {
    if (candidate >= candidates)
      return false;
    int index = candidate * args.parts + part;
    int queryTile = args.queryTiles - 1 - index % tilesPerHead,
        endKey = (keyTile + 1) * tileKeys;
    head = keyHead * (args.heads / args.keyHeads) + index / tilesPerHead;
    step.tile = (batch * args.heads + head) * args.queryTiles + queryTile;
    step.firstQuery = queryTile * tileQueries;
    step.isCut =
        endKey > args.keys || (args.causal && endKey > step.firstQuery + 1);
    step.biasMatrix = -1;
    if (!QUIPC_BIAS)
      return true;
    int matrix = biasMatrixOf(args, batch, head);
    Tile tile =
        args.tiles[(matrix * args.keyTiles + keyTile) * args.queryTiles +
                   queryTile];
    if (tile == Tile::Biased)
      step.biasMatrix = matrix;
    return tile != Tile::Hidden;
  }

  int countSteps(const Arguments &args) const {
    if (!QUIPC_BIAS)
      return candidates;
    int steps = 0, head;
    Step step;
    for (int first = 0; first < candidates; first += warpThreads)
      steps += __popc(
          __ballot_sync(wholeWarp, describe(args, first + lane(), step, head)));
    return steps;
  }
};

inline void loadStep(const Arguments &args, Shared &shared, unsigned turn,
                     const Step &step, int batch, int head) {
  unsigned slot = shared.queryRing.slot(turn);
  Barrier &queries = shared.queryRing.full(turn),
          &gradOutputs = shared.gradOutputRing.full(turn);
  shared.queryRing.awaitEmpty(turn);
  shared.steps[slot] = step;
  queries.arriveAndExpect(sizeof(shared.queries[0]) +
                          sizeof(shared.rowTerms[0]));
  shared.queries[slot].load(args.queryMap, batch, step.firstQuery, head,
                            queries);
  loadBytes(addressOf(shared.rowTerms[slot]),
            args.rowTerms + 2LL * tileQueries * step.tile,
            sizeof(shared.rowTerms[0]), queries);
  shared.gradOutputRing.awaitEmpty(turn);
  gradOutputs.arriveAndExpect(sizeof(shared.gradOutputs[0]));
  shared.gradOutputs[shared.gradOutputRing.slot(turn)].load(
      args.gradOutputMap, batch, step.firstQuery, head, gradOutputs);
}

inline void loadKeys(const Arguments &args, Shared &shared, unsigned turn,
                     const Job &job) {
  Barrier &keys = shared.keyRing.full(turn),
          &values = shared.valueRing.full(turn);
  shared.keyRing.awaitEmpty(turn);
  shared.jobs[turn % 2] = job;
  if (job.steps < 0)
    return keys.arrive();
  keys.arriveAndExpect(sizeof(shared.keys[0]));
  shared.keys[turn % 2].load(args.keyMap, job.batch, job.firstKey, job.keyHead,
                             keys);
  shared.valueRing.awaitEmpty(turn);
  values.arriveAndExpect(sizeof(shared.values));
  shared.values.load(args.valueMap, job.batch, job.firstKey, job.keyHead,
                     values);
}

/// One warp. Its lanes look at 32 tiles at once, and then take turns.
inline void load(const Arguments &args, Shared &shared) {
  int jobs = args.batches * args.keyHeads * args.parts * args.keyTiles;
  unsigned jobTurn = 0, turn = 0;
  for (int number = blockIdx.x; number < jobs; ++jobTurn) {
    Ticket ticket(args, number);
    Job job{ticket.countSteps(args), ticket.batch, ticket.keyHead,
            ticket.keyTile * tileKeys};
    if (lane() == 0)
      loadKeys(args, shared, jobTurn, job);
    for (int first = 0; first < ticket.candidates; first += warpThreads) {
      Step step;
      int head;
      unsigned left = __ballot_sync(
          wholeWarp, ticket.describe(args, first + lane(), step, head));
      for (; left != 0; left &= left - 1, ++turn) {
        if (lane() == __ffs(left) - 1)
          loadStep(args, shared, turn, step, ticket.batch, head);
        __syncwarp();
      }
    }
    if (lane() == 0)
      number = gridDim.x + atomicAdd(args.tickets, 1);
    number = __shfl_sync(wholeWarp, number, 0);
  }
  if (lane() == 0)
    loadKeys(args, shared, jobTurn, {-1});
}

} // namespace quipc::hopper::attention

#endif // QUIPC_KERNELS_ATTENTIONLOADER_H
