#ifndef QUIPC_RUNTIME_CUDA_RUNRING_H
#define QUIPC_RUNTIME_CUDA_RUNRING_H

#include "cuda/Support.h"

namespace quipc::runtime::cuda {

/// Pinned memory and an event for each run that is in flight: its settings on
/// their way to the device, and its Status segment on the way back.
class RunRing {
public:
  explicit RunRing(const Image &image);
  /// Waits for every run.
  ~RunRing();

  /// Orders the stream behind the previous run, and uploads the settings.
  /// Waits only while the ring is full.
  void begin(std::span<const Transfer> settings, cudaStream_t stream);
  std::shared_ptr<Completion> end(cudaStream_t stream);

private:
  class SlotCompletion;

  struct Slot {
    std::byte *status;
    std::byte *settings;
    Event finished;
    std::shared_ptr<SlotCompletion> completion;
  };

  std::span<const std::byte> status;
  PinnedMemory memory;
  std::vector<Slot> slots;
  size_t current = 0;
  cudaEvent_t previousFinished = nullptr;
};

} // namespace quipc::runtime::cuda

#endif // QUIPC_RUNTIME_CUDA_RUNRING_H
