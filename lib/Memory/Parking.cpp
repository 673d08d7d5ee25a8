//===- Parking.cpp - When buffers leave the device and return -------------===//
//
// Which buffers go is Belady's rule: the one that is needed last. Their copies
// are then given time. A buffer stays while its copy to the host is under way,
// and returns before it is needed, as far as the limit leaves room for that.
//
//===----------------------------------------------------------------------===//

#include "Parking.h"
#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/Sequence.h"

#include <deque>
#include <numeric>
#include <set>

using namespace llvm;
using namespace quipc;
using namespace quipc::parking;

/// Kernels may be faster than predicted, and the link slower.
static constexpr double kCopyMargin = 1.5;
/// A buffer under this fraction of what one command touches is not worth a
/// copy.
static constexpr int64_t kSmallFraction = 256;
/// Parking more than the limit asks for leaves these fractions of it to copies
/// that are under way.
static constexpr std::array<int64_t, 4> kHeadroomFractions = {16, 8, 4, 2};
/// Waits of this share of the time are not worth any more of the host's memory.
static constexpr double kSmallStall = 0.003;

namespace {
/// A buffer is away before one of its uses.
struct Absence {
  size_t buffer, use;
  bool needsCopy;
};

struct Choice {
  std::vector<Absence> absences;
  int64_t peak = 0;
};

struct Timetable {
  std::vector<Copy> copies;
  double stall = 0;
};

/// A copy on the link, as a sweep through the commands sees it. Both count from
/// the sweep's start, which for copies to the device is the program's end.
struct Job {
  Copy copy;
  /// It takes memory from step `first` on, and at most until before `bound`.
  int64_t first, bound;
  double release;
};

class Planner {
public:
  Planner(const Problem &problem, int64_t hostBytes)
      : problem(problem), hostBytes(hostBytes),
        count(std::ssize(problem.times)), usesAt(count), begins(count + 1) {
    std::partial_sum(problem.times.begin(), problem.times.end(),
                     begins.begin() + 1);
    std::vector<int64_t> touched(count);
    for (auto [number, buffer] : enumerate(problem.buffers)) {
      for (auto [index, use] : enumerate(buffer.uses)) {
        usesAt[use.command].emplace_back(number, index);
        smallBytes =
            std::max(smallBytes,
                     (touched[use.command] += buffer.bytes) / kSmallFraction);
      }
    }
  }

  std::vector<Copy> run(int64_t limit) const {
    Choice least = chooseNear(limit);
    limit = std::max(limit, least.peak);
    Timetable best = schedule(least, limit);
    for (int64_t fraction : kHeadroomFractions) {
      if (best.stall <= kSmallStall * begins.back())
        break;
      Choice choice = chooseNear(limit - limit / fraction);
      if (choice.peak > limit)
        break;
      Timetable other = schedule(choice, limit);
      if (other.stall + kSmallStall * begins.back() < best.stall)
        best = std::move(other);
    }
    return std::move(best.copies);
  }

private:
  /// A limit that cannot be kept at the peak need not be kept elsewhere.
  Choice chooseNear(int64_t limit) const {
    Choice choice = choose(limit);
    if (choice.peak <= limit)
      return choice;
    Choice milder = choose(choice.peak);
    return milder.peak <= choice.peak ? milder : choice;
  }

