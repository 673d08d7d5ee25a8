#ifndef QUIPC_RUNTIME_CUDA_LANE_H
#define QUIPC_RUNTIME_CUDA_LANE_H

#include "cuda/InputRing.h"
#include "cuda/Run.h"

namespace quipc::runtime::cuda {

/// What one stage queues around its graph. Each run in flight has a slot:
/// pinned memory for its settings and its Status segment, and an event for its
/// end. Used only while the stage's GPU is current.
class Lane {
public:
  Lane(const Image &image, size_t stage, int ordinal, size_t slotCount);
  ~Lane();

  bool waitForRoom(const Delivery &delivery, Deadline deadline) const {
    return inputs.waitForRoom(delivery, deadline);
  }

  /// Orders the stage behind the caller's stream and the previous run, and
  /// uploads the delivery. The slot's previous run must have ended.
  Run::Part begin(const Delivery &delivery, size_t slot);
  void launch(cudaGraphExec_t graph) const;
  void end(const Delivery &delivery, size_t slot);

private:
  struct Slot {
    std::byte *status;
    std::byte *settings;
    Event finished;
  };

  std::span<const std::byte> status;
  /// Null for a single stage, which runs on the caller's stream. Several stages
  /// on one stream would wait for each other for ever.
  Stream ownStream;
  Event callerReady = createEvent();
  InputRing inputs;
  PinnedMemory memory;
  std::vector<Slot> slots;
  cudaStream_t stream = nullptr;
  cudaEvent_t previousFinished = nullptr;
};

} // namespace quipc::runtime::cuda

#endif // QUIPC_RUNTIME_CUDA_LANE_H
