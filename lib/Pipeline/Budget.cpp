//===- Budget.cpp - Fits a step into a memory budget ----------------------===//
//
// Only a packed plan says for certain what a step needs. So this plans trial
// copies of the module, with ever smaller chunks of logits and ever more
// recomputation. Where it can, it leaves the smaller variants out of them.
// If that is not enough, it starts again with less of the state on the device.
//
//===----------------------------------------------------------------------===//

#include "Phases.h"
#include "Plan.h"
#include "dialects/Quip/QuantOps.h"
#include "quipc/Analysis/CostModel.h"
#include "quipc/Memory/Lifetimes.h"
#include "quipc/Support/Bytes.h"
#include "quipc/Support/Location.h"
#include "quipc/Support/Names.h"
#include "quipc/Support/WeightsPhases.h"

using namespace mlir;
using namespace quipc;

/// A chunk of logits may take these fractions of the arena.
static constexpr std::array<int64_t, 3> kChunkFractions = {8, 32, 128};
static constexpr int kTriesPerChunkSize = 4;
/// As a last resort a chunk takes this fraction of the unconstrained arena.
static constexpr int64_t kSmallestChunkFraction = 512;
/// Less spare room than this fraction of the arena is not worth another plan.
static constexpr int64_t kSpareFraction = 100;
/// Decoded weights take the arena's room in steps of this fraction of it.
static constexpr int64_t kTradedFraction = 6;

/// How often limits that suit the largest variants are tried on all.
static constexpr int kTriesOnAllVariants = 3;
/// The other variants' graphs take room too, and recomputation adds about this
/// fraction to them.
static constexpr int64_t kGraphGrowthFraction = 16;
/// One of them may need this fraction more of an arena for its holes.
static constexpr int64_t kOtherHolesFraction = 32;

/// State that leaves the device makes room for this fraction of the
/// unconstrained arena, beyond what is missing.
static constexpr int64_t kComfortFraction = 8;
/// With fewer bytes for each command, the graph's nodes for copies would take
/// much of the room that they make.
static constexpr int64_t kWorthCopying = 1 << 20;
/// As a share of a step's time.
static constexpr double kLongWait = 0.1;

/// Leaves a little room for the programs that are added later, such as
/// evaluation.
static int64_t roundUpBudget(const MemoryUse &use) {
  int64_t bytes = use.getTotal() + use.graphs;
  return static_cast<int64_t>(llvm::alignTo(bytes + bytes / 1000 + 4096, 4096));
}

/// Gives its module path.
static StringRef findLargestTemporary(ModuleOp planned) {
  qexec::BufferOp largest;
  planned.walk([&](qexec::BufferOp buffer) {
    if (buffer.getSegment() == qexec::kArenaSegment &&
        (!largest || buffer.getBytes() > largest.getBytes()))
      largest = buffer;
  });
  return largest ? getModulePath(largest.getLoc()) : "";
}

LogicalResult quipc::refuseBudget(const Attempt &attempt,
                                  const CompileOptions &options) {
  ModuleOp planned = *attempt.worst;
  size_t device = attempt.device;
  MemoryUse use = measureMemory(planned, options);
  int64_t least = roundUpBudget(use);
  InFlightDiagnostic error = emitError(UnknownLoc::get(planned.getContext()));
  error << "the step does not fit in "
        << describeBytes(options.memoryBudgets[device]);
  if (options.devices > 1)
    error << " on device " << device;
  error << ": the least that would do is " << least << " bytes ("
        << describeBytes(least)
        << "). With all the recomputation that helps, the room goes to";
  std::array<std::pair<int64_t, StringRef>, 9> parts = {
      {{use.frozen, "frozen tensors"},
       {use.parameters, "trainable weights"},
       {use.gradients, "gradients"},
       {use.optimizer, "optimizer state"},
       {use.derived, "tensors derived from frozen ones"},
       {use.inputs, "inputs"},
       {use.links, "values on their way to other devices"},
       {use.overhead, "the GPU's code, graphs and libraries"},
       {use.arena, "activations, which shrink with more micro-batches"}}};
  llvm::sort(parts, std::greater());
  for (auto [bytes, what] : parts)
    if (bytes * 200 >= least)
      error << "\n  " << describeBytes(bytes) << ": " << what;
  if (StringRef path = findLargestTemporary(planned); !path.empty())
    error << "\nThe largest activation is in " << path;
  if (use.host.getTotal() > 0)
    error << "\nAnother " << describeBytes(use.host.getTotal())
          << " lie on the host, whose budget is "
          << describeBytes(options.hostBudget / options.devices);
  Builder builder(planned);
  error.getUnderlyingDiagnostic()->getMetadata().emplace_back(
      builder.getDictionaryAttr(builder.getNamedAttr(
          "least_bytes", builder.getI64IntegerAttr(least))));
  return error;
}

