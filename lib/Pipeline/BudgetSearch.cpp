//===- BudgetSearch.cpp - The mildest limits that fit ---------------------===//
//
// Only a packed plan says for certain what a step needs. So this plans trial
// copies of the module, with ever smaller chunks and ever more recomputation.
// Where it can, it leaves the smaller variants out of them.
//
//===----------------------------------------------------------------------===//

#include "BudgetSearch.h"
#include "dialects/Quip/QuantOps.h"
#include "quipc/Support/Stages.h"

using namespace mlir;
using namespace quipc;

/// A chunk of logits may take these fractions of the arena.
static constexpr std::array<int64_t, 3> kChunkFractions = {8, 32, 128};
/// As a last resort a chunk takes this fraction of the unconstrained arena.
static constexpr int64_t kSmallestChunkFraction = 512;

/// How often limits that suit the largest variants are tried on all.
static constexpr int kTriesOnAllVariants = 3;
/// The other variants' graphs take room too, and recomputation adds about this
/// fraction to them.
static constexpr int64_t kGraphGrowthFraction = 16;
/// One of them may need this fraction more of an arena for its holes.
static constexpr int64_t kOtherHolesFraction = 32;

static bool decodes(ModuleOp device) {
  return device.walk([](quip::DecodeOp) { return WalkResult::interrupt(); })
      .wasInterrupted();
}

LogicalResult BudgetSearch::run() {
  int64_t plainExcess = findWorst().excess;
  if (!fits() || (options.keepsDecoded && decodes(prepared))) {
    if (OwningOpRef<ModuleOp> largest = keepLargestVariants(prepared)) {
      FailureOr<bool> hasFollowed = follow(*largest);
      if (succeeded(hasFollowed) && *hasFollowed)
        return success();
      if (failed(hasFollowed) || failed(planPlainly()))
        return failure();
    }
  }
  if (failed(search()))
    return failure();
  // On a GPU, a small step's further kernels take more room than they save.
  return !fits() && plainExcess < findWorst().excess ? planPlainly()
                                                     : success();
}

Trial &BudgetSearch::findWorst() {
  return *std::ranges::max_element(trials, {}, &Trial::excess);
}

LogicalResult BudgetSearch::planPlainly() {
  return planAll({},
                 [](DeviceSearch &search, size_t) { return search.plan({}); });
}

FittedModule BudgetSearch::take() {
  FittedModule fitted;
  for (auto [trial, device] :
       llvm::zip_equal(trials, getDeviceModules(*differentiated))) {
    fitted.limits.push_back(trial.limits);
    takeModule(device, *trial.packed);
  }
  fitted.packed = std::move(differentiated);
  return fitted;
}

FailureOr<bool> BudgetSearch::follow(ModuleOp largest) {
  CompileOptions narrowed = options;
  for (int tries = 0; tries < kTriesOnAllVariants; ++tries) {
    BudgetSearch leader(largest, narrowed, layouts);
    if (failed(leader.planPlainly()))
      return failure();
    if (tries == 0) {
      for (auto [budget, all, own] :
           llvm::zip_equal(narrowed.memoryBudgets, trials, leader.trials)) {
        int64_t others = all.use.graphs - own.use.graphs;
        others += others / kGraphGrowthFraction;
        others +=
            std::max<int64_t>(own.getRoom() - others, 0) / kOtherHolesFraction;
        budget -= others;
        own.excess += others;
      }
    }
    if (failed(leader.search()))
      return failure();
    if (!leader.fits())
      return false;
    if (failed(planAll(leader.trials.front().limits,
                       [&](DeviceSearch &search, size_t device) {
                         return search.plan(leader.trials[device].limits);
                       })))
      return failure();
    if (fits())
      return true;
    for (auto [budget, all, own] :
         llvm::zip_equal(narrowed.memoryBudgets, trials, leader.trials))
      if (!all.fits())
        budget = own.use.getTotal() - (all.excess << tries);
  }
  return false;
}

LogicalResult BudgetSearch::search() {
  if (fits())
    return improve();

  // The last stage has the output head, so the chunks serve its device.
  size_t last = getStageDevices(prepared).back();
  SmallVector<std::optional<int64_t>> rooms;
  for (const Trial &trial : trials)
    rooms.push_back(trial.fits() ? std::nullopt
                                 : std::optional(trial.getRoom()));
  int64_t smallestChunk = trials[last].use.arena / kSmallestChunkFraction;
  for (int64_t fraction : kChunkFractions) {
    if (llvm::any_of(rooms, [](std::optional<int64_t> room) {
          return room && *room <= 0;
        }))
      break;
    MemoryLimits limits;
    if (rooms[last])
      limits.chunkBytes = std::max(*rooms[last] / fraction, smallestChunk);
    if (failed(planAll(limits, [&](DeviceSearch &search, size_t device) {
          FailureOr<Trial> trial = rooms[device]
                                       ? search.squeeze(limits, *rooms[device])
                                       : search.plan(limits);
          return device == last ? std::move(trial)
                                : search.insist(std::move(trial));
        })))
      return failure();
    if (fits())
      return improve();
    if (trials[last].fits())
      break;
  }

  // These limits do not depend on the budget, so a budget of what they need
  // is met.
  if (failed(planAll(
          {smallestChunk, {}}, [&](DeviceSearch &search, size_t device) {
            return search.insist(search.plan(
                {smallestChunk,
                 rooms[device] ? std::optional<int64_t>(0) : std::nullopt}));
          })))
    return failure();
  return fits() ? improve() : success();
}

LogicalResult BudgetSearch::planAll(
    MemoryLimits limits,
    function_ref<FailureOr<Trial>(DeviceSearch &, size_t)> planDevice) {
  searches.clear();
  differentiated = prepared.clone();
  if (failed(runPhases(*differentiated, options, limits, Phase::Differentiate,
                       Phase::Differentiate)))
    return failure();
  trials.clear();
  for (auto [number, device] :
       llvm::enumerate(getDeviceModules(*differentiated))) {
    FailureOr<Trial> trial = planDevice(
        searches.emplace_back(device, number, options, layouts[number]),
        number);
    if (failed(trial))
      return failure();
    trials.push_back(std::move(*trial));
  }
  return success();
}

LogicalResult BudgetSearch::improve() {
  for (auto [search, trial, device] :
       llvm::zip_equal(searches, trials, getDeviceModules(*differentiated))) {
    FailureOr<Trial> best = std::move(trial);
    if (options.keepsDecoded && decodes(device))
      best = search.keepDecoded(std::move(*best));
    if (succeeded(best))
      best = search.relax(std::move(*best));
    if (succeeded(best))
      best = search.tryFusingChains(std::move(*best));
    if (failed(best))
      return failure();
    trial = std::move(*best);
  }
  return success();
}
