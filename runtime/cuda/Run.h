#ifndef QUIPC_RUNTIME_CUDA_RUN_H
#define QUIPC_RUNTIME_CUDA_RUN_H

#include "cuda/Support.h"
#include "links/Supervisor.h"

namespace quipc::runtime::cuda {

/// A queued run. It borrows its events, its pinned memory and the supervisor
/// until it has ended, which its executable waits for before reusing them.
class Run final : public Completion {
public:
  /// One stage's share.
  struct Part {
    cudaEvent_t finished;
    std::span<const std::byte> status;
    /// From `Supervisor::expect`.
    protocol::Word expected;
    bool hasEnded = false;
  };

  Run(Supervisor &supervisor, bool isStep, std::vector<Part> parts)
      : supervisor(supervisor), isStep(isStep), parts(std::move(parts)) {}

  /// A failure is known without waiting for a stage that has stalled.
  bool waitUntil(Deadline deadline) override;
  const Statuses &getStatuses() override;
  bool waitUntilEnded(Deadline deadline);

private:
  void poll();
  void pollPart(size_t stage);

  std::mutex mutex;
  Supervisor &supervisor;
  bool isStep;
  std::vector<Part> parts;
  bool hasEnded = false;
  Statuses statuses;
  std::optional<Error> failure;
};

} // namespace quipc::runtime::cuda

#endif // QUIPC_RUNTIME_CUDA_RUN_H
