#ifndef QUIPC_RUNTIME_CUDA_COMMUNICATORS_H
#define QUIPC_RUNTIME_CUDA_COMMUNICATORS_H

#include "cuda/Support.h"
#include "links/Route.h"

#include <atomic>
#include <future>
#include <mutex>

// NOLINTNEXTLINE(readability-identifier-naming): NCCL's name.
struct ncclComm;

namespace quipc::runtime::cuda {

NcclId makeNcclId();

/// An NCCL communicator for each stage, which joins it to that stage of all the
/// other ranks. NCCL itself waits for ever, so its blocking calls are made on
/// threads of their own.
class Communicators {
public:
  /// Does nothing for a single rank.
  explicit Communicators(const Options &options);
  /// Every graph that holds a collective must be gone.
  ~Communicators();

  void enqueue(size_t stage, const Collective &collective, cudaStream_t stream);

  /// Turns NCCL's errors into an abort, and an abort into the end of its waits.
  void patrol(Supervisor &supervisor);

private:
  void revokeAll();
  void interruptCapture(Supervisor &supervisor);
  const Options &options;
  std::mutex mutex;
  /// Empty once they are revoked.
  std::vector<ncclComm *> handles;
  std::vector<std::future<void>> closings;

  /// The first capture of a collective waits for the other ranks to connect.
  std::atomic<size_t> capturingStage = 0;
  std::atomic<Deadline> captureDeadline = never;
  std::shared_future<void> interruption;
};

} // namespace quipc::runtime::cuda

#endif // QUIPC_RUNTIME_CUDA_COMMUNICATORS_H
