#ifndef QUIPC_RUNTIME_LINKS_CREW_H
#define QUIPC_RUNTIME_LINKS_CREW_H

#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace quipc::runtime {

/// A thread for each device, since any of them may block until another runs.
class Crew {
public:
  using Task = std::function<void(size_t device)>;

  /// With `callerJoins`, the caller of `run` serves device 0.
  Crew(size_t devices, bool callerJoins);

  /// Returns when every device has done the task; then passes on the first
  /// exception.
  void run(const Task &task);

private:
  void serve(const std::stop_token &stop, size_t device);
  void attempt(size_t device);

  bool callerJoins;
  std::mutex mutex;
  std::condition_variable_any started;
  std::condition_variable finished;
  const Task *task = nullptr;
  size_t round = 0, busy = 0;
  std::exception_ptr failure;
  std::vector<std::jthread> threads;
};

} // namespace quipc::runtime

#endif // QUIPC_RUNTIME_LINKS_CREW_H
