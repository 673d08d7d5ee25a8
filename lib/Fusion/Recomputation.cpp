//===- Recomputation.cpp - Trades time for memory -------------------------===//
//
// The only decision is "forget this value before that step". Whoever needs a
// forgotten value computes it again, from whatever is at hand by then. Each
// round plays the schedule through, finds its peak, and forgets there the
// values that free the most bytes for the least time.
//
// That is short-sighted about a chain such as a residual stream. Each link is
// cheap to forget, but once all are, every term of the sum has to stay. So the
// search also runs with every few links kept, and the best plan wins.
//
// Once nothing cheap is left to forget, the dearest values get the link to the
// host, as far as their copies fit beside the kernels. After that, parking a
// value costs the time of its copies, and competes with forgetting it.
//
//===----------------------------------------------------------------------===//

#include "HostLink.h"
#include "mlir/IR/Threading.h"
#include "quipc/Support/Spreading.h"
#include "llvm/ADT/DenseSet.h"
#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/Sequence.h"
#include "llvm/ADT/SetVector.h"
#include "llvm/Support/MathExtras.h"

using namespace llvm;
using namespace quipc;
using namespace quipc::recomputation;

/// Recomputation may make a step take this many times as long, and no more.
static constexpr double kMostSlowdown = 2;
/// A value that takes more tasks than this to compute again is kept.
static constexpr size_t kMostTasks = 64;
/// An input of at most this fraction of a value's size is kept in its stead.
static constexpr int64_t kSmallInput = 8;
/// Rounds without a lower peak before giving up: equal peaks fall one at a
/// time.
static constexpr unsigned kPatience = 300;
/// A plan that is no slower than this leaves nothing to gain from checkpoints.
static constexpr double kSmallSlowdown = 1.03;
static constexpr std::array<unsigned, 3> kCheckpointSpacings = {2, 4, 8};
static constexpr std::array<unsigned, 4> kFusedSpacings = {2, 3, 4, 5};
/// Inside its reader, a link only has to read its new term.
static constexpr double kFusedShare = 0.2;

namespace {
/// A way to free a value's memory at the peak.
struct Candidate {
  double getMerit() const { return static_cast<double>(gain) / time; }

  /// The value, and the inputs that would otherwise be kept in its stead.
  SmallSetVector<unsigned, 4> forgotten;
  /// What it is then computed from.
  SmallSetVector<unsigned, 4> sources;
  int64_t gain = 0;
  double time = 0;
  /// If present, the kernels wait for its copies instead.
  std::optional<Parking> parking;
  int64_t hostBytes = 0;
};

class PeakRelief {
public:
  PeakRelief(const Problem &problem, const Playback &playback, unsigned event)
      : problem(problem), playback(playback), event(event),
        step(playback.events[event].step), end(event) {
    DenseSet<unsigned> neededNow;
    for (; end < playback.events.size() && playback.events[end].step == step;
         ++end)
      neededNow.insert_range(playback.getReads(end));
    DenseMap<unsigned, const Absence *> absences;
    for (const Absence &absence : playback.absences)
      if (absence.previousUse < event && event <= absence.nextUse)
        absences[absence.instance] = &absence;
    for (auto [number, instance] : enumerate(playback.instances)) {
      if (instance.born >= event || instance.lastUse < end)
        continue;
      const Absence *absence = absences.lookup(number);
      if (neededNow.contains(number) || (absence && absence->covers(event)))
        continue;
      size_t before = candidates.size();
      consider(instance.value);
      if (absence)
        considerHurrying(*absence);
      else if (problem.host.bytes > 0)
        idle.push_back({static_cast<unsigned>(number),
                        candidates.size() == before
                            ? kInfinity
                            : 1 / candidates.back().getMerit()});
    }
    dropSmall(idle, problem, playback);
    for (IdleValue value : idle)
      considerParking(playback.instances[value.instance].value);
  }

  bool hasCheapCandidate() const {
    return any_of(candidates, [&](const Candidate &candidate) {
      return !candidate.parking &&
             candidate.getMerit() * problem.host.cheapTimePerByte > 1;
    });
  }

