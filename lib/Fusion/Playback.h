//===- Playback.h - A schedule, with values forgotten or parked -*- C++ -*-===//

#ifndef QUIPC_LIB_FUSION_PLAYBACK_H
#define QUIPC_LIB_FUSION_PLAYBACK_H

#include "Recomputation.h"
#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/Sequence.h"

#include <limits>

namespace quipc::recomputation {

using Problem = RecomputationProblem;

inline constexpr unsigned kNever = std::numeric_limits<unsigned>::max();
inline constexpr double kInfinity = std::numeric_limits<double>::infinity();

struct Forgetting {
  unsigned step, value;
};

/// The value waits on the host during that step. It stays for `lag` after its
/// use before that, and is back `lead` before its next.
struct Parking {
  unsigned step, value;
  double lag, lead;
};

struct Decisions {
  std::vector<Forgetting> forgettings;
  std::vector<Parking> parkings;
  /// How long the kernels wait for copies.
  double stall = 0;
};

/// One computation of a value. Times count events: a step, or a repeated task.
struct Instance {
  unsigned value, born, lastUse;
  /// The step before which it is forgotten.
  unsigned forgotten = kNever;
  unsigned earlier = kNever;
  /// The absence that its next use ends.
  unsigned absence = kNever;
};

/// What parking comes to, between two uses of an instance.
struct Absence {
  bool covers(unsigned event) const { return first <= event && event < end; }

  unsigned instance, previousUse, nextUse;
  double lag, lead;
  /// The events during which it takes no memory on the device.
  unsigned first = 0, end = 0;
};

/// The schedule, played through.
class Playback {
public:
  Playback(const Problem &problem, const Decisions &decisions);

  struct Event {
    unsigned step;
    bool worksInPlace;
    /// Where its part of `reads` and of `instances` ends.
    unsigned readsEnd, writesEnd;
  };

  /// Both give numbers of instances.
  llvm::ArrayRef<unsigned> getReads(size_t event) const {
    return llvm::ArrayRef(reads)
        .take_front(events[event].readsEnd)
        .drop_front(event == 0 ? 0 : events[event - 1].readsEnd);
  }
  llvm::iota_range<unsigned> getWrites(size_t event) const {
    return llvm::seq(event == 0 ? 0 : events[event - 1].writesEnd,
                     events[event].writesEnd);
  }

  std::vector<Event> events;
  /// When each event begins, and when the last one ends.
  std::vector<double> begins = {0};
  std::vector<Instance> instances;
  std::vector<Absence> absences;
  /// The last instance of each value.
  std::vector<unsigned> latest;
  std::vector<llvm::SmallVector<unsigned, 0>> repeats;
  double time = 0;
  int64_t peak = 0, hostPeak = 0;
  struct Crowding {
    unsigned event;
    int64_t bytes, copies;
  };
  /// What the peak is made of, the largest part first.
  llvm::SmallVector<Crowding, 2> crowdings;

private:
  void park(Parking parking);
  void run(llvm::ArrayRef<unsigned> tasks, unsigned step);
  void timeAbsences();
  /// The first pause after the instance is born, if it lives that long.
  std::optional<unsigned> findPause(const Instance &instance) const;
  /// 0 for what lives across a pause.
  int64_t getBytes(unsigned number) const;
  void findPeak();
  Crowding findCrowdedEvent() const;
  Crowding findKept(unsigned pause) const;

  const Problem &problem;
  std::vector<unsigned> reads;
};

} // namespace quipc::recomputation

#endif // QUIPC_LIB_FUSION_PLAYBACK_H
