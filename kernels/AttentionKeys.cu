// The gradients of attention's keys and values on Hopper, without atomics, and
// for heads of up to 256. A job is 64 keys against the queries that see them.
// The scores are computed transposed, so that each product finds its lhs in
// registers.
//
// One warp group weighs the scores, and sums the values' gradients. It hands
// the weights to the other, which sums the keys' gradients.

#include "AttentionHopper.h"

namespace quipc::attention {
namespace {

constexpr Tiling tiling = tileForHopper(pass, keySize, valueSize);
constexpr int rows = tiling.rows, slots = tiling.slots;
constexpr int querySteps = tileQueries / stepDepth, scoreSums = tileQueries / 2;
using KeyJob = Job<true, rows, tileQueries>;

struct Shared {
  Panels<rows, keySize> keys;
  Panels<rows, valueSize> values;
  QueryTiles<slots> tiles;
  WarpSums weights[2][groupWarps];
  QuerySteps<slots> steps;
  /// A job is read for longer than its keys.
  KeyJob jobs[2];
  // A turn of the first ring is a job, and of the others a step.
  Ring<1> ownRing;
  Ring<2> weightRing;
};
static_assert(sizeof(Shared) <= sharedBytes);

void load(const Arguments &args, Shared &shared) {
  unsigned turn = 0;
  KeyJob::takeAll(args, [&](const KeyJob &taken, unsigned jobTurn) {
    shared.ownRing.awaitEmpty(jobTurn);
    const KeyJob &job = shared.jobs[jobTurn % 2] = taken;
    if (!job.exists() || shared.steps.count(args, job) == 0)
      return shared.ownRing.full(jobTurn).arrive();
    auto [batch, head, part, first] = job.owned;
    shared.keys.fill(shared.ownRing, jobTurn, args.keyMap, batch, first, head,
                     sizeof(shared.values));
    shared.values.load(args.valueMap, batch, first, head,
                       shared.ownRing.full(jobTurn));
    shared.steps.load(args, job, shared.tiles, turn);
  });
}

/// Sums the keys' gradients, or else the values'.
template <bool SumsKeys>
class KeyOwner {
public:
  KeyOwner(const Arguments &args, Shared &shared, int warp)
      : args(args), shared(shared), warp(warp) {}

  void run() {
    for (;; ++jobTurn) {
      shared.ownRing.awaitFull(jobTurn);
      if (!job().exists())
        return;
      int steps = shared.steps.count(args, job());
      if (steps == 0)
        releaseOwn();
      Sums sums = {};
#pragma unroll 1
      for (; steps > 0; --steps, ++turn)
        if constexpr (SumsKeys)
          addToKeys(sums, steps == 1);
        else
          addToValues(sums, steps == 1);
      auto [batch, head, part, first] = job().owned;
      Target{SumsKeys ? args.keyParts : args.valueParts,
             batch,
             head * args.parts + part,
             first + warp * warpRows,
             args.keys,
             SumsKeys ? args.keySize : args.valueSize}
          .store(sums, SumsKeys ? args.scale : 1);
    }
  }

private:
  using Sums = float[(SumsKeys ? keySize : valueSize) / 2];

  const KeyJob &job() const { return shared.jobs[jobTurn % 2]; }
  void releaseOwn() { shared.ownRing.empty(jobTurn).arriveAsWarp(); }
  auto &queries() const { return shared.tiles.queries[turn % slots]; }
  auto &gradOutputs() const { return shared.tiles.gradOutputs[turn % slots]; }
  float4 *handedOver(int at) const {
    return fourOf(&shared.weights[turn % 2][warp], at / 4);
  }
  Patch<true> getPatch() const {
    return shared.steps.getPatch(args, job().owned.batch,
                                 job().owned.first + warp * warpRows, turn);
  }

  void addToValues(Sums &sums, bool isLast) {
    float scores[scoreSums];
    Fragment weights[querySteps];
    shared.steps.queryRing.awaitFull(turn);
    startProduct<keySize / stepDepth>(scores, shared.keys.operand<Depth>(),
                                      queries().template operand<Depth>(),
                                      false);
    awaitProducts<0>();
    pin(scores);
    if (isLast)
      releaseOwn();
    reweigh(getPatch(), shared.steps.getStats(turn), scores, weights);
    shared.steps.queryRing.empty(turn).arriveAsWarp();

    shared.weightRing.awaitEmpty(turn);
#pragma unroll
    for (int at = 0; at < scoreSums; at += 4)
      *handedOver(at) = {scores[at], scores[at + 1], scores[at + 2],
                         scores[at + 3]};
    shared.weightRing.full(turn).arriveAsWarp();

    shared.steps.gradOutputRing.awaitFull(turn);
    startProduct<querySteps>(sums, weights,
                             gradOutputs().template operand<Width>(), true);
    awaitProducts<0>();
    pin(sums);
    shared.steps.gradOutputRing.empty(turn).arriveAsWarp();
  }

  void addToKeys(Sums &sums, bool isLast) {
    float gradients[scoreSums], weights[scoreSums];
    Fragment gradScores[querySteps];
    shared.steps.gradOutputRing.awaitFull(turn);
    startProduct<valueSize / stepDepth>(
        gradients, shared.values.operand<Depth>(),
        gradOutputs().template operand<Depth>(), false);
    awaitProducts<0>();
    pin(gradients);
    shared.steps.gradOutputRing.empty(turn).arriveAsWarp();
    if (isLast)
      releaseOwn();

    shared.steps.queryRing.awaitFull(turn);
    shared.weightRing.awaitFull(turn);
#pragma unroll
    for (int at = 0; at < scoreSums; at += 4) {
      float4 four = *handedOver(at);
      weights[at] = four.x, weights[at + 1] = four.y, weights[at + 2] = four.z,
      weights[at + 3] = four.w;
    }
    differentiate(getPatch(), shared.steps.getMeans(turn), weights, gradients);
    narrowAll(gradScores, gradients);
    startProduct<querySteps>(sums, gradScores,
                             queries().template operand<Width>(), true);
    shared.weightRing.empty(turn).arriveAsWarp();
    awaitProducts<0>();
    pin(sums);
    shared.steps.queryRing.empty(turn).arriveAsWarp();
  }

  const Arguments &args;
  Shared &shared;
  /// Within its group.
  int warp;
  unsigned jobTurn = 0, turn = 0;
};

} // namespace

extern "C" __global__ void __launch_bounds__(hopperThreads, 1)
    QUIPC_ENTRY(const __grid_constant__ Arguments args) {
  extern __shared__ Shared memory[];
  Shared &shared = *memory;
  if (threadIdx.x == 0) {
    shared.ownRing.initialize(1, workerWarps);
    shared.steps.queryRing.initialize(1, workerWarps);
    shared.steps.gradOutputRing.initialize(1, workerWarps);
    shared.weightRing.initialize(groupWarps, groupWarps);
    publishShared();
  }
  __syncthreads();
  awaitProducers();

  if (int index = warp(); index < groupWarps) {
    growRegisters<232>();
    KeyOwner<false>(args, shared, index).run();
  } else if (index < workerWarps) {
    growRegisters<232>();
    KeyOwner<true>(args, shared, index - groupWarps).run();
  } else {
    shrinkRegisters<40>();
    if (index == workerWarps)
      load(args, shared);
  }
}

} // namespace quipc::attention