  /// Takes the best candidate and its likes in other layers, until `bytes` are
  /// free. Tells whether there was one.
  bool choose(int64_t bytes, Decisions &decisions) {
    std::vector<const Candidate *> best = listBest();
    // What stays should keep the link equally busy in all layers.
    if (!decisions.parkings.empty() && !best.empty() && !best.front()->parking)
      spreadEvenly(MutableArrayRef(best));
    DenseSet<unsigned> forgotten, sources;
    int64_t hostRoom = problem.host.bytes - playback.hostPeak;
    for (const Candidate &candidate : make_pointee_range(best)) {
      if (bytes <= 0)
        break;
      // Its cost was worked out with its sources kept.
      if (sources.contains(candidate.forgotten[0]) ||
          (candidate.parking && candidate.hostBytes > hostRoom &&
           candidate.hostBytes > 0) ||
          any_of(candidate.sources,
                 [&](unsigned source) { return forgotten.contains(source); }))
        continue;
      bytes -= candidate.gain;
      if (candidate.parking) {
        decisions.parkings.push_back(*candidate.parking);
        decisions.stall += candidate.time;
        hostRoom -= candidate.hostBytes;
        continue;
      }
      sources.insert_range(candidate.sources);
      forgotten.insert_range(candidate.forgotten);
      for (unsigned value : candidate.forgotten)
        decisions.forgettings.push_back({step + 1, value});
    }
    return !best.empty();
  }

  /// The values at the peak that could wait on the host, and do not yet.
  std::vector<IdleValue> idle;

private:
  std::vector<const Candidate *> listBest() const {
    double most = 0;
    for (const Candidate &candidate : candidates)
      most = std::max(most, candidate.getMerit());
    std::vector<const Candidate *> best;
    for (const Candidate &candidate : candidates)
      if (candidate.getMerit() >= 0.99 * most)
        best.push_back(&candidate);
    llvm::sort(best, [](const Candidate *lhs, const Candidate *rhs) {
      return std::tuple(-lhs->getMerit(), lhs->forgotten[0], !lhs->parking) <
             std::tuple(-rhs->getMerit(), rhs->forgotten[0], !rhs->parking);
    });
    return best;
  }

  bool canForget(unsigned value) const {
    return problem.values[value].bytes > 0 &&
           problem.tasks[problem.values[value].task].canRepeat;
  }

  Candidate &addParking(Parking parking, double copies) {
    Candidate &candidate = candidates.emplace_back();
    candidate.forgotten.insert(parking.value);
    candidate.gain = problem.values[parking.value].bytes;
    candidate.time = copies * problem.host.getCopyTime(candidate.gain);
    candidate.parking = parking;
    return candidate;
  }

  void considerParking(unsigned value) {
    int64_t bytes = problem.values[value].bytes * problem.inFlight;
    if (bytes <= problem.host.bytes - playback.hostPeak)
      addParking({step, value, 0, 0}, 2).hostBytes = bytes;
  }

  /// For a value whose copy is under way at the peak.
  void considerHurrying(const Absence &absence) {
    if (absence.lag > 0 || absence.lead > 0)
      addParking({step, playback.instances[absence.instance].value,
                  event < absence.first ? 0 : absence.lag,
                  event < absence.end ? absence.lead : 0},
                 1);
  }

  void consider(unsigned value) {
    if (!canForget(value))
      return;
    Candidate candidate;
    int64_t bytes = candidate.gain = problem.values[value].bytes;
    candidate.forgotten.insert(value);
    SmallSetVector<unsigned, 4> tasks;
    tasks.insert(problem.values[value].task);
    for (size_t next = 0; next < tasks.size(); ++next) {
      if (next == kMostTasks)
        return;
      candidate.time += problem.tasks[tasks[next]].time;
      for (unsigned input : problem.tasks[tasks[next]].inputs) {
        const Instance *present = &playback.instances[playback.latest[input]];
        bool isRepeatedAnyway = present->born >= end;
        while (present->born >= end)
          present = &playback.instances[present->earlier];
        int64_t inputBytes = problem.values[input].bytes;
        bool isLive = present->lastUse >= end,
             isAtHand = present->forgotten > step + 1;
        if (isLive || !canForget(input) ||
            (isAtHand && !isRepeatedAnyway &&
             inputBytes * kSmallInput <= bytes)) {
          if (candidate.sources.insert(input) && !isLive)
            candidate.gain -= inputBytes;
        } else if (candidate.forgotten.insert(input) && !isRepeatedAnyway) {
          tasks.insert(problem.values[input].task);
        }
      }
    }
    if (candidate.gain > 0)
      candidates.push_back(std::move(candidate));
  }

