// A machine with several GPUs, for tests that have none. Its library defines
// the functions of CUDA, cuBLASLt, cuDNN and NCCL that the CUDA back end calls,
// and the loader binds the real back end to them. Streams are threads, and
// the tests' kernels run on the host. Compiled kernels only leave a line in the
// file $QUIPC_LAUNCH_LOG. It is stricter than CUDA about the current device.

#ifndef QUIPC_TEST_RUNTIME_RECORDING_MACHINE_H
#define QUIPC_TEST_RUNTIME_RECORDING_MACHINE_H

#include <atomic>
#include <functional>
#include <string>
#include <vector>

namespace quipc::recording {

constexpr int gpuCount = 4;

/// Set by a test while nothing runs.
struct Faults {
  bool hasNoPeerAccess = false;
  /// What a copy kernel reads from there comes back as zeros.
  bool peersReadZeros = false, hostReadsZeros = false;
  bool peersHang = false;
  /// What the GPUs, cuBLASLt and cuDNN are like.
  int majorCapability = 9;
  size_t cublasVersion = 130100;
  /// Of the algorithms that cuBLASLt offers, in its order.
  std::vector<int> algorithms{0, 1};
  int64_t cudnnWorkspaceBytes = 0;
  /// NCCL waits in a capture for a rank that never connects.
  bool rankNeverConnects = false;
  /// The milliseconds for which another process interrupts a graph, by its
  /// number in `Tally::graphLaunches`.
  std::function<double(long)> pauseIn;
  /// The kernels on this GPU fault.
  int brokenGpu = -1;
  /// The call that fails, counted as `Tally::calls` is.
  long failingCall = 0;
};

struct Tally {
  /// Of the calls that can fail.
  std::atomic<long> calls;
  std::atomic<long> instantiations, graphLaunches, allocations, peerReads;
  /// Those by cudaMemcpyAsync.
  std::atomic<long> copies;
  /// The memset and host nodes of instantiated graphs.
  std::atomic<long> blockingNodes;
  std::atomic<long> filledBytes, hostCalls;
  std::atomic<long> liveObjects, pinnedBytes;
  /// The algorithm of the product that was queued last.
  std::atomic<long> algorithm;
};

Faults &faults();
Tally &tally();
/// The misuses since the last call.
std::vector<std::string> takeMisuses();
/// Also turns off peer access.
void reset();

} // namespace quipc::recording

#endif // QUIPC_TEST_RUNTIME_RECORDING_MACHINE_H