namespace {
struct Trial {
  bool fits() const { return excess <= 0; }
  bool beats(const Trial &other) const {
    return fits() && estimateWork(*packed) < estimateWork(*other.packed);
  }
  /// What the temporaries take, and what the budget leaves for them.
  int64_t getTemporaries() const {
    return use.arena + quip::kBorrowedBytes.getOr(*packed, 0);
  }
  int64_t getRoom() const { return getTemporaries() - excess; }
  /// What would be too much even without an arena.
  int64_t getFixedExcess() const { return excess - use.arena; }

  MemoryLimits limits;
  OwningOpRef<ModuleOp> packed;
  MemoryUse use;
  int64_t excess = 0;
  Movable movable = {};
};

/// Plans one device's differentiated module.
class DeviceSearch {
public:
  DeviceSearch(ModuleOp differentiated, size_t device,
               const CompileOptions &options, StateLayout layout)
      : differentiated(differentiated), device(device), options(options),
        layout(layout) {}

  FailureOr<Trial> plan(MemoryLimits limits) {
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
    limits.parkedBytes = hostBudget;
    for (quip::StateOp state : optimized->getOps<quip::StateOp>())
      limits.parkedBytes -=
          state.getOnHost() ? quip::bytesOf(state.getType()) : 0;
    // The host's arena may have holes too.
    for (int tries = 1;; ++tries) {
      if (limits.parkedBytes < 0 || tries == kTriesPerChunkSize)
        limits.parkedBytes = 0;
      FailureOr<Trial> trial = packPromptly(limits);
      if (failed(trial) || trial->use.host.arena == 0 ||
          trial->use.host.getTotal() <= hostBudget)
        return trial;
      limits.parkedBytes -= (trial->use.host.getTotal() - hostBudget) << tries;
    }
  }

  /// Weight gradients wait only if that takes memory which is to spare.
  FailureOr<Trial> packPromptly(MemoryLimits limits) {
    OwningOpRef<ModuleOp> prompt = optimized->clone();
    if (dropWeightsPhases(*prompt) && !limits.liveBytes) {
      FailureOr<Trial> trial = pack(optimized->clone(), limits);
      if (failed(trial) || trial->fits())
        return trial;
    }
    return pack(std::move(prompt), limits);
  }

  FailureOr<Trial> pack(OwningOpRef<ModuleOp> module, MemoryLimits limits) {
    Trial trial = {limits, std::move(module), {}};
    if (failed(runPhases(*trial.packed, options, limits, Phase::Fuse,
                         Phase::Pack)))
      return failure();
    quip::kStateLayout.set(
        *trial.packed, Builder(differentiated).getStringAttr(layout.print()));
    trial.movable = movable;
    trial.use = measureMemory(*trial.packed, options);
    trial.excess =
        trial.use.getTotal() - (options.memoryBudgets.empty()
                                    ? std::numeric_limits<int64_t>::max()
                                    : options.memoryBudgets[device]);
    return trial;
  }

