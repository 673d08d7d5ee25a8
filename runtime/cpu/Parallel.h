#ifndef QUIPC_RUNTIME_CPU_PARALLEL_H
#define QUIPC_RUNTIME_CPU_PARALLEL_H

#include <cstdint>
#include <functional>

namespace quipc::runtime::cpu {

int threadCount();
/// For the calling thread's loops alone.
void setThreadCount(int count);

/// Runs `task` for each index in [0, count), and passes on what it throws.
void parallelFor(int64_t count, const std::function<void(int64_t)> &task);

} // namespace quipc::runtime::cpu

#endif // QUIPC_RUNTIME_CPU_PARALLEL_H
