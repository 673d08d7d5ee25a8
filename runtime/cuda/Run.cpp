#include "cuda/Run.h"

#include <algorithm>

namespace quipc::runtime::cuda {

void Run::pollPart(size_t stage) {
  Part &part = parts[stage];
  if (!part.hasEnded) {
    cudaError_t state = cudaEventQuery(part.finished);
    part.hasEnded = state != cudaErrorNotReady;
    try {
      if (part.hasEnded)
        check(state, "finish the run");
    } catch (const Error &error) {
      Error named = supervisor.fail(stage, error);
      failure = failure.value_or(named);
    }
  }
  // In this order, as a stage that has ended passes no more links.
  if (!failure && (part.hasEnded || supervisor.isAbandoned()) &&
      !supervisor.hasPassed(stage, part.expected))
    failure = supervisor.describeHarm(isStep);
}

void Run::poll() {
  if (hasEnded)
    return;
  for (size_t stage = 0; stage < parts.size(); ++stage)
    pollPart(stage);
  if (!std::ranges::all_of(parts, &Part::hasEnded))
    return;
  statuses.resize(parts.size());
  for (size_t stage = 0; stage < parts.size(); ++stage)
    statuses[stage].assign(parts[stage].status.begin(),
                           parts[stage].status.end());
  hasEnded = true;
}

bool Run::waitUntil(Deadline deadline) {
  return pollUntil(deadline, [&] {
    std::scoped_lock lock(mutex);
    poll();
    return hasEnded || failure;
  });
}

bool Run::waitUntilEnded(Deadline deadline) {
  return pollUntil(deadline, [&] {
    std::scoped_lock lock(mutex);
    poll();
    return hasEnded;
  });
}

const Statuses &Run::getStatuses() {
  waitUntil(never);
  std::scoped_lock lock(mutex);
  if (failure)
    throw Error(*failure);
  return statuses;
}

} // namespace quipc::runtime::cuda
