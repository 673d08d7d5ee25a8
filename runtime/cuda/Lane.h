#ifndef QUIPC_RUNTIME_CUDA_LANE_H
#define QUIPC_RUNTIME_CUDA_LANE_H

#include "cuda/InputRing.h"
#include "cuda/Run.h"
#include "cuda/ServiceArguments.h"

namespace quipc::runtime::cuda {

/// What one stage queues around its graph. Each run in flight has a slot:
/// pinned memory for its settings and its Status segment, and an event for its
/// end. Each call of CUDA takes the host microseconds, so small copies are left
/// to the graph as errands. Used only while the stage's GPU is current.
class Lane {
public:
  /// `setupStream` is idle.
  Lane(const Image &image, size_t stage, int ordinal, size_t slotCount,
       cudaStream_t setupStream);
  ~Lane();

  /// Every graph that is launched here must begin and end with its errands.
  ErrandRing getErrandRing() const;

  bool waitForRoom(const Delivery &delivery, Deadline deadline) const {
    return inputs.waitForRoom(delivery, deadline);
  }

  /// Orders the stage behind the caller's stream and the previous run, and
  /// uploads the delivery. Fewer runs than slots may be in flight.
  Run::Part begin(const Delivery &delivery);
  void launch(cudaGraphExec_t graph);
  void end(const Delivery &delivery);

private:
  struct Slot {
    std::span<Errand> errands;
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
  size_t slotBytes;
  PinnedMemory memory;
  std::vector<Slot> slots;
  /// The slot of the next graph that is launched, and the GPU's own count.
  size_t next = 0;
  Memory nextOnDevice = allocateOnDevice(sizeof(unsigned));
  /// Those of the run that has begun.
  cudaStream_t stream = nullptr;
  cudaEvent_t finished = nullptr;
  cudaEvent_t previousFinished = nullptr;
};

} // namespace quipc::runtime::cuda

#endif // QUIPC_RUNTIME_CUDA_LANE_H
