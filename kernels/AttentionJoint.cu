// All three gradients of attention on Hopper, for heads of up to 128. A job is
// a tile of keys, against each tile of queries that sees it.
//
// - Two groups own 64 keys each. They compute the scores transposed, so that
//   the weights and their gradients are in the registers from which the
//   products for the values' and the keys' gradients read them.
// - The scores' gradients times the keys are added to the queries' sums in
//   global memory: by a group of its own, or for large heads by the two owners,
//   a panel each and one step late.

#include "AttentionHopper.h"

namespace quipc::attention::joint {
namespace {

static_assert(keySize == valueSize);
constexpr int headSize = keySize, panels = headSize / panelColumns;
/// Each thread's share of 64 rows of a head.
constexpr int headSums = groupRows * headSize / groupThreads;
constexpr int keyGroups = tileKeys / groupRows;
constexpr int headSteps = headSize / stepDepth,
              querySteps = tileQueries / stepDepth;
/// Each thread's share of 64 × 64 scores.
constexpr int scoreSums = groupRows * tileQueries / groupThreads;
/// Small heads leave registers for the queries' group, and to hold keys and
/// values: from there a product takes half as much of shared memory's
/// bandwidth.
constexpr bool isRoomy = panels == 1;
constexpr int keyRegisters = isRoomy ? 208 : 240, queryRegisters = 64,
              loadRegisters = isRoomy ? 32 : 24;

constexpr unsigned slots = isRoomy ? 4 : 2;
using KeyJob = Job<true, tileKeys, tileQueries>;

struct Shared {
  Panels<tileKeys, headSize> keys[2], values;
  QueryTiles<slots> tiles;
  Panels<tileKeys, tileQueries> gradScores[slots];
  WarpSums staged[panels * groupWarps];
  QuerySteps<slots> steps;
  KeyJob jobs[2];
  // A turn of the first two rings is a job, and of the others a step.
  Ring<2> keyRing;
  Ring<1> valueRing;
  Ring<slots> gradScoreRing;
};
static_assert(sizeof(Shared) <= sharedBytes);

void load(const Arguments &args, Shared &shared) {
  unsigned turn = 0;
  KeyJob::takeAll(args, [&](const KeyJob &taken, unsigned jobTurn) {
    shared.keyRing.awaitEmpty(jobTurn);
    const KeyJob &job = shared.jobs[jobTurn % 2] = taken;
    if (!job.exists())
      return shared.keyRing.full(jobTurn).arrive();
    auto [batch, head, part, first] = job.owned;
    shared.keys[jobTurn % 2].fill(shared.keyRing, jobTurn, args.keyMap, batch,
                                  first, head);
    shared.valueRing.awaitEmpty(jobTurn);
    shared.values.fill(shared.valueRing, jobTurn, args.valueMap, batch, first,
                       head);
    shared.steps.load(args, job, shared.tiles, turn);
  });
}

void addSums(WarpSums *target, const float (&sums)[headSums]) {
#pragma unroll
  for (int at = 0; at < headSums; at += 4)
    asm volatile(
        "red.relaxed.gpu.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(
            fourOf(target, at / 4)),
        "f"(sums[at]), "f"(sums[at + 1]), "f"(sums[at + 2]), "f"(sums[at + 3])
        : "memory");
}

/// One panel of one tile's share in the queries' gradient.
struct QuerySums {
  float sums[headSums / panels];

  void start(Shared &shared, unsigned jobTurn, unsigned turn, int panel) {
    shared.gradScoreRing.awaitFull(turn);
    startProduct<tileKeys / stepDepth>(
        sums,
        shared.gradScores[shared.gradScoreRing.slot(turn)].operand<Width>(),
        shared.keys[jobTurn % 2].operand<Width>(0, panel), false);
  }

  void finish(Shared &shared, unsigned turn) {
    awaitProducts<0>();
    pin(sums);
    shared.gradScoreRing.empty(turn).arriveAsWarp();
  }

