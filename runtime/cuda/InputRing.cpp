#include "cuda/InputRing.h"

#include <algorithm>
#include <cstring>

namespace quipc::runtime::cuda {
namespace {

constexpr size_t pinnedBudget = size_t{64} << 20;
constexpr size_t fewestSlots = 2, mostSlots = 16;
constexpr const char *action = "copy the inputs";

} // namespace

InputRing::InputRing(std::span<std::byte> segment)
    : segment(segment.data()), staging(allocateOnDevice(segment.size())),
      stagingRead(createEvent()), copyStream(createStream()),
      slots(std::clamp(pinnedBudget / (segment.size() + 1), fewestSlots,
                       mostSlots)) {
  for (Slot &slot : slots)
    slot = {allocatePinned(segment.size()), createEvent()};
}

InputRing::~InputRing() { cudaStreamSynchronize(copyStream.get()); }

void InputRing::enqueue(std::span<const Transfer> inputs, cudaStream_t stream) {
  // First, as it also overwrites whatever lies between the host's inputs.
  if (!std::ranges::all_of(inputs, &Transfer::fromDevice))
    enqueueFromHost(inputs, stream);
  for (const Transfer &input : inputs)
    if (input.fromDevice)
      check(cudaMemcpyAsync(input.destination, input.source, input.bytes,
                            cudaMemcpyDeviceToDevice, stream),
            action);
}

void InputRing::enqueueFromHost(std::span<const Transfer> inputs,
                                cudaStream_t stream) {
  Slot &slot = slots[next++ % slots.size()];
  check(waitFor(slot.uploaded.get()), action);
  size_t begin = SIZE_MAX, end = 0;
  for (const Transfer &input : inputs) {
    if (input.fromDevice)
      continue;
    size_t offset = input.destination - segment;
    std::memcpy(slot.memory.get() + offset, input.source, input.bytes);
    begin = std::min(begin, offset);
    end = std::max(end, offset + input.bytes);
  }

  check(cudaStreamWaitEvent(copyStream.get(), stagingRead.get(), 0), action);
  check(cudaMemcpyAsync(staging.get() + begin, slot.memory.get() + begin,
                        end - begin, cudaMemcpyHostToDevice, copyStream.get()),
        action);
  check(cudaEventRecord(slot.uploaded.get(), copyStream.get()), action);

  check(cudaStreamWaitEvent(stream, slot.uploaded.get(), 0), action);
  check(cudaMemcpyAsync(segment + begin, staging.get() + begin, end - begin,
                        cudaMemcpyDeviceToDevice, stream),
        action);
  check(cudaEventRecord(stagingRead.get(), stream), action);
}

} // namespace quipc::runtime::cuda