  Choice choose(int64_t limit) const {
    struct State {
      bool isHere = false, hasHostMemory = false, isSaved = false;
    };
    std::vector<State> states(problem.buffers.size());
    // The next command, the buffer and its use.
    std::set<std::tuple<int64_t, size_t, size_t>, std::greater<>> idle;
    Choice choice;
    int64_t live = 0, onHost = 0;
    for (auto [command, uses] : enumerate(usesAt)) {
      for (auto [number, use] : uses) {
        const Buffer &buffer = problem.buffers[number];
        State &state = states[number];
        idle.erase({command, number, use});
        live += std::exchange(state.isHere, true) ? 0 : buffer.bytes;
        state.isSaved &= !buffer.uses[use].writes;
        if (use == 0 && buffer.isStaged) {
          state.hasHostMemory = state.isSaved = true;
          choice.absences.push_back({number, use, false});
        }
      }
      for (auto next = idle.begin(); live > limit && next != idle.end();) {
        auto [needed, number, use] = *next;
        State &state = states[number];
        int64_t bytes = problem.buffers[number].bytes;
        if (!state.hasHostMemory && bytes > hostBytes - onHost) {
          ++next;
          continue;
        }
        onHost += std::exchange(state.hasHostMemory, true) ? 0 : bytes;
        choice.absences.push_back(
            {number, use, !std::exchange(state.isSaved, true)});
        state.isHere = false;
        live -= bytes;
        next = idle.erase(next);
      }
      choice.peak = std::max(choice.peak, live);
      for (auto [number, use] : uses) {
        const Buffer &buffer = problem.buffers[number];
        if (use + 1 == buffer.uses.size()) {
          live -= buffer.bytes;
          if (states[number].hasHostMemory && !buffer.isStaged)
            onHost -= buffer.bytes;
        } else if (buffer.isStaged ||
                   (hostBytes > 0 && buffer.bytes >= smallBytes)) {
          idle.emplace(buffer.uses[use + 1].command, number, use + 1);
        }
      }
    }
    return choice;
  }

  /// The commands [first, end) between the two uses.
  std::pair<int64_t, int64_t> getGap(size_t buffer, size_t use) const {
    ArrayRef<Use> uses = problem.buffers[buffer].uses;
    return {use == 0 ? 0 : uses[use - 1].command + 1, uses[use].command};
  }

  /// The command after the last one that writes it before that use.
  int64_t findWritten(size_t buffer, size_t use) const {
    for (Use earlier :
         reverse(ArrayRef(problem.buffers[buffer].uses).take_front(use)))
      if (earlier.writes)
        return earlier.command + 1;
    return 0;
  }

  /// At each command, if copies took no time.
  std::vector<int64_t> findRoom(const Choice &choice, int64_t limit) const {
    std::vector<int64_t> room(count + 1);
    auto add = [&](int64_t first, int64_t end, int64_t bytes) {
      room[first] += bytes;
      room[end] -= bytes;
    };
    add(0, count, limit);
    for (const Buffer &buffer : problem.buffers)
      add(buffer.isStaged ? 0 : buffer.uses.front().command,
          buffer.uses.back().command + 1, -buffer.bytes);
    for (Absence absence : choice.absences) {
      auto [first, end] = getGap(absence.buffer, absence.use);
      add(first, end, problem.buffers[absence.buffer].bytes);
    }
    std::partial_sum(room.begin(), room.end(), room.begin());
    room.pop_back();
    return room;
  }

  /// Has the jobs take turns on the link. Each keeps its memory until it is
  /// done, or until the `room` runs out. Gives them in order, placed by steps.
  std::vector<Copy> sweep(std::vector<Job> jobs, MutableArrayRef<int64_t> room,
                          function_ref<double(int64_t step)> getTime) const {
    llvm::sort(jobs, [](const Job &lhs, const Job &rhs) {
      return std::tie(lhs.first, lhs.release, lhs.copy.buffer) <
             std::tie(rhs.first, rhs.release, rhs.copy.buffer);
    });
    std::vector<Copy> placed;
    std::deque<std::pair<const Job *, double>> queue;
    auto next = jobs.begin();
    int64_t held = 0;
    double free = 0;
    for (int64_t step : seq(count + 1)) {
      for (; next != jobs.end() && next->first == step; ++next) {
        const Buffer &buffer = problem.buffers[next->copy.buffer];
        free = std::max(free, next->release) + kCopyMargin * buffer.copyTime;
        queue.emplace_back(&*next, free);
        held += buffer.bytes;
      }
      for (auto entry = queue.begin(); entry != queue.end();) {
        auto [job, end] = *entry;
        if (step < job->bound && end > getTime(step) && held <= room[step]) {
          ++entry;
          continue;
        }
        placed.emplace_back(job->copy).place = step;
        held -= problem.buffers[job->copy.buffer].bytes;
        entry = queue.erase(entry);
      }
      if (step < count)
        room[step] -= held;
      if (queue.empty())
        free = std::min(free, getTime(step));
    }
    return placed;
  }

