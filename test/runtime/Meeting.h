#ifndef QUIPC_TEST_RUNTIME_MEETING_H
#define QUIPC_TEST_RUNTIME_MEETING_H

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <span>

namespace quipc::test {

/// All-reduces between two threads, which stand in for two ranks.
class Meeting {
public:
  /// Sums, or else takes maxima. False if the other rank does not come.
  bool reduce(std::span<double> values, bool sums,
              std::chrono::seconds patience) {
    std::unique_lock lock(mutex);
    if (isOver)
      return false;
    if (!waiting) {
      waiting = values.data();
      changed.wait_for(lock, patience,
                       [&] { return waiting != values.data() || isOver; });
      isOver |= waiting == values.data();
      return waiting != values.data();
    }
    for (size_t index = 0; index < values.size(); ++index)
      values[index] = waiting[index] =
          sums ? waiting[index] + values[index]
               : std::max(waiting[index], values[index]);
    waiting = nullptr;
    changed.notify_all();
    return true;
  }

  void end() {
    std::scoped_lock lock(mutex);
    isOver = true;
    changed.notify_all();
  }

private:
  std::mutex mutex;
  std::condition_variable changed;
  double *waiting = nullptr;
  bool isOver = false;
};

} // namespace quipc::test

#endif // QUIPC_TEST_RUNTIME_MEETING_H
