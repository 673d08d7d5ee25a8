#ifndef QUIPC_RUNTIME_CUDA_INPUTRING_H
#define QUIPC_RUNTIME_CUDA_INPUTRING_H

#include "cuda/Support.h"

namespace quipc::runtime::cuda {

/// Fills the Inputs segment. Host data goes by way of a pinned slot and a
/// staging buffer, so that its upload overlaps the run that is in progress.
class InputRing {
public:
  explicit InputRing(std::span<std::byte> segment);
  ~InputRing();

  /// Waits only while every slot is still being uploaded.
  void enqueue(std::span<const Transfer> inputs, cudaStream_t stream);

private:
  struct Slot {
    PinnedMemory memory;
    Event uploaded;
  };

  void enqueueFromHost(std::span<const Transfer> inputs, cudaStream_t stream);

  std::byte *segment;
  Memory staging;
  Event stagingRead;
  Stream copyStream;
  std::vector<Slot> slots;
  size_t next = 0;
};

} // namespace quipc::runtime::cuda

#endif // QUIPC_RUNTIME_CUDA_INPUTRING_H