  /// Through the copy engine: a warp's own atomics would hold up every access
  /// to shared memory behind them.
  void addTo(const Arguments &args, Shared &shared, int tile, int panel) const {
    WarpSums &staged =
        shared.staged[threadIdx.x / warpThreads % (panels * groupWarps)];
    awaitStoreSources();
    __syncwarp();
#pragma unroll
    for (int at = 0; at < headSums / panels; at += 4)
      *fourOf(&staged, at / 4) = {sums[at], sums[at + 1], sums[at + 2],
                                  sums[at + 3]};
    publishShared();
    __syncwarp();
    if (lane() == 0)
      addBytes(sumsOf(args.querySums, tile) + panel, addressOf(&staged),
               sizeof(staged));
  }
};

void sumQueries(const Arguments &args, Shared &shared) {
  for (unsigned jobTurn = 0, turn = 0;; ++jobTurn) {
    shared.keyRing.awaitFull(jobTurn);
    const KeyJob &job = shared.jobs[jobTurn % 2];
    if (!job.exists())
      return;
    for (int steps = shared.steps.count(args, job); steps > 0;
         --steps, ++turn) {
      shared.steps.queryRing.awaitFull(turn);
      int tile = shared.steps.steps[turn % slots].tile;
      shared.steps.queryRing.empty(turn).arriveAsWarp();
      QuerySums sums;
      sums.start(shared, jobTurn, turn, 0);
      sums.finish(shared, turn);
      sums.addTo(args, shared, tile, 0);
    }
    shared.keyRing.empty(jobTurn).arriveAsWarp();
  }
}

class KeyOwner {
public:
  KeyOwner(const Arguments &args, Shared &shared, int warp)
      : args(args), shared(shared), group(warp / groupWarps),
        firstRow(warp * warpRows) {}

  void run() {
    for (;; ++jobTurn) {
      shared.keyRing.awaitFull(jobTurn);
      if (!job().exists())
        return;
      int steps = shared.steps.count(args, job());
#pragma unroll
      for (int at = 0; at < headSums; ++at)
        gradKey[at] = gradValue[at] = 0;
      shared.valueRing.awaitFull(jobTurn);
      if constexpr (isRoomy)
        runRoomily(steps);
      else
        runTightly(steps);
      shared.keyRing.empty(jobTurn).arriveAsWarp();
    }
  }

private:
  const KeyJob &job() const { return shared.jobs[jobTurn % 2]; }
  unsigned slot() const { return turn % slots; }
  auto &queries() const { return shared.tiles.queries[slot()]; }
  auto &gradOutputs() const { return shared.tiles.gradOutputs[slot()]; }

  void runRoomily(int steps) {
    Fragment keys[headSteps], values[headSteps];
#pragma unroll
    for (int step = 0; step < headSteps; ++step) {
      keys[step] = loadFragment(
          shared.keys[jobTurn % 2].operand<Depth>(firstRow).start, step);
      values[step] =
          loadFragment(shared.values.operand<Depth>(firstRow).start, step);
    }
    shared.valueRing.empty(jobTurn).arriveAsWarp();
    for (; steps > 0; --steps, ++turn) {
      float scores[scoreSums];
      startScores(scores, keys);
      startGradients(scores, values, false);
      releaseQueries<0>();
    }
    storeGradients();
  }

  void runTightly(int steps) {
    auto keys = shared.keys[jobTurn % 2].operand<Depth>(group * groupRows),
         values = shared.values.operand<Depth>(group * groupRows);
    if (steps == 0) {
      shared.valueRing.empty(jobTurn).arriveAsWarp();
      return storeGradients();
    }
    int lastTile = -1;
    for (; steps > 0; --steps, ++turn) {
      float scores[scoreSums];
      startScores(scores, keys);
      startGradients(scores, values, steps == 1);
      int lateTile = lastTile;
      lastTile = shared.steps.steps[slot()].tile;
      if (lateTile < 0) {
        releaseQueries<0>();
        continue;
      }
      QuerySums sums;
      sums.start(shared, jobTurn, turn - 1, group);
      releaseQueries<1>();
      sums.finish(shared, turn - 1);
      sums.addTo(args, shared, lateTile, group);
    }
    storeGradients();
    QuerySums sums;
    sums.start(shared, jobTurn, turn - 1, group);
    sums.finish(shared, turn - 1);
    sums.addTo(args, shared, lastTile, group);
  }

  template <typename Lhs>
  void startScores(float (&scores)[scoreSums], const Lhs &keys) {
    shared.steps.queryRing.awaitFull(turn);
    startProduct<headSteps>(scores, keys, queries().template operand<Depth>(),
                            false);
  }

