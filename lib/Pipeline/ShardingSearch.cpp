//===- ShardingSearch.cpp - Shards as much as the budget requires ---------===//
//
// Sharding the optimizer's state adds no traffic between the ranks, so it comes
// before recomputation. Each further level adds some, over links of a speed
// that is not known here, so it comes after. The host's memory comes last.
//
//===----------------------------------------------------------------------===//

#include "Phases.h"
#include "Plan.h"
#include "quipc/Sharding/Shards.h"

using namespace mlir;
using namespace quipc;
using quip::Sharding;

/// Recomputation frees this fraction of the arena at almost no cost. So where
/// the optimizer has less, as for adapters, recomputation comes first.
static constexpr int64_t kCheapFraction = 8;

namespace {
class ShardingSearch {
public:
  ShardingSearch(ModuleOp prepared, const CompileOptions &options)
      : prepared(prepared), options(options) {}

  /// Gives the first attempt that fits, or else the nearest.
  FailureOr<Attempt> run() {
    if (options.ranks == 1 || options.sharding || options.memoryBudgets.empty())
      return attemptBudget(prepared, options, Effort::Full);
    FailureOr<Attempt> plain = attempt(Sharding::None, Effort::None);
    if (isFinal(plain))
      return plain;
    for (Sharding level : orderLevels(measureMemory(*plain->worst, options)))
      if (FailureOr<Attempt> next = attempt(level, Effort::IfStateFits);
          isFinal(next))
        return next;

    // These do not depend on the budget, so a budget of what they need is met.
    FailureOr<Attempt> most = attempt(Sharding::Weights, Effort::Full);
    if (isFinal(most))
      return most;
    FailureOr<Attempt> least = attempt(Sharding::None, Effort::Full);
    return isFinal(least) || least->excess < most->excess ? std::move(least)
                                                          : std::move(most);
  }

private:
  static bool isFinal(const FailureOr<Attempt> &attempt) {
    return failed(attempt) || attempt->fitted;
  }

  SmallVector<Sharding> orderLevels(const MemoryUse &use) const {
    SmallVector<Sharding> levels = {Sharding::Gradients, Sharding::Weights};
    // A single micro-batch scatters its gradients only once anyway.
    if (StepEditor::getMicroBatches(prepared) > 1)
      levels.insert(levels.begin(), Sharding::Optimizer);
    bool isSlight =
        (use.optimizer + use.gradients) * kCheapFraction < use.arena;
    levels.insert(isSlight ? levels.begin() : levels.end(), Sharding::None);
    return levels;
  }

  FailureOr<Attempt> attempt(Sharding level, Effort effort) {
    CompileOptions narrowed = options;
    narrowed.hostsState &= effort == Effort::Full;
    setSharding(prepared, level);
    return attemptBudget(prepared, narrowed, effort);
  }

  ModuleOp prepared;
  const CompileOptions &options;
};
} // namespace

FailureOr<FittedModule> quipc::fitBudget(ModuleOp module,
                                         const CompileOptions &options) {
  FailureOr<Attempt> attempt = ShardingSearch(module, options).run();
  if (failed(attempt))
    return failure();
  if (!attempt->fitted)
    return refuseBudget(*attempt, options);
  return std::move(*attempt->fitted);
}
