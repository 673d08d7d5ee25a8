// Attention's forward pass on Hopper, or the gradient of its queries. A job is
// a tile of queries, 64 for each warp group, against the keys that they see.

#include "AttentionHopper.h"

namespace quipc::attention {
namespace {

constexpr bool isForward = pass == Pass::Forward;
constexpr Tiling tiling = tileForHopper(pass, keySize, valueSize);
constexpr int rows = QUIPC_ROWS, ownerWarps = rows / warpRows,
              columns = tiling.columns, slots = tiling.slots;
constexpr int keyPanels = keySize / panelColumns,
              columnSteps = columns / stepDepth;
using QueryJob = Job<false, rows, columns>;
/// The queries, and in the backward pass their outputs' gradients.
using OwnPanels = Panels<rows, isForward ? keySize : keySize + valueSize>;
constexpr unsigned ownSlots =
    2 * sizeof(OwnPanels) +
                slots * sizeof(Panels<columns, keySize + valueSize>) <
            sharedBytes - 1024
        ? 2
        : 1;

struct Shared {
  OwnPanels own[ownSlots];
  Panels<columns, keySize> keys[slots];
  Panels<columns, valueSize> values[slots];
  /// A job is read for longer than its queries.
  QueryJob jobs[2 * ownSlots];
  // A turn of the first ring is a job, and of the others a step.
  Ring<ownSlots> ownRing;
  Ring<slots> keyRing, valueRing;
};
static_assert(sizeof(Shared) <= sharedBytes);

void load(const Arguments &args, Shared &shared) {
  unsigned turn = 0;
  QueryJob::takeAll(args, [&](const QueryJob &taken, unsigned jobTurn) {
    Barrier &owned = shared.ownRing.full(jobTurn);
    shared.ownRing.awaitEmpty(jobTurn);
    const QueryJob &job = shared.jobs[jobTurn % (2 * ownSlots)] = taken;
    if (job.walk.steps <= 0)
      return owned.arrive();
    auto [batch, head, part, first] = job.owned;
    OwnPanels &own = shared.own[shared.ownRing.slot(jobTurn)];
    owned.arriveAndExpect(sizeof(own));
    own.load<keySize>(args.queryMap, batch, first, head, owned);
    if (!isForward)
      own.load<valueSize>(args.gradOutputMap, batch, first, head, owned,
                          keyPanels);
    int keyHead = keyHeadOf(args, head);
#pragma unroll 1
    for (int step = 0; step < job.walk.steps; ++step, ++turn) {
      int key = job.walk.columnOf(step);
      shared.keyRing.awaitEmpty(turn);
      shared.keys[turn % slots].fill(shared.keyRing, turn, args.keyMap, batch,
                                     key, keyHead);
      shared.valueRing.awaitEmpty(turn);
      shared.values[turn % slots].fill(shared.valueRing, turn, args.valueMap,
                                       batch, key, keyHead);
    }
  });
}

class QueryOwner {
public:
  QueryOwner(const Arguments &args, Shared &shared, int warp)
      : args(args), shared(shared), warp(warp) {}

  void run() {
    if (group() == 1)
      passTensorCores();
    for (;; ++jobTurn) {
      shared.ownRing.awaitFull(jobTurn);
      int steps = job().walk.steps;
      if (steps < 0)
        return;
      if (steps == 0)
        releaseOwn();
      if constexpr (isForward)
        runForward(steps);
      else
        runBackward(steps);
    }
  }

private:
  const QueryJob &job() const { return shared.jobs[jobTurn % (2 * ownSlots)]; }
  int group() const { return warp / groupWarps; }
  int firstRow() const { return job().owned.first + warp * warpRows; }
  auto own(int firstPanel) const {
    return shared.own[shared.ownRing.slot(jobTurn)].operand<Depth>(
        group() * groupRows, firstPanel);
  }
  void releaseOwn() { shared.ownRing.empty(jobTurn).arriveAsWarp(); }

  Patch<false> getPatch(int step) const {
    int key = job().walk.columnOf(step);
    return {args, job().owned.batch,     job().owned.head, firstRow(),
            key,  job().walk.modeOf(key)};
  }
  Target getTarget(const Heads &tensor, int size) const {
    return {tensor,     job().owned.batch, job().owned.head,
            firstRow(), args.queries,      size};
  }

