//===- DeviceSearch.cpp - Trial plans for one device ----------------------===//

#include "DeviceSearch.h"
#include "quipc/Support/WeightsPhases.h"

using namespace mlir;
using namespace quipc;

static constexpr int kTriesPerChunkSize = 4;
/// Less spare room than this fraction of the arena is not worth another plan.
static constexpr int64_t kSpareFraction = 100;
/// Decoded weights take the arena's room in steps of this fraction of it.
static constexpr int64_t kTradedFraction = 6;
/// They must then save this much of the time. The estimate does not know that
/// a GEMM hides a decode, or that codes take less power than dense weights.
static constexpr double kLeastTradedGain = 0.01;

FailureOr<Trial> DeviceSearch::plan(MemoryLimits limits) {
  limits.state = layout;
  if (!optimized || limits.decodedBytes != optimizedFor) {
    optimized = differentiated.clone();
    optimizedFor = limits.decodedBytes;
    if (failed(runPhases(*optimized, options, limits, Phase::Optimize,
                         Phase::Optimize)))
      return failure();
    movable = measureMovable(*optimized, options);
  }
  int64_t hostBudget = options.hostBudget / options.devices;
  // Decoded weights save less than copies to the host cost.
  limits.parkedBytes = limits.decodedBytes > 0 ? 0 : hostBudget;
  for (quip::StateOp state : optimized->getOps<quip::StateOp>())
    limits.parkedBytes -=
        state.getOnHost() ? quip::bytesOf(state.getType()) : 0;
  // The host's arena may have holes too.
  for (int tries = 1;; ++tries) {
    if (limits.parkedBytes < 0 || tries == kTriesPerChunkSize)
      limits.parkedBytes = 0;
    FailureOr<Trial> trial = packPromptly(limits);
    if (failed(trial) || limits.parkedBytes == 0 ||
        trial->use.host.getTotal() <= hostBudget)
      return trial;
    limits.parkedBytes -= (trial->use.host.getTotal() - hostBudget) << tries;
  }
}

FailureOr<Trial> DeviceSearch::packPromptly(MemoryLimits limits) {
  OwningOpRef<ModuleOp> prompt = optimized->clone();
  if (dropWeightsPhases(*prompt) && !limits.liveBytes) {
    FailureOr<Trial> trial = pack(optimized->clone(), limits);
    if (failed(trial) || trial->fits())
      return trial;
  }
  return pack(std::move(prompt), limits);
}

FailureOr<Trial> DeviceSearch::pack(OwningOpRef<ModuleOp> module,
                                    MemoryLimits limits) {
  Trial trial = {limits, std::move(module), {}};
  if (failed(
          runPhases(*trial.packed, options, limits, Phase::Fuse, Phase::Pack)))
    return failure();
  quip::kStateLayout.set(*trial.packed,
                         Builder(differentiated).getStringAttr(layout.print()));
  trial.movable = movable;
  trial.use = measureMemory(*trial.packed, options);
  trial.excess =
      trial.use.getTotal() - (options.memoryBudgets.empty()
                                  ? std::numeric_limits<int64_t>::max()
                                  : options.memoryBudgets[device]);
  return trial;
}

FailureOr<Trial> DeviceSearch::squeeze(MemoryLimits limits, int64_t room,
                                       const Trial *rival) {
  limits.liveBytes = room;
  for (int64_t tries = 0, arenaBefore = 0;; ++tries) {
    FailureOr<Trial> trial = plan(limits);
    if (failed(trial) || trial->fits() || tries + 1 == kTriesPerChunkSize ||
        (tries > 1 && trial->use.arena >= arenaBefore) ||
        (rival && !trial->isFasterThan(*rival)))
      return trial;
    arenaBefore = trial->use.arena;
    // Holes and workspaces are not known to recomputation: aim lower by the
    // miss.
    limits.liveBytes = std::max<int64_t>(
        *limits.liveBytes - (trial->excess << tries) - room / 200, 0);
  }
}

FailureOr<Trial> DeviceSearch::insist(FailureOr<Trial> trial) {
  if (failed(trial) || trial->fits() || trial->limits.liveBytes == 0)
    return trial;
  return plan({trial->limits.chunkBytes, 0});
}

FailureOr<Trial> DeviceSearch::relax(Trial best) {
  for (int64_t spare = -best.excess, tries = 0; tries < kTriesPerChunkSize;
       ++tries) {
    if (best.limits.liveBytes.value_or(0) == 0 ||
        (quip::kRecomputedOps.getOr(*best.packed, 0) == 0 &&
         best.use.host.arena == 0) ||
        spare < best.getTemporaries() / kSpareFraction)
      break;
    MemoryLimits limits = best.limits;
    *limits.liveBytes += spare;
    FailureOr<Trial> trial = plan(limits);
    if (failed(trial))
      return failure();
    spare = trial->fits() ? -trial->excess : spare / 2;
    if (trial->fits())
      best = std::move(*trial);
  }
  return best;
}

FailureOr<Trial> DeviceSearch::tryFusingChains(Trial best) {
  if (quip::kRecomputedOps.getOr(*best.packed, 0) == 0)
    return best;
  MemoryLimits limits = best.limits;
  limits.fusesChains = true;
  FailureOr<Trial> trial = plan(limits);
  if (succeeded(trial) && trial->fits())
    trial = relax(std::move(*trial));
  if (failed(trial) || trial->beats(best))
    return trial;
  return best;
}

FailureOr<Trial> DeviceSearch::keepDecoded(Trial best) {
  int64_t spare = -best.excess, arena = best.getTemporaries();
  std::optional<Trial> trading;
  for (int64_t traded = 0, keptBefore = -1; traded < arena;
       traded += arena / kTradedFraction + 1) {
    MemoryLimits limits = best.limits;
    limits.decodedBytes = spare + traded;
    const Trial &rival = trading ? *trading : best;
    FailureOr<Trial> trial = limits.liveBytes
                                 ? squeeze(limits, arena - traded, &rival)
                                 : plan(limits);
    if (succeeded(trial) && !trial->fits() && !limits.liveBytes)
      trial = squeeze(limits, trial->getRoom(), &rival);
    if (failed(trial))
      return failure();
    int64_t kept = quip::kDecodedBytes.getOr(*trial->packed, 0);
    bool gains = trial->beats(rival);
    if (gains && traded == 0)
      best = std::move(*trial);
    else if (gains)
      trading = std::move(*trial);
    if (std::exchange(keptBefore, kept) == kept || (traded > 0 && !gains))
      break;
  }
  if (trading && estimateWork(*trading->packed) <
                     (1 - kLeastTradedGain) * estimateWork(*best.packed))
    return std::move(*trading);
  return best;
}
