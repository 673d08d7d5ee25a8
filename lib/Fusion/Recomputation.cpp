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
//===----------------------------------------------------------------------===//

#include "Recomputation.h"
#include "llvm/ADT/DenseSet.h"
#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/Sequence.h"
#include "llvm/ADT/SetVector.h"
#include "llvm/Support/MathExtras.h"

using namespace llvm;
using namespace quipc;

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
static constexpr unsigned kNever = std::numeric_limits<unsigned>::max();

namespace {
using Problem = RecomputationProblem;

struct Forgetting {
  unsigned step, value;
};

/// One computation of a value. Times count events: a step, or a repeated task.
struct Instance {
  unsigned value, born, lastUse;
  /// The step before which it is forgotten.
  unsigned forgotten = kNever;
  unsigned earlier = kNever;
};

/// The schedule, played through with some values forgotten.
class Playback {
public:
  Playback(const Problem &problem, ArrayRef<Forgetting> forgettings)
      : latest(problem.values.size(), kNever), repeats(problem.steps.size()),
        problem(problem) {
    std::vector<Forgetting> pending(forgettings.begin(), forgettings.end());
    llvm::sort(pending, [](Forgetting lhs, Forgetting rhs) {
      return lhs.step > rhs.step;
    });
    for (auto [step, tasks] : enumerate(problem.steps)) {
      for (; !pending.empty() && pending.back().step == step;
           pending.pop_back()) {
        unsigned &forgotten = instances[latest[pending.back().value]].forgotten;
        forgotten = std::min<unsigned>(forgotten, step);
      }
      run(tasks, step);
      for (unsigned task : repeats[step])
        if (problem.tasks[task].isFleeting)
          for (unsigned result : problem.tasks[task].results)
            instances[latest[result]].forgotten = step + 1;
    }
    findPeak();
  }

  struct Event {
    unsigned step;
    bool worksInPlace;
    SmallVector<unsigned, 4> reads, writes;
  };

  std::vector<Event> events;
  std::vector<Instance> instances;
  /// The last instance of each value.
  std::vector<unsigned> latest;
  std::vector<SmallVector<unsigned, 0>> repeats;
  double time = 0;
  int64_t peak = 0;
  struct Crowding {
    unsigned event;
    int64_t bytes, copies;
  };
  /// What the peak is made of, the largest part first.
  SmallVector<Crowding, 2> crowdings;

private:
  void run(ArrayRef<unsigned> tasks, unsigned step) {
    for (unsigned task : tasks) {
      for (unsigned input : problem.tasks[task].inputs) {
        unsigned producer = problem.values[input].task;
        if (is_contained(tasks, producer) ||
            instances[latest[input]].forgotten == kNever)
          continue;
        run(producer, step);
        repeats[step].push_back(producer);
      }
    }

    unsigned now = events.size();
    Event &event = events.emplace_back(
        Event{step, problem.tasks[tasks.front()].worksInPlace, {}, {}});
    for (unsigned task : tasks) {
      time += problem.tasks[task].time;
      for (unsigned input : problem.tasks[task].inputs) {
        instances[latest[input]].lastUse = now;
        event.reads.push_back(latest[input]);
      }
      for (unsigned result : problem.tasks[task].results) {
        instances.push_back({result, now, now, kNever, latest[result]});
        latest[result] = instances.size() - 1;
        event.writes.push_back(latest[result]);
      }
    }
  }

  /// The first pause after the instance is born, if it lives that long.
  std::optional<unsigned> findPause(const Instance &instance) const {
    const unsigned *pause =
        upper_bound(problem.pauses, events[instance.born].step);
    if (pause == problem.pauses.end() || *pause > events[instance.lastUse].step)
      return std::nullopt;
    return *pause;
  }

  /// 0 for what lives across a pause.
  int64_t getBytes(unsigned number) const {
    const Instance &instance = instances[number];
    return findPause(instance) ? 0 : problem.values[instance.value].bytes;
  }

  void findPeak() {
    crowdings.push_back(findCrowdedEvent());
    for (unsigned pause : problem.pauses) {
      int64_t bytes = 0;
      for (const Instance &instance : instances)
        if (findPause(instance) == pause)
          bytes += problem.values[instance.value].bytes;
      auto event = partition_point(
          events, [&](const Event &event) { return event.step < pause; });
      crowdings.push_back({static_cast<unsigned>(event - events.begin()),
                           bytes * problem.inFlight, problem.inFlight});
    }
    llvm::sort(crowdings, [](Crowding lhs, Crowding rhs) {
      return std::pair(lhs.bytes, lhs.event) > std::pair(rhs.bytes, rhs.event);
    });
    for (Crowding crowding : crowdings)
      peak += crowding.bytes;
  }