  Timetable schedule(const Choice &choice, int64_t limit) const {
    std::vector<int64_t> room = findRoom(choice, limit);
    std::vector<Job> returns, departures;
    for (auto [buffer, use, needsCopy] : choice.absences) {
      auto [first, end] = getGap(buffer, use);
      // The two copies of an absence get half of its time each.
      int64_t middle = first;
      if (needsCopy) {
        middle = std::clamp<int64_t>(
            lower_bound(begins, (begins[first] + begins[end]) / 2) -
                begins.begin(),
            first, end);
        auto border = lower_bound(problem.borders, first);
        departures.push_back(
            {{buffer, use, true},
             first,
             std::min(middle,
                      border == problem.borders.end() ? count : *border),
             begins[findWritten(buffer, use)]});
      }
      auto border = upper_bound(problem.borders, end);
      int64_t earliest = std::max(
          middle, border == problem.borders.begin() ? 0 : *std::prev(border));
      returns.push_back({{buffer, use, false},
                         count - end,
                         count - earliest,
                         begins.back() - begins[end]});
    }

    std::ranges::reverse(room);
    std::vector<Copy> back = sweep(returns, room, [&](int64_t step) {
      return begins.back() - begins[count - step];
    });
    std::ranges::reverse(room);
    std::ranges::reverse(back);
    for (Copy &copy : back)
      copy.place = count - copy.place;
    std::vector<Copy> out =
        sweep(departures, room, [&](int64_t step) { return begins[step]; });

    Timetable timetable;
    std::ranges::merge(out, back, std::back_inserter(timetable.copies), {},
                       &Copy::place, &Copy::place);
    timetable.stall = predictStalls(timetable.copies);
    return timetable;
  }

  /// Takes it that the memory which a buffer leaves is used again at once.
  double predictStalls(MutableArrayRef<Copy> copies) const {
    std::vector<double> starts(count + 1);
    std::vector<SmallVector<std::pair<Copy *, double>, 0>> arrivals(count);
    double now = 0, outFree = 0, backFree = 0;
    auto await = [&](Copy &copy, double end) {
      copy.stall = std::max(end - now, 0.0);
      now += copy.stall;
    };
    Copy *next = copies.begin();
    for (int64_t command : seq(count)) {
      starts[command] = now;
      for (; next != copies.end() && next->place == command; ++next) {
        const Buffer &buffer = problem.buffers[next->buffer];
        if (next->leaves) {
          double written = starts[findWritten(next->buffer, next->use)];
          await(*next, outFree = std::max(outFree, written) + buffer.copyTime);
        } else {
          backFree = std::max(backFree, now) + buffer.copyTime;
          arrivals[buffer.uses[next->use].command].emplace_back(next, backFree);
        }
      }
      for (auto [copy, end] : arrivals[command])
        await(*copy, end);
      now += problem.times[command];
    }
    return now - begins.back();
  }

  const Problem &problem;
  int64_t hostBytes, count, smallBytes = 0;
  /// By command: each buffer, and the number of its use.
  std::vector<SmallVector<std::pair<size_t, size_t>>> usesAt;
  /// When each command begins if none waits, and when the last one ends.
  std::vector<double> begins;
};
} // namespace

std::vector<Copy> parking::plan(const Problem &problem, int64_t limit,
                                int64_t hostBytes) {
  return Planner(problem, hostBytes).run(limit);
}