  const Problem &problem;
  const Playback &playback;
  /// The peak, its step, and the first event after that.
  unsigned event, step, end;
  std::vector<Candidate> candidates;
};

struct Plan : RecomputationPlan {
  int64_t peak;
  double slowdown;
};
} // namespace

/// Makes every `spacing`th link of each chain of equally large values stay.
/// With `fuses`, the links between are fleeting.
static Problem withCheckpoints(Problem problem, unsigned spacing, bool fuses) {
  size_t count = problem.values.size();
  std::vector<unsigned> previous(count, kNever), before(count), after(count);
  for (auto [number, value] : enumerate(problem.values)) {
    const Problem::Task &task = problem.tasks[value.task];
    for (unsigned input : task.inputs)
      if (task.worksInPlace && problem.values[input].bytes == value.bytes &&
          before[input] >= before[number]) {
        previous[number] = input;
        before[number] = before[input] + 1;
      }
  }
  for (size_t number : reverse(seq(count))) {
    if (previous[number] == kNever)
      continue;
    after[previous[number]] =
        std::max(after[previous[number]], after[number] + 1);
    Problem::Task &task = problem.tasks[problem.values[number].task];
    if (before[number] % spacing == 0 && after[number] >= spacing) {
      task.canRepeat = false;
    } else if (fuses && before[number] + after[number] >= 2 * spacing) {
      task.isFleeting = true;
      task.time *= kFusedShare;
    }
  }
  return problem;
}

static Plan relievePeaks(const Problem &problem, int64_t limit) {
  Decisions decisions;
  Playback plain(problem, decisions);
  Plan best{{plain.repeats, false}, plain.peak, 1};
  bool isLinkIdle = problem.host.bytes > 0;
  for (unsigned idle = 0; best.peak > limit && idle < kPatience; ++idle) {
    Playback playback(problem, decisions);
    if (playback.time > kMostSlowdown * plain.time)
      break;
    if (playback.peak < best.peak) {
      best = {{playback.repeats, !decisions.parkings.empty()},
              playback.peak,
              (playback.time + decisions.stall) / plain.time};
      idle = 0;
    }
    auto relieve = [&](Playback::Crowding crowding) {
      PeakRelief relief(problem, playback, crowding.event);
      if (isLinkIdle && !relief.hasCheapCandidate()) {
        isLinkIdle = false;
        decisions.parkings =
            fillHostLink(problem, playback, crowding.event, relief.idle, limit);
        return true;
      }
      return relief.choose(
          divideCeilSigned(playback.peak - limit, crowding.copies), decisions);
    };
    if (none_of(playback.crowdings, relieve))
      break;
  }
  best.parks |= best.peak > limit && problem.host.bytes > 0;
  return best;
}

RecomputationPlan quipc::planRecomputation(mlir::MLIRContext *context,
                                           const Problem &problem,
                                           int64_t limit, bool fusesChains) {
  std::vector<Plan> plans;
  auto trySpacings = [&](ArrayRef<unsigned> spacings) {
    size_t first = plans.size();
    plans.resize(first + spacings.size());
    mlir::parallelFor(context, 0, spacings.size(), [&](size_t number) {
      plans[first + number] = relievePeaks(
          withCheckpoints(problem, spacings[number], fusesChains), limit);
    });
  };
  if (fusesChains) {
    trySpacings(kFusedSpacings);
  } else {
    plans.push_back(relievePeaks(problem, limit));
    if (plans[0].peak > limit || plans[0].slowdown > kSmallSlowdown)
      trySpacings(kCheckpointSpacings);
  }
  return *min_element(plans, [&](const Plan &lhs, const Plan &rhs) {
    return std::pair(std::max(lhs.peak, limit), lhs.slowdown) <
           std::pair(std::max(rhs.peak, limit), rhs.slowdown);
  });
}
