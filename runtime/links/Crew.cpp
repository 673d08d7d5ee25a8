#include "links/Crew.h"

#include <utility>

namespace quipc::runtime {

Crew::Crew(size_t devices, bool callerJoins) : callerJoins(callerJoins) {
  for (size_t device = callerJoins ? 1 : 0; device < devices; ++device)
    threads.emplace_back(
        [this, device](const std::stop_token &stop) { serve(stop, device); });
}

void Crew::attempt(size_t device) {
  try {
    (*task)(device);
  } catch (...) {
    std::scoped_lock lock(mutex);
    if (!failure)
      failure = std::current_exception();
  }
}

void Crew::serve(const std::stop_token &stop, size_t device) {
  std::unique_lock lock(mutex);
  for (size_t done = 0; started.wait(lock, stop, [&] { return round > done; });
       ++done) {
    lock.unlock();
    attempt(device);
    lock.lock();
    if (--busy == 0)
      finished.notify_one();
  }
}

void Crew::run(const Task &next) {
  if (threads.empty())
    return next(0);
  std::unique_lock lock(mutex);
  task = &next;
  busy = threads.size();
  ++round;
  lock.unlock();
  started.notify_all();
  if (callerJoins)
    attempt(0);
  lock.lock();
  finished.wait(lock, [&] { return busy == 0; });
  if (failure)
    std::rethrow_exception(std::exchange(failure, nullptr));
}

} // namespace quipc::runtime