  /// The groups take turns, so that one multiplies while the other weighs.
  void awaitTensorCores() const {
    if (ownerWarps == workerWarps)
      asm volatile("bar.sync %0, 256;" ::"r"(1 + group()) : "memory");
  }
  void passTensorCores() const {
    if (ownerWarps == workerWarps)
      asm volatile("bar.arrive %0, 256;" ::"r"(2 - group()) : "memory");
  }

  void startScores(float (&scores)[columns / 2]) {
    shared.keyRing.awaitFull(turn);
    startProduct<keySize / stepDepth>(
        scores, own(0), shared.keys[turn % slots].operand<Depth>(), false);
  }

  /// A step's softmax runs behind the step before's product with the values.
  void runForward(int steps) {
    float output[valueSize / 2] = {};
    Softmax softmax;
    if (steps > 0) {
      float scores[columns / 2];
      Fragment weights[columnSteps];
      auto weigh = [&](int step) {
        pin(scores);
        shared.keyRing.empty(turn).arriveAsWarp();
        if (step == steps - 1)
          releaseOwn();
        softmax.weigh(getPatch(step), scores);
        ++turn;
      };
      auto startOutput = [&] {
        shared.valueRing.awaitFull(turn - 1);
        startProduct<columnSteps>(
            output, weights, shared.values[(turn - 1) % slots].operand<Width>(),
            true);
      };
      auto finishOutput = [&](unsigned valueTurn) {
        awaitProducts<0>();
        pin(output);
        shared.valueRing.empty(valueTurn).arriveAsWarp();
      };

      startScores(scores);
      awaitProducts<0>();
      weigh(0);
      narrowAll(weights, scores);
#pragma unroll 1
      for (int step = 1; step < steps; ++step) {
        awaitTensorCores();
        startScores(scores);
        startOutput();
        passTensorCores();
        awaitProducts<1>();
        weigh(step);
        finishOutput(turn - 2);
        softmax.rescale(output);
        narrowAll(weights, scores);
      }
      startOutput();
      finishOutput(turn - 1);
    }
    softmax.finish(args, getTarget(args.output, args.valueSize), output);
  }

  void runBackward(int steps) {
    float gradQuery[keySize / 2] = {};
    RowTerms stats(args, job().owned.batch, job().owned.head, firstRow(), 0),
        means(args, job().owned.batch, job().owned.head, firstRow(), 1);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ++turn) {
      float scores[columns / 2], gradients[columns / 2];
      Fragment fragments[columnSteps];
      awaitTensorCores();
      startScores(scores);
      shared.valueRing.awaitFull(turn);
      startProduct<valueSize / stepDepth>(
          gradients, own(keyPanels),
          shared.values[turn % slots].operand<Depth>(), false);
      passTensorCores();
      Patch<false> patch = getPatch(step);
      awaitProducts<1>();
      pin(scores);
      reweigh(patch, stats, scores, fragments);
      awaitProducts<0>();
      pin(gradients);
      shared.valueRing.empty(turn).arriveAsWarp();
      if (step == steps - 1)
        releaseOwn();
      differentiate(patch, means, scores, gradients);
      narrowAll(fragments, gradients);
      startProduct<columnSteps>(gradQuery, fragments,
                                shared.keys[turn % slots].operand<Width>(),
                                true);
      awaitProducts<0>();
      pin(gradQuery);
      shared.keyRing.empty(turn).arriveAsWarp();
    }
    getTarget(args.gradQuery, args.keySize).store(gradQuery, args.scale);
  }

  const Arguments &args;
  Shared &shared;
  int warp;
  unsigned jobTurn = 0, turn = 0;
};

} // namespace

extern "C" __global__ void __launch_bounds__(hopperThreads, 1)
    QUIPC_ENTRY(const __grid_constant__ Arguments args) {
  extern __shared__ Shared memory[];
  Shared &shared = *memory;
  if (threadIdx.x == 0) {
    shared.ownRing.initialize(1, ownerWarps);
    shared.keyRing.initialize(1, ownerWarps);
    shared.valueRing.initialize(1, ownerWarps);
    publishShared();
  }
  __syncthreads();
  awaitProducers();

  if (int index = warp(); index < workerWarps) {
    growRegisters<232>();
    if (index < ownerWarps)
      QueryOwner(args, shared, index).run();
  } else {
    shrinkRegisters<40>();
    if (index == workerWarps)
      load(args, shared);
  }
}

} // namespace quipc::attention