  Crowding findCrowdedEvent() const {
    Crowding most = {0, 0, 1};
    int64_t live = 0;
    for (auto [now, event] : enumerate(events)) {
      SmallSetVector<unsigned, 8> dying;
      for (unsigned read : event.reads)
        if (instances[read].lastUse == now && instances[read].born != now)
          dying.insert(read);
      for (unsigned write : event.writes) {
        if (instances[write].lastUse == now)
          continue;
        const auto *reused = find_if(dying, [&](unsigned read) {
          return getBytes(read) == getBytes(write);
        });
        if (event.worksInPlace && reused != dying.end())
          dying.erase(reused);
        else
          live += getBytes(write);
      }
      if (live > most.bytes)
        most = {static_cast<unsigned>(now), live, 1};
      for (unsigned read : dying)
        live -= getBytes(read);
    }
    return most;
  }

  const Problem &problem;
};

/// A way to free a value's memory at the peak.
struct Candidate {
  double getMerit() const { return static_cast<double>(gain) / time; }

  /// The value, and the inputs that would otherwise be kept in its stead.
  SmallSetVector<unsigned, 4> forgotten;
  /// What it is then computed from.
  SmallSetVector<unsigned, 4> sources;
  int64_t gain = 0;
  double time = 0;
};

class PeakRelief {
public:
  PeakRelief(const Problem &problem, const Playback &playback, unsigned event)
      : problem(problem), playback(playback), step(playback.events[event].step),
        end(event) {
    DenseSet<unsigned> neededNow;
    for (; end < playback.events.size() && playback.events[end].step == step;
         ++end)
      neededNow.insert_range(playback.events[end].reads);
    for (auto [number, instance] : enumerate(playback.instances))
      if (instance.born < event && instance.lastUse >= end &&
          !neededNow.contains(number))
        consider(instance.value);
    llvm::sort(candidates, [](const Candidate &lhs, const Candidate &rhs) {
      return std::pair(-lhs.getMerit(), lhs.forgotten[0]) <
             std::pair(-rhs.getMerit(), rhs.forgotten[0]);
    });
  }

  /// Takes the best candidate and its likes in other layers, until `bytes` are
  /// free.
  void choose(int64_t bytes, std::vector<Forgetting> &forgettings) const {
    DenseSet<unsigned> forgotten, sources;
    for (const Candidate &candidate : candidates) {
      if (bytes <= 0 ||
          candidate.getMerit() < 0.99 * candidates.front().getMerit())
        return;
      // Its cost was worked out with its sources kept.
      if (sources.contains(candidate.forgotten[0]) ||
          any_of(candidate.sources,
                 [&](unsigned source) { return forgotten.contains(source); }))
        continue;
      sources.insert_range(candidate.sources);
      forgotten.insert_range(candidate.forgotten);
      for (unsigned value : candidate.forgotten)
        forgettings.push_back({step + 1, value});
      bytes -= candidate.gain;
    }
  }

private:
  bool canForget(unsigned value) const {
    return problem.values[value].bytes > 0 &&
           problem.tasks[problem.values[value].task].canRepeat;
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
  /// The peak's step, and the first event after it.
  unsigned step, end;
  std::vector<Candidate> candidates;
};

struct Plan {
  std::vector<SmallVector<unsigned, 0>> repeats;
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
  std::vector<Forgetting> forgettings;
  Playback plain(problem, forgettings);
  Plan best{plain.repeats, plain.peak, 1};
  for (unsigned idle = 0; best.peak > limit && idle < kPatience; ++idle) {
    Playback playback(problem, forgettings);
    if (playback.time > kMostSlowdown * plain.time)
      break;
    if (playback.peak < best.peak) {
      best = {playback.repeats, playback.peak, playback.time / plain.time};
      idle = 0;
    }
    size_t before = forgettings.size();
    for (Playback::Crowding crowding : playback.crowdings)
      if (forgettings.size() == before)
        PeakRelief(problem, playback, crowding.event)
            .choose(divideCeilSigned(playback.peak - limit, crowding.copies),
                    forgettings);
    if (forgettings.size() == before)
      break;
  }
  return best;
}

std::vector<SmallVector<unsigned, 0>>
quipc::planRecomputation(const Problem &problem, int64_t limit,
                         bool fusesChains) {
  std::vector<Plan> plans;
  auto trySpacings = [&](ArrayRef<unsigned> spacings) {
    for (unsigned spacing : spacings)
      plans.push_back(
          relievePeaks(withCheckpoints(problem, spacing, fusesChains), limit));
  };
  if (fusesChains) {
    trySpacings(kFusedSpacings);
  } else {
    plans.push_back(relievePeaks(problem, limit));
    if (plans[0].peak > limit || plans[0].slowdown > kSmallSlowdown)
      trySpacings(kCheckpointSpacings);
  }
  return min_element(
             plans,
             [&](const Plan &lhs, const Plan &rhs) {
               return std::pair(std::max(lhs.peak, limit), lhs.slowdown) <
                      std::pair(std::max(rhs.peak, limit), rhs.slowdown);
             })
      ->repeats;
}