  /// Leaves the products for the values' and the keys' gradients running.
  template <typename Lhs>
  void startGradients(float (&scores)[scoreSums], const Lhs &values,
                      bool freesValues) {
    float gradients[scoreSums];
    shared.steps.gradOutputRing.awaitFull(turn);
    startProduct<headSteps>(gradients, values,
                            gradOutputs().template operand<Depth>(), false);

    Fragment weights[querySteps], gradScores[querySteps];
    Patch<true> patch = shared.steps.getPatch(
        args, job().owned.batch, job().owned.first + firstRow, turn);
    awaitProducts<1>();
    pin(scores);
    reweigh(patch, shared.steps.getStats(turn), scores, weights);

    auto startValues = [&] {
      startProduct<querySteps>(gradValue, weights,
                               gradOutputs().template operand<Width>(), true);
    };
    // With a third group, the tensor cores have work meanwhile anyway.
    if constexpr (!isRoomy)
      startValues();

    awaitProducts<isRoomy ? 0 : 1>();
    pin(gradients);
    if (freesValues)
      shared.valueRing.empty(jobTurn).arriveAsWarp();
    differentiate(patch, shared.steps.getMeans(turn), scores, gradients);
    narrowAll(gradScores, gradients);
    if constexpr (isRoomy)
      startValues();
    else
      passOn(gradScores);
    startProduct<querySteps>(gradKey, gradScores,
                             queries().template operand<Width>(), true);
    if constexpr (isRoomy)
      passOn(gradScores);
  }

  void passOn(const Fragment (&gradScores)[querySteps]) {
    shared.gradScoreRing.awaitEmpty(turn);
    auto &tile = shared.gradScores[shared.gradScoreRing.slot(turn)];
#pragma unroll
    for (int step = 0; step < querySteps; ++step)
      storeFragment(tile.operand<Width>(firstRow).start, step,
                    gradScores[step]);
    publishShared();
    shared.gradScoreRing.full(turn).arriveAsWarp();
  }

  /// `Later` products were started behind those of `startGradients`.
  template <int Later>
  void releaseQueries() {
    awaitProducts<Later + 1>();
    shared.steps.gradOutputRing.empty(turn).arriveAsWarp();
    awaitProducts<Later>();
    pin(gradKey);
    pin(gradValue);
    shared.steps.queryRing.empty(turn).arriveAsWarp();
  }

  void storeGradients() {
    auto [batch, head, part, first] = job().owned;
    if (args.parts == 1) {
      Target{args.gradValue,   batch,     head,
             first + firstRow, args.keys, args.valueSize}
          .store(gradValue, 1);
      Target{args.gradKey,     batch,     head,
             first + firstRow, args.keys, args.keySize}
          .store(gradKey, args.scale);
    } else if (job().walk.steps > 0) {
      int tile = (batch * args.keyHeads + head) *
                     divideUp(args.keys, tileKeys) * keyGroups +
                 first / groupRows + group;
      addSums(sumsOf(args.valueSums, tile), gradValue);
      addSums(sumsOf(args.keySums, tile), gradKey);
    }
  }

  const Arguments &args;
  Shared &shared;
  /// The second is this warp's, among the tile's keys.
  int group, firstRow;
  unsigned jobTurn = 0, turn = 0;
  float gradKey[headSums], gradValue[headSums];
};

} // namespace

extern "C" __global__ void __launch_bounds__(threadsFor(headSize), 1)
    QUIPC_ENTRY(const __grid_constant__ Arguments args) {
  extern __shared__ Shared memory[];
  Shared &shared = *memory;
  constexpr int readers = workerWarps + (isRoomy ? groupWarps : 0);
  if (threadIdx.x == 0) {
    shared.keyRing.initialize(1, readers);
    shared.valueRing.initialize(1, workerWarps);
    shared.steps.queryRing.initialize(1, readers);
    shared.steps.gradOutputRing.initialize(1, workerWarps);
    shared.gradScoreRing.initialize(workerWarps, panels * groupWarps);
    publishShared();
  }
  __syncthreads();
  awaitProducers();

  if (int index = warp(); index < workerWarps) {
    growRegisters<keyRegisters>();
    KeyOwner(args, shared, index).run();
    awaitStores();
  } else if (isRoomy && index < readers) {
    shrinkRegisters<queryRegisters>();
    sumQueries(args, shared);
    awaitStores();
  } else {
    shrinkRegisters<loadRegisters>();
    if (index == readers)
      load(args, shared);
  }
}

} // namespace quipc::attention::joint
