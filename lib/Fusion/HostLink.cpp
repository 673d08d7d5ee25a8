//===- HostLink.cpp - The values that the link can carry for free ---------===//

#include "HostLink.h"
#include "quipc/Support/Spreading.h"
#include "llvm/ADT/STLExtras.h"

using namespace llvm;
using namespace quipc;
using namespace quipc::recomputation;

static constexpr int64_t kSmallFraction = 64;
/// Values that queue for the link take at most this fraction of the limit.
static constexpr int64_t kQueuedFraction = 4;

namespace {
/// The time that one direction of the link has left during each event.
class Lane {
public:
  explicit Lane(ArrayRef<double> begins) : begins(begins) {
    for (auto [begin, end] : zip(begins, begins.drop_front()))
      free.push_back(end - begin);
  }

  /// How long after the start of event `first` a copy is done, if that is
  /// before event `end`. With a `stride` of -1, time runs backwards.
  std::optional<double> findDelay(unsigned first, unsigned end, int stride,
                                  double time) const {
    double delay = 0;
    for (unsigned event = first; event != end; event += stride) {
      double length = begins[event + 1] - begins[event];
      if (time <= free[event])
        return delay + length - free[event] + time;
      time -= free[event];
      delay += length;
    }
    return std::nullopt;
  }

  void take(unsigned event, int stride, double time) {
    for (; time > free[event]; event += stride)
      time -= std::exchange(free[event], 0);
    free[event] -= time;
  }

private:
  ArrayRef<double> begins;
  std::vector<double> free;
};
} // namespace

void recomputation::dropSmall(std::vector<IdleValue> &values,
                              const Problem &problem,
                              const Playback &playback) {
  auto getBytes = [&](IdleValue value) {
    return problem.values[playback.instances[value.instance].value].bytes;
  };
  int64_t largest = 1;
  for (IdleValue value : values)
    largest = std::max(largest, getBytes(value));
  erase_if(values, [&](IdleValue value) {
    return getBytes(value) * kSmallFraction < largest;
  });
}

/// The dearest first, and among equals some of each layer.
static void sortByWorth(MutableArrayRef<IdleValue> values) {
  llvm::sort(values, [](IdleValue lhs, IdleValue rhs) {
    return std::pair(-lhs.timePerByte, lhs.instance) <
           std::pair(-rhs.timePerByte, rhs.instance);
  });
  while (!values.empty()) {
    MutableArrayRef<IdleValue> equals = values.take_while([&](IdleValue value) {
      return value.timePerByte >= 0.99 * values.front().timePerByte;
    });
    spreadEvenly(equals);
    values = values.drop_front(equals.size());
  }
}

std::vector<Parking>
recomputation::fillHostLink(const Problem &problem, const Playback &playback,
                            unsigned event, MutableArrayRef<IdleValue> values,
                            int64_t limit) {
  std::vector<unsigned> before(playback.instances.size()),
      after(playback.instances.size(), kNever);
  for (unsigned now : seq<unsigned>(playback.events.size())) {
    auto noteUse = [&](unsigned used) {
      if (now < event)
        before[used] = now;
      else
        after[used] = std::min(after[used], now);
    };
    for_each(playback.getReads(now), noteUse);
    for_each(playback.getWrites(now), noteUse);
  }

  sortByWorth(values);
  const Problem::Host &host = problem.host;
  double queueing = host.getCopyTime(limit / kQueuedFraction);
  Lane out(playback.begins), back(playback.begins);
  std::vector<Parking> parkings;
  int64_t onHost = 0;
  for (auto [number, timePerByte] : values) {
    const Instance &instance = playback.instances[number];
    int64_t bytes = problem.values[instance.value].bytes;
    // Half of the host is left for what cannot be computed again.
    if (onHost + bytes * problem.inFlight >
        (timePerByte == kInfinity ? host.bytes : host.bytes / 2))
      continue;
    double time = host.getCopyTime(bytes);
    std::optional<double> lag =
                              out.findDelay(instance.born + 1, event, 1, time),
                          lead = back.findDelay(after[number] - 1, event, -1,
                                                time);
    if (!lag || !lead)
      continue;
    *lag -= playback.begins[before[number] + 1] -
            playback.begins[instance.born + 1];
    if (std::max(*lag, *lead) > 2 * time + queueing)
      continue;
    out.take(instance.born + 1, 1, time);
    back.take(after[number] - 1, -1, time);
    onHost += bytes * problem.inFlight;
    parkings.push_back({playback.events[event].step, instance.value,
                        std::max(*lag, 0.0), *lead});
  }
  return parkings;
}
