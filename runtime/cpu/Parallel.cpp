#include "cpu/Parallel.h"

#include <algorithm>
#include <exception>
#include <omp.h>

namespace quipc::runtime::cpu {

int threadCount() {
  // OpenBLAS has buffers for this many concurrent callers.
  constexpr int mostThreads = 64;
  return std::min(omp_get_max_threads(), mostThreads);
}

void setThreadCount(int count) { omp_set_num_threads(count); }

void parallelFor(int64_t count, const std::function<void(int64_t)> &task) {
  if (count == 1)
    return task(0);
#ifdef KMP_VERSION_MAJOR
  // Idle workers would spin for 200 ms, and starve the caller's own threads.
  kmp_set_blocktime(1);
#endif

  std::exception_ptr failure;
#pragma omp parallel for schedule(dynamic) num_threads(threadCount())
  for (int64_t index = 0; index < count; ++index) {
    try {
      task(index);
    } catch (...) {
#pragma omp critical
      failure = std::current_exception();
    }
  }
  if (failure)
    std::rethrow_exception(failure);
}

} // namespace quipc::runtime::cpu
