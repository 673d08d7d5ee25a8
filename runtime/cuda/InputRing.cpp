#include "cuda/InputRing.h"

#include <algorithm>
#include <cstring>

namespace quipc::runtime::cuda {
namespace {

constexpr size_t pinnedBudget = size_t{64} << 20;
constexpr size_t mostSlotBytes = pinnedBudget / 4, mostSlots = 16;
constexpr const char *action = "copy the inputs";

} // namespace

InputRing::InputRing(int ordinal, std::span<std::byte> segment)
    : ordinal(ordinal), segment(segment),
      slotBytes(std::clamp<size_t>(segment.size(), 1, mostSlotBytes)),
      staging(allocateOnDevice(segment.size())),
      slots(segment.empty() ? 0
                            : std::min(pinnedBudget / slotBytes, mostSlots)) {
  for (Slot &slot : slots)
    slot = {allocatePinned(slotBytes), createEvent()};
}

InputRing::~InputRing() { cudaStreamSynchronize(copyStream.get()); }

bool InputRing::waitForRoom(const Delivery &delivery, Deadline deadline) const {
  if (std::ranges::all_of(delivery.inputs, [&](const Transfer &input) {
        return isLocal(input);
      }))
    return true;
  return waitFor(segment.size() > slotBytes ? stagingRead.get()
                                            : slots[next].uploaded.get(),
                 deadline);
}

void InputRing::enqueue(const Delivery &delivery, cudaStream_t stream,
                        const std::function<bool(const Transfer &)> &delegate) {
  // First, as it also overwrites whatever lies between its inputs.
  enqueueUploads(delivery.inputs, stream);
  for (const Transfer &input : delivery.inputs)
    if (isLocal(input) && (input.stream != delivery.stream || !delegate(input)))
      enqueueLocal(input, delivery, stream);
}

void InputRing::enqueueLocal(const Transfer &input, const Delivery &delivery,
                             cudaStream_t stream) {
  auto handOver = [&](void *from, void *to) {
    if (input.stream == delivery.stream)
      return;
    check(cudaEventRecord(handover.get(), static_cast<cudaStream_t>(from)),
          action);
    check(cudaStreamWaitEvent(static_cast<cudaStream_t>(to), handover.get(), 0),
          action);
  };
  handOver(input.stream, stream);
  check(cudaMemcpyAsync(input.destination, input.source, input.bytes,
                        cudaMemcpyDeviceToDevice, stream),
        action);
  handOver(stream, input.stream);
}

void InputRing::enqueueUploads(std::span<const Transfer> inputs,
                               cudaStream_t stream) {
  size_t begin = SIZE_MAX, end = 0;
  for (const Transfer &input : inputs) {
    if (isLocal(input))
      continue;
    size_t offset = input.destination - segment.data();
    begin = std::min(begin, offset);
    end = std::max(end, offset + input.bytes);
  }
  if (begin >= end)
    return;

  check(cudaStreamWaitEvent(copyStream.get(), stagingRead.get(), 0), action);
  for (size_t first = begin; first < end; first += slotBytes)
    upload(inputs, first, std::min(first + slotBytes, end));
  const Slot &last = slots[(next + slots.size() - 1) % slots.size()];
  check(cudaStreamWaitEvent(stream, last.uploaded.get(), 0), action);
  check(cudaMemcpyAsync(&segment[begin], staging.get() + begin, end - begin,
                        cudaMemcpyDeviceToDevice, stream),
        action);
  check(cudaEventRecord(stagingRead.get(), stream), action);
}

/// Sends what the inputs hold of the segment's [begin, end) through one slot.
void InputRing::upload(std::span<const Transfer> inputs, size_t begin,
                       size_t end) {
  Slot &slot = slots[next];
  next = (next + 1) % slots.size();
  waitFor(slot.uploaded.get(), never);
  for (const Transfer &input : inputs) {
    size_t offset = input.destination - segment.data();
    size_t first = std::max(begin, offset);
    size_t last = std::min(end, offset + input.bytes);
    if (!isLocal(input) && first < last)
      fetch({slot.memory.get() + (first - begin),
             static_cast<const std::byte *>(input.source) + (first - offset),
             last - first, input.ordinal, input.stream});
  }
  check(cudaMemcpyAsync(staging.get() + begin, slot.memory.get(), end - begin,
                        cudaMemcpyHostToDevice, copyStream.get()),
        action);
  check(cudaEventRecord(slot.uploaded.get(), copyStream.get()), action);
}

/// Into a slot. Another GPU's data goes this way too: no test has shown that a
/// peer copy from there works.
void InputRing::fetch(const Transfer &part) {
  if (part.ordinal == onHost) {
    splitAmongThreads(part.bytes, [&](size_t first, size_t end) {
      std::memcpy(part.destination + first,
                  static_cast<const std::byte *>(part.source) + first,
                  end - first);
    });
    return;
  }
  OnDevice<Event> &done = fetched[part.ordinal];
  {
    DeviceScope scope(part.ordinal);
    if (!done)
      done = makeOnDevice<Event>(part.ordinal, createEvent());
    auto *stream = static_cast<cudaStream_t>(part.stream);
    check(cudaMemcpyAsync(part.destination, part.source, part.bytes,
                          cudaMemcpyDeviceToHost, stream),
          action);
    check(cudaEventRecord(done->get(), stream), action);
  }
  check(cudaStreamWaitEvent(copyStream.get(), done->get(), 0), action);
}

} // namespace quipc::runtime::cuda
