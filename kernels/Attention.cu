// Attention's backward pass. A block stays on its multiprocessor and works off
// jobs: a tile of keys, against each tile of queries that sees it. Its warp
// groups run freely, and meet only at rings of shared memory.
//
// - One warp loads the tiles, and tells the others what they are.
// - Two groups own 64 keys each. They compute the scores transposed, so that
//   the weights and their gradients are in the registers from which the
//   products for the values' and the keys' gradients read them.
// - The scores' gradients times the keys are added to the queries' sums in
//   global memory: by a group of its own, or for large heads by the two owners,
//   a panel each and one step late.

#include "AttentionEnds.h"
#include "AttentionLoader.h"

namespace quipc::hopper::attention {
namespace {

constexpr int keyGroups = tileKeys / groupRows,
              keyWarps = keyGroups * groupWarps;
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
    int steps = shared.jobs[jobTurn % 2].steps;
    if (steps < 0)
      return;
    for (; steps > 0; --steps, ++turn) {
      shared.queryRing.awaitFull(turn);
      int tile = shared.steps[shared.queryRing.slot(turn)].tile;
      shared.queryRing.empty(turn).arriveAsWarp();
      QuerySums sums;
      sums.start(shared, jobTurn, turn, 0);
      sums.finish(shared, turn);
      sums.addTo(args, shared, tile, 0);
    }
    shared.keyRing.empty(jobTurn).arriveAsWarp();
  }
}

float powerOfTwo(float exponent) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

/// Calls `update` with each of a thread's scores and the term of its query.
template <typename Update>
void withTerms(const float4 *terms, Update update) {
#pragma unroll
  for (int step = 0; step < querySteps; ++step) {
    float4 four = terms[4 * step + lane() % 4];
    float each[] = {four.x, four.y, four.x, four.y,
                    four.z, four.w, four.z, four.w};
#pragma unroll
    for (int at = 0; at < 8; ++at)
      update(8 * step + at, each[at]);
  }
}

void narrowAll(Fragment (&fragments)[querySteps],
               const float (&sums)[scoreSums]) {
#pragma unroll
  for (int step = 0; step < querySteps; ++step)
    fragments[step] = narrow(sums + 8 * step);
}

/// How far a thread's `at`th score is from its first.
constexpr int keyOffset(int at) { return at / 2 % 2 * 8; }
constexpr int queryOffset(int at) { return at / 4 * 8 + at % 2; }

/// `key` is that of the thread's first score.
void applyMasks(const Arguments &args, const Step &step, int key,
                float (&exponents)[scoreSums]) {
  int query = step.firstQuery + lane() % 4 * 2;
  if (QUIPC_BIAS && step.biasMatrix >= 0) {
    const Element *bias = biasAt(args, step.biasMatrix, query, key);
#pragma unroll
    for (int at = 0; at < scoreSums; ++at) {
      bool exists = key + keyOffset(at) < args.keys &&
                    query + queryOffset(at) < args.queries;
      Element term =
          exists ? __ldg(bias + queryOffset(at) * args.keys + keyOffset(at))
                 : 0;
      exponents[at] += widen(term) * log2OfE;
    }
  }
  if (!step.isCut)
    return;
  int firstSeeing[2];
#pragma unroll
  for (int half = 0; half < 2; ++half)
    firstSeeing[half] = key + 8 * half >= args.keys ? tileQueries
                        : args.causal               ? key + 8 * half - query
                                                    : 0;
#pragma unroll
  for (int at = 0; at < scoreSums; ++at)
    if (queryOffset(at) < firstSeeing[keyOffset(at) / 8])
      exponents[at] = -infinity();
}

class KeyOwner {
public:
  KeyOwner(const Arguments &args, Shared &shared, int warp)
      : args(args), shared(shared), group(warp / groupWarps),
        firstRow(warp * warpRows) {}

  void run() {
    for (;; ++jobTurn) {
      shared.keyRing.awaitFull(jobTurn);
      int steps = job().steps;
      if (steps < 0)
        return;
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
  const Job &job() const { return shared.jobs[jobTurn % 2]; }
  unsigned slot() const { return shared.queryRing.slot(turn); }
  auto &queries() const { return shared.queries[slot()]; }
  auto &gradOutputs() const {
    return shared.gradOutputs[shared.gradOutputRing.slot(turn)];
  }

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
      lastTile = shared.steps[slot()].tile;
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
    shared.queryRing.awaitFull(turn);
    startProduct<headSteps>(scores, keys, queries().template operand<Depth>(),
                            false);
  }

  /// Leaves the products for the values' and the keys' gradients running.
  template <typename Lhs>
  void startGradients(float (&scores)[scoreSums], const Lhs &values,
                      bool freesValues) {
    float gradients[scoreSums];
    shared.gradOutputRing.awaitFull(turn);
    startProduct<headSteps>(gradients, values,
                            gradOutputs().template operand<Depth>(), false);

    float factor = args.scale * log2OfE;
    awaitProducts<1>();
    pin(scores);
    withTerms(shared.rowTerms[slot()][0], [&](int at, float stat) {
      scores[at] = scores[at] * factor - stat;
    });
    applyMasks(args, shared.steps[slot()],
               job().firstKey + firstRow + lane() / 4, scores);
#pragma unroll
    for (float &score : scores)
      score = powerOfTwo(score);

    Fragment weights[querySteps], gradScores[querySteps];
    auto startValues = [&] {
      narrowAll(weights, scores);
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
    withTerms(shared.rowTerms[slot()][1], [&](int at, float mean) {
      gradients[at] = (gradients[at] - mean) * scores[at];
    });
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
    shared.gradOutputRing.empty(turn).arriveAsWarp();
    awaitProducts<Later>();
    pin(gradKey);
    pin(gradValue);
    shared.queryRing.empty(turn).arriveAsWarp();
  }

  void storeGradients() {
    Job done = job();
    int first = done.firstKey + group * groupRows;
    if (args.parts == 1) {
      storeRows(args.gradValue, done.batch, first, done.keyHead, args.keys,
                args.size, gradValue, 1);
      storeRows(args.gradKey, done.batch, first, done.keyHead, args.keys,
                args.size, gradKey, args.scale);
    } else if (done.steps > 0) {
      int tile = (done.batch * args.keyHeads + done.keyHead) * args.keyTiles *
                     keyGroups +
                 first / groupRows;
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
    quipc_attention_backward(const __grid_constant__ Arguments args) {
  extern __shared__ Shared memory[];
  Shared &shared = *memory;
  constexpr int readers = keyWarps + (isRoomy ? groupWarps : 0);
  if (threadIdx.x == 0) {
    shared.keyRing.initialize(1, readers);
    shared.valueRing.initialize(1, keyWarps);
    shared.queryRing.initialize(1, readers);
    shared.gradOutputRing.initialize(1, keyWarps);
    shared.gradScoreRing.initialize(keyWarps, panels * groupWarps);
    publishShared();
  }
  __syncthreads();
  awaitProducers();

  if (int index = warp(); index < keyWarps) {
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

} // namespace quipc::hopper::attention