  /// Recomputes ever more, until the arena fits in `room` or stops shrinking.
  FailureOr<Trial> squeeze(MemoryLimits limits, int64_t room) {
    limits.liveBytes = room;
    for (int64_t tries = 0, arenaBefore = 0;; ++tries) {
      FailureOr<Trial> trial = plan(limits);
      if (failed(trial) || trial->fits() || tries + 1 == kTriesPerChunkSize ||
          (tries > 1 && trial->use.arena >= arenaBefore))
        return trial;
      arenaBefore = trial->use.arena;
      // Holes and workspaces are not known to recomputation: aim lower by the
      // miss.
      limits.liveBytes = std::max<int64_t>(
          *limits.liveBytes - (trial->excess << tries) - room / 200, 0);
    }
  }

  /// Recomputes all that helps, if `trial` does not fit.
  FailureOr<Trial> insist(FailureOr<Trial> trial) {
    if (failed(trial) || trial->fits() || trial->limits.liveBytes == 0)
      return trial;
    return plan({trial->limits.chunkBytes, 0});
  }

  /// Recomputation aims at an estimate, and may leave room that it can give
  /// back.
  FailureOr<Trial> relax(Trial best) {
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

  /// Only fusion shows whether a residual sum can be computed inside each of
  /// its readers.
  FailureOr<Trial> tryFusingChains(Trial best) {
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

  /// Gives decoded weights the spare room, and then more of the arena's for as
  /// long as they save more time than the recomputation costs.
  FailureOr<Trial> keepDecoded(Trial best) {
    int64_t spare = -best.excess, arena = best.getTemporaries();
    for (int64_t traded = 0, keptBefore = -1; traded < arena;
         traded += arena / kTradedFraction + 1) {
      MemoryLimits limits = best.limits;
      limits.decodedBytes = spare + traded;
      FailureOr<Trial> trial =
          limits.liveBytes ? squeeze(limits, arena - traded) : plan(limits);
      if (succeeded(trial) && !trial->fits() && !limits.liveBytes)
        trial = squeeze(limits, trial->getRoom());
      if (failed(trial))
        return failure();
      int64_t kept = quip::kDecodedBytes.getOr(*trial->packed, 0);
      bool gains = trial->beats(best);
      if (gains)
        best = std::move(*trial);
      if (std::exchange(keptBefore, kept) == kept || (traded > 0 && !gains))
        break;
    }
    return best;
  }

private:
  ModuleOp differentiated;
  size_t device;
  const CompileOptions &options;
  StateLayout layout;
  OwningOpRef<ModuleOp> optimized;
  int64_t optimizedFor = 0;
  Movable movable;
};

/// Plans all devices, with one layout of the state for each.
class BudgetSearch {
public:
  BudgetSearch(ModuleOp prepared, const CompileOptions &options,
               ArrayRef<StateLayout> layouts)
      : layouts(layouts), prepared(prepared), options(options) {}

  /// From the plain trials, to the best that fit or else the smallest.
  LogicalResult run() {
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

  Trial &findWorst() {
    return *std::ranges::max_element(trials, {}, &Trial::excess);
  }

  LogicalResult planPlainly() {
    return planAll(
        {}, [](DeviceSearch &search, size_t) { return search.plan({}); });
  }

  bool fits() const { return llvm::all_of(trials, std::mem_fn(&Trial::fits)); }

  FittedModule take() {
    FittedModule fitted;
    for (auto [trial, device] :
         llvm::zip_equal(trials, getDeviceModules(*differentiated))) {
      fitted.limits.push_back(trial.limits);
      takeModule(device, *trial.packed);
    }
    fitted.packed = std::move(differentiated);
    return fitted;
  }

  SmallVector<StateLayout> layouts;
  SmallVector<Trial> trials;

private:
  /// From the plain trials, to a set with the limits that a search finds for
  /// the `largest` variants alone. Tells whether that fits.
  FailureOr<bool> follow(ModuleOp largest) {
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
          others += std::max<int64_t>(own.getRoom() - others, 0) /
                    kOtherHolesFraction;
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

  /// The same as `run`, with all variants.
  LogicalResult search() {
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
            FailureOr<Trial> trial =
                rooms[device] ? search.squeeze(limits, *rooms[device])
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

  LogicalResult
  planAll(MemoryLimits limits,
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

  LogicalResult improve() {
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

  static bool decodes(ModuleOp device) {
    return device.walk([](quip::DecodeOp) { return WalkResult::interrupt(); })
        .wasInterrupted();
  }

  ModuleOp prepared;
  const CompileOptions &options;
  OwningOpRef<ModuleOp> differentiated;
  std::vector<DeviceSearch> searches;
};

/// Takes state off the devices, until a search succeeds.
class LayoutSearch {
public:
  LayoutSearch(ModuleOp prepared, CompileOptions options)
      : prepared(prepared), options(std::move(options)) {}

  FailureOr<Attempt> run(Effort effort) {
    SmallVector<StateLayout> first(options.devices);
    if (failed(readLayouts(first)) || failed(begin(first)))
      return failure();
    int64_t firstExcess = search->findWorst().excess;
    if (effort != Effort::Full &&
        llvm::any_of(search->trials, [&](const Trial &trial) {
          return !trial.fits() &&
                 (effort == Effort::None || trial.getRoom() <= 0);
        }))
      return giveUp();
    if (!search->fits() && options.hostBudget > 0 && isTiny()) {
      options.hostBudget = 0;
      if (failed(begin(first)))
        return failure();
    }
    // These cost less than any recomputation.
    if (failed(tighten([](const Trial &trial, size_t) {
          return trial.limits.state.tighten({.idle = trial.movable.idle},
                                            trial.excess);
        })))
      return failure();

    for (bool isFirst = true;; isFirst = false) {
      bool isHopeless = llvm::any_of(search->trials, [&](const Trial &trial) {
        return trial.getFixedExcess() >= 0 && canTighten(trial);
      });
      if (!isHopeless && failed(search->run()))
        return failure();
      if (search->fits()) {
        if (failed(speedUp()))
          return failure();
        return Attempt{search->take()};
      }
      if (llvm::none_of(search->trials,
                        [&](const Trial &trial) { return canTighten(trial); }))
        break;
      // The last layout does not depend on the budget, so a budget of what it
      // needs is met.
      if (failed(tighten([&](const Trial &trial, size_t device) {
            StateLayout layout = trial.limits.state;
            int64_t missing =
                        isHopeless ? trial.getFixedExcess() : trial.excess,
                    comfort = plain[device].temporaries / kComfortFraction;
            return isFirst ? layout.tighten(trial.movable,
                                            missing + (comfort << isHopeless))
                           : layout.exhaust(trial.movable);
          })))
        return failure();
    }
    if (firstExcess < search->findWorst().excess && failed(begin(first)))
      return failure();
    return giveUp();
  }

private:
  Attempt giveUp() {
    Trial &worst = search->findWorst();
    return {std::nullopt, std::move(worst.packed),
            static_cast<size_t>(&worst - search->trials.begin()), worst.excess};
  }

  LogicalResult readLayouts(MutableArrayRef<StateLayout> layouts) const {
    for (auto [layout, text] : llvm::zip(layouts, options.stateLayouts)) {
      std::optional<StateLayout> parsed = StateLayout::parse(text);
      if (!parsed || options.stateLayouts.size() != layouts.size())
        return emitError(UnknownLoc::get(prepared->getContext()),
                         "--state-layout needs each device's state_layout "
                         "from an earlier plan");
      layout = *parsed;
    }
    return success();
  }

  LogicalResult begin(ArrayRef<StateLayout> layouts) {
    search = std::make_unique<BudgetSearch>(prepared, options, layouts);
    if (failed(search->planPlainly()))
      return failure();
    plain = llvm::map_to_vector(search->trials, [](const Trial &trial) {
      return Plain{trial.getTemporaries(), estimateWork(*trial.packed)};
    });
    return success();
  }

  bool isTiny() const {
    return llvm::all_of(search->trials, [](const Trial &trial) {
      auto commands =
          llvm::range_size(trial.packed.get()
                               .lookupSymbol<func::FuncOp>(kStepProgram)
                               .getOps<qexec::CommandOpInterface>());
      return trial.use.overhead > 0 && trial.use.host.getTotal() == 0 &&
             std::cmp_less(trial.use.getTotal() - trial.use.overhead,
                           commands * kWorthCopying);
    });
  }

  bool canTighten(const Trial &trial) const {
    return !trial.fits() && options.stateLayouts.empty() &&
           trial.limits.state.exhaust(trial.movable) != trial.limits.state;
  }

  /// Begins anew, if the devices that do not fit get other layouts.
  LogicalResult
  tighten(function_ref<StateLayout(const Trial &, size_t device)> choose) {
    SmallVector<StateLayout> layouts = search->layouts;
    for (auto [device, trial] : llvm::enumerate(search->trials))
      if (canTighten(trial))
        layouts[device] = choose(trial, device);
    return layouts == search->layouts ? success() : begin(layouts);
  }

  /// The arena may make better use of memory than the state does, above all
  /// where many micro-batches share one update.
  LogicalResult speedUp() {
    if (!options.stateLayouts.empty())
      return success();
    SmallVector<StateLayout> layouts = search->layouts;
    for (auto [layout, trial, own] :
         llvm::zip_equal(layouts, search->trials, plain)) {
      if (!trial.limits.liveBytes)
        continue;
      CostModel costs(*trial.packed);
      double lost = estimateWork(*trial.packed) - own.work;
      int64_t wanted = own.temporaries - trial.getTemporaries(),
              worthwhile = trial.getTemporaries() / 4,
              passes = quip::kMicroBatches.getOr(*trial.packed, 1);
      Movable cheap;
      // A copy is made twice, from twice its bytes.
      if (trial.movable.copies > worthwhile &&
          costs.move(6 * passes * trial.movable.copies) < lost)
        cheap.copies = trial.movable.copies;
      if (trial.movable.optimizer > worthwhile &&
          2 * costs.copyOverHostLink(
                  std::min(wanted, trial.movable.optimizer)) <
              lost)
        cheap.optimizer = trial.movable.optimizer;
      layout = layout.tighten(cheap, wanted);
    }
    if (layouts == search->layouts)
      return success();
    std::unique_ptr<BudgetSearch> before = std::move(search);
    if (failed(begin(layouts)) || failed(search->run()))
      return failure();
    auto addUpWork = [](const BudgetSearch &own) {
      return llvm::sum_of(llvm::map_range(own.trials, [](const Trial &trial) {
        return estimateWork(*trial.packed);
      }));
    };
    if (!search->fits() || addUpWork(*search) >= addUpWork(*before))
      search = std::move(before);
    return success();
  }

  /// A device's trial without limits, in the present layout.
  struct Plain {
    int64_t temporaries;
    double work;
  };

  ModuleOp prepared;
  CompileOptions options;
  std::unique_ptr<BudgetSearch> search;
  SmallVector<Plain> plain;
};
} // namespace

static bool waitsLong(ModuleOp device) {
  double stall = 0;
  device.lookupSymbol(kStepProgram)->walk([&](qexec::HostCopyOp copy) {
    stall += static_cast<double>(copy.getStall());
  });
  return stall > kLongWait * estimateWork(device);
}

FailureOr<Attempt> quipc::attemptBudget(ModuleOp module,
                                        const CompileOptions &options,
                                        Effort effort) {
  FailureOr<Attempt> attempt = LayoutSearch(module, options).run(effort);
  if (failed(attempt) || !attempt->fitted || options.waitsForCopies ||
      !options.stateLayouts.empty() ||
      llvm::none_of(getDeviceModules(*attempt->fitted->packed), waitsLong))
    return attempt;
  CompileOptions withoutHost = options;
  withoutHost.hostBudget = 0;
  return LayoutSearch(module, withoutHost).run(effort);
}
