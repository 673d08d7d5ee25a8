//===- Balance.cpp - Chooses where stages begin ---------------------------===//

#include "Balance.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;
using Unit = ForwardPass::Unit;

/// A weight, its 16-bit copy, its gradient and two moments.
static constexpr int64_t kBytesPerTrainedElement = 18;
/// Recomputation can get down to about this share of the activations, and then
/// adds this share to the time.
static constexpr double kLeastKept = 0.05, kMostRecomputing = 0.35;
/// Each further share of its budget that a stage needs multiplies its time by
/// this, so that memory decides wherever it is short.
static constexpr double kOverBudget = 1000;
/// A cut inside one module counts as this many cuts between modules.
static constexpr double kInsideModule = 8;
/// Transfers overlap other work, so only this share of their time counts.
static constexpr double kExposedTransfer = 0.25;

namespace {
/// Units that start on one device, and the devices that share them.
struct Run {
  size_t begin, end;
  /// The first unit that may leave the first device.
  size_t firstFree;
  SmallVector<int64_t> devices;

  int64_t getRoom() const {
    return static_cast<int64_t>(end - firstFree + 1 - devices.size());
  }
};

class Balancer {
public:
  Balancer(ArrayRef<Unit> units, const Machine &machine)
      : units(units), machine(machine) {
    DenseSet<std::pair<StateOp, StringRef>> counted;
    for (const Unit &unit : units) {
      Totals next = totals.back();
      next.time += unit.time;
      next.savedBytes += static_cast<double>(unit.savedBytes);
      for (StateOp weight : unit.weights) {
        if (!counted.insert({weight, unit.path}).second)
          continue;
        bool trains = weight.getRole() == Role::Parameter;
        int64_t bytes =
            trains ? kBytesPerTrainedElement * weight.getType().getNumElements()
                   : bytesOf(weight.getType());
        next.fixedBytes += static_cast<double>(bytes);
        if (trains) // The update reads and writes them all, once a step.
          next.time += 2 * machine.costs.move(bytes) /
                       static_cast<double>(machine.microBatches);
      }
      totals.push_back(next);
    }
  }

  /// `later` stages follow the run.
  void cut(const Run &run, size_t later, SmallVectorImpl<Stage> &stages) const {
    struct Choice {
      double cost = std::numeric_limits<double>::infinity();
      size_t begin = 0;
    };
    // The best way for the first devices to take the units up to each end.
    size_t count = run.devices.size();
    std::vector best(count + 1, std::vector<Choice>(run.end + 1));
    best[0][run.begin].cost = 0;
    for (auto [stage, device] : llvm::enumerate(run.devices)) {
      int64_t inFlight = std::min(static_cast<int64_t>(later + count - stage),
                                  machine.microBatches);
      for (size_t begin = run.begin; begin < run.end; ++begin) {
        if (std::isinf(best[stage][begin].cost))
          continue;
        for (size_t end = stage + 1 == count
                              ? run.end
                              : std::max(begin + 1, run.firstFree);
             end <= run.end; ++end) {
          // A high power lets the slowest stage rule, and still evens the
          // others.
          double time = estimate(begin, end, device, inFlight),
                 cost = best[stage][begin].cost + time * time * time * time;
          if (cost < best[stage + 1][end].cost)
            best[stage + 1][end] = {cost, begin};
        }
      }
    }

    size_t first = stages.size(), end = run.end;
    stages.resize(first + count);
    for (size_t stage = count; stage-- > 0;) {
      end = best[stage + 1][end].begin;
      stages[first + stage] = {end, run.devices[stage]};
    }
  }

private:
  /// Two slots for what crosses the cut before `unit`.
  double getSlotBytes(size_t unit) const {
    return unit < units.size()
               ? 2 * units[unit].crossingTime * CostModel::kLinkBytesPerNs
               : 0;
  }

  double estimateCut(size_t unit) const {
    if (unit == 0 || unit == units.size())
      return 0;
    return kExposedTransfer * units[unit].crossingTime *
           (units[unit].path == units[unit - 1].path ? kInsideModule : 1);
  }

  double estimate(size_t begin, size_t end, int64_t device,
                  int64_t inFlight) const {
    double time = totals[end].time - totals[begin].time + estimateCut(begin) +
                  estimateCut(end);
    if (machine.budgets.empty())
      return time;
    auto budget = static_cast<double>(machine.budgets[device]);
    double saved = static_cast<double>(inFlight) *
                   (totals[end].savedBytes - totals[begin].savedBytes),
           excess = totals[end].fixedBytes - totals[begin].fixedBytes +
                    getSlotBytes(begin) + getSlotBytes(end) + saved - budget;
    if (excess <= 0)
      return time;
    double forgotten = std::min(excess, (1 - kLeastKept) * saved);
    return time * (1 + kMostRecomputing * forgotten / (saved + 1) +
                   kOverBudget * (excess - forgotten) / budget);
  }

  struct Totals {
    double time = 0, fixedBytes = 0, savedBytes = 0;
  };

  ArrayRef<Unit> units;
  const Machine &machine;
  /// Of the units before each.
  std::vector<Totals> totals = {{}};
};
} // namespace

static SmallVector<Run> findRuns(ArrayRef<Unit> units) {
  SmallVector<Run> runs;
  for (auto [number, unit] : llvm::enumerate(units)) {
    if (number == 0 || (unit.pin && unit.pin != units[number - 1].pin))
      runs.push_back({number, number, number + 1, {unit.pin.value_or(0)}});
    runs.back().end = number + 1;
    if (unit.pin)
      runs.back().firstFree = number + 1;
  }
  return runs;
}

FailureOr<SmallVector<Stage>> quipc::balanceStages(ArrayRef<Unit> units,
                                                   const Machine &machine,
                                                   Location location) {
  SmallVector<Run> runs = findRuns(units);
  size_t count = runs.size();
  for (int64_t device : llvm::seq(machine.devices)) {
    Run *chosen = nullptr;
    bool isNamed = false;
    for (Run &run : runs) {
      isNamed |= run.devices.front() == device;
      if (run.devices.back() < device && run.getRoom() > 0 &&
          (!chosen || std::pair(run.devices.back(), run.getRoom()) >
                          std::pair(chosen->devices.back(), chosen->getRoom())))
        chosen = &run;
    }
    if (isNamed)
      continue;
    if (!chosen && llvm::any_of(units, [](const Unit &unit) {
          return unit.pin.has_value();
        }))
      return emitError(location) << "the placement leaves device " << device
                                 << " with nothing to run";
    if (!chosen)
      return emitError(location)
             << "the model cannot be cut into " << machine.devices
             << " stages: the number of its ops that use weights is "
             << units.size();
    chosen->devices.push_back(device);
    ++count;
  }

  Balancer balancer(units, machine);
  SmallVector<Stage> stages;
  for (const Run &run : runs)
    balancer.cut(run, count - stages.size() - run.devices.size(), stages);
  stages.erase(llvm::unique(stages,
                            [](Stage one, Stage next) {
                              return one.device == next.device;
                            }),
               stages.end());
  return stages;
}
