#ifndef QUIPC_RUNTIME_CUDA_INPUTRING_H
#define QUIPC_RUNTIME_CUDA_INPUTRING_H

#include "cuda/Support.h"

#include <map>

namespace quipc::runtime::cuda {

/// Fills one device's Inputs segment. What is not on its GPU yet goes by way of
/// pinned slots and a staging buffer, so that the upload overlaps the run that
/// is in progress. A large batch takes several turns around the slots.
class InputRing {
public:
  InputRing(int ordinal, std::span<std::byte> segment);
  ~InputRing();

  /// Whether `enqueue` would by then wait for copies at most, and not for a
  /// run.
  bool waitForRoom(const Delivery &delivery, Deadline deadline) const;
  /// `stream` follows the delivery's stream, which in turn will follow it.
  /// It leaves out the local inputs that `delegate` takes.
  void enqueue(const Delivery &delivery, cudaStream_t stream,
               const std::function<bool(const Transfer &)> &delegate);

private:
  struct Slot {
    PinnedMemory memory;
    Event uploaded;
  };

  bool isLocal(const Transfer &input) const { return input.ordinal == ordinal; }
  void enqueueUploads(std::span<const Transfer> inputs, cudaStream_t stream);
  void upload(std::span<const Transfer> inputs, size_t begin, size_t end);
  void fetch(const Transfer &part);
  void enqueueLocal(const Transfer &input, const Delivery &delivery,
                    cudaStream_t stream);

  int ordinal;
  std::span<std::byte> segment;
  size_t slotBytes;
  Memory staging;
  Event stagingRead = createEvent(), handover = createEvent();
  /// For the other GPUs that inputs have come from.
  std::map<int, OnDevice<Event>> fetched;
  Stream copyStream = createStream();
  std::vector<Slot> slots;
  size_t next = 0;
};

} // namespace quipc::runtime::cuda

#endif // QUIPC_RUNTIME_CUDA_INPUTRING_H
