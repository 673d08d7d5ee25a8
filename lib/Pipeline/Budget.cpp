//===- Budget.cpp - Fits a step into a memory budget ----------------------===//
//
// Where no limits on the temporaries are enough, the search for them starts
// again with less of the state on the device.
//
//===----------------------------------------------------------------------===//

#include "BudgetSearch.h"
#include "quipc/Analysis/CostModel.h"
#include "quipc/Memory/Lifetimes.h"
#include "quipc/Support/Bytes.h"
#include "quipc/Support/Location.h"
#include "quipc/Support/Names.h"
#include "quipc/Support/Stages.h"

using namespace mlir;
using namespace quipc;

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
