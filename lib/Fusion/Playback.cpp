//===- Playback.cpp - A schedule, with values forgotten or parked ---------===//

#include "Playback.h"
#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/SetVector.h"

using namespace llvm;
using namespace quipc::recomputation;

/// So that the next one is at the back.
template <typename Decision>
static std::vector<Decision> sortBackwards(std::vector<Decision> decisions) {
  llvm::sort(decisions,
             [](Decision lhs, Decision rhs) { return lhs.step > rhs.step; });
  return decisions;
}

Playback::Playback(const Problem &problem, const Decisions &decisions)
    : latest(problem.values.size(), kNever), repeats(problem.steps.size()),
      problem(problem) {
  std::vector<Forgetting> forgettings = sortBackwards(decisions.forgettings);
  std::vector<Parking> parkings = sortBackwards(decisions.parkings);
  // Few schedules repeat more than they hold.
  events.reserve(2 * problem.steps.size());
  instances.reserve(2 * problem.values.size());
  for (auto [step, tasks] : enumerate(problem.steps)) {
    for (; !forgettings.empty() && forgettings.back().step == step;
         forgettings.pop_back()) {
      unsigned &forgotten =
          instances[latest[forgettings.back().value]].forgotten;
      forgotten = std::min<unsigned>(forgotten, step);
    }
    run(tasks, step);
    for (unsigned task : repeats[step])
      if (problem.tasks[task].isFleeting)
        for (unsigned result : problem.tasks[task].results)
          instances[latest[result]].forgotten = step + 1;
    for (; !parkings.empty() && parkings.back().step == step;
         parkings.pop_back())
      park(parkings.back());
  }
  timeAbsences();
  findPeak();
}

void Playback::park(Parking parking) {
  Instance &instance = instances[latest[parking.value]];
  if (instance.absence == kNever) {
    instance.absence = absences.size();
    absences.push_back({latest[parking.value], instance.lastUse, kNever,
                        kInfinity, kInfinity});
  }
  Absence &absence = absences[instance.absence];
  absence.lag = std::min(absence.lag, parking.lag);
  absence.lead = std::min(absence.lead, parking.lead);
}

void Playback::run(ArrayRef<unsigned> tasks, unsigned step) {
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
  for (unsigned task : tasks) {
    time += problem.tasks[task].time;
    for (unsigned input : problem.tasks[task].inputs) {
      Instance &instance = instances[latest[input]];
      instance.lastUse = now;
      if (instance.absence != kNever)
        absences[std::exchange(instance.absence, kNever)].nextUse = now;
      reads.push_back(latest[input]);
    }
    for (unsigned result : problem.tasks[task].results) {
      instances.push_back({result, now, now, kNever, latest[result]});
      latest[result] = instances.size() - 1;
    }
  }
  events.push_back({step, problem.tasks[tasks.front()].worksInPlace,
                    static_cast<unsigned>(reads.size()),
                    static_cast<unsigned>(instances.size())});
  begins.push_back(time);
}

void Playback::timeAbsences() {
  erase_if(absences,
           [](const Absence &absence) { return absence.nextUse == kNever; });
  if (absences.empty())
    return;
  std::vector<int64_t> changes(begins.size());
  for (Absence &absence : absences) {
    auto first = begins.begin() + absence.previousUse + 1,
         last = begins.begin() + absence.nextUse;
    absence.first =
        std::lower_bound(first, last, *first + absence.lag) - begins.begin();
    absence.end = std::upper_bound(first + 1, last + 1, *last - absence.lead) -
                  begins.begin() - 1;
    const Instance &instance = instances[absence.instance];
    int64_t bytes = problem.values[instance.value].bytes *
                    (findPause(instance) ? problem.inFlight : 1);
    changes[absence.previousUse] += bytes;
    changes[absence.nextUse] -= bytes;
  }
  int64_t onHost = 0;
  for (int64_t change : changes)
    hostPeak = std::max(hostPeak, onHost += change);
}

std::optional<unsigned> Playback::findPause(const Instance &instance) const {
  const unsigned *pause =
      upper_bound(problem.pauses, events[instance.born].step);
  if (pause == problem.pauses.end() || *pause > events[instance.lastUse].step)
    return std::nullopt;
  return *pause;
}

int64_t Playback::getBytes(unsigned number) const {
  const Instance &instance = instances[number];
  return findPause(instance) ? 0 : problem.values[instance.value].bytes;
}

void Playback::findPeak() {
  crowdings.push_back(findCrowdedEvent());
  for (unsigned pause : problem.pauses)
    crowdings.push_back(findKept(pause));
  llvm::sort(crowdings, [](Crowding lhs, Crowding rhs) {
    return std::pair(lhs.bytes, lhs.event) > std::pair(rhs.bytes, rhs.event);
  });
  for (Crowding crowding : crowdings)
    peak += crowding.bytes;
}

Playback::Crowding Playback::findKept(unsigned pause) const {
  unsigned event =
      partition_point(events,
                      [&](const Event &event) { return event.step < pause; }) -
      events.begin();
  auto getKeptBytes = [&](const Instance &instance) {
    return findPause(instance) == pause ? problem.values[instance.value].bytes
                                        : 0;
  };
  int64_t bytes = sum_of(map_range(instances, getKeptBytes)) * problem.inFlight;
  // Of a parked value, only the running micro-batch has its own at hand.
  for (const Absence &absence : absences)
    if (absence.covers(event))
      bytes -=
          getKeptBytes(instances[absence.instance]) * (problem.inFlight - 1);
  return {event, bytes, problem.inFlight};
}

Playback::Crowding Playback::findCrowdedEvent() const {
  std::vector<int64_t> changes(begins.size());
  for (const Absence &absence : absences) {
    if (absence.first >= absence.end)
      continue;
    changes[absence.first] -= getBytes(absence.instance);
    changes[absence.end] += getBytes(absence.instance);
  }

  Crowding most = {0, 0, 1};
  int64_t live = 0;
  for (auto [now, event] : enumerate(events)) {
    live += changes[now];
    SmallSetVector<unsigned, 8> dying;
    for (unsigned read : getReads(now))
      if (instances[read].lastUse == now && instances[read].born != now)
        dying.insert(read);
    for (unsigned write : getWrites(now)) {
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
