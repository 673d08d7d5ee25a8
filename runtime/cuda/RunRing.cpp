#include "cuda/RunRing.h"

#include "quipc/Format/Layout.h"

#include <algorithm>
#include <cstring>
#include <mutex>

namespace quipc::runtime::cuda {
namespace {

constexpr size_t slotCount = 32;

size_t alignUp(size_t bytes) {
  return (bytes + fb::segmentAlignment - 1) & ~(fb::segmentAlignment - 1);
}

} // namespace

/// Borrows a slot until it is harvested, which the ring does before reusing it.
class RunRing::SlotCompletion final : public Completion {
public:
  SlotCompletion(cudaEvent_t finished, std::span<const std::byte> pinned)
      : finished(finished), pinned(pinned), status(pinned.size()) {}

  bool isReady() override {
    // Whoever holds the lock may be waiting for the run.
    std::unique_lock lock(mutex, std::try_to_lock);
    return lock && (!finished || cudaEventQuery(finished) != cudaErrorNotReady);
  }

  std::span<const std::byte> wait() override {
    check(harvest(), "finish the run");
    return status;
  }

  cudaError_t harvest() {
    std::scoped_lock lock(mutex);
    if (finished) {
      outcome = waitFor(finished);
      std::ranges::copy(pinned, status.begin());
      finished = nullptr;
    }
    return outcome;
  }

private:
  std::mutex mutex;
  cudaEvent_t finished;
  std::span<const std::byte> pinned;
  std::vector<std::byte> status;
  cudaError_t outcome = cudaSuccess;
};

RunRing::RunRing(const Image &image)
    : status(image.segment(fb::SegmentKind::Status)) {
  size_t statusBytes = alignUp(status.size());
  size_t settingsBytes =
      statusBytes +
      alignUp(image.artifact->hyperparameters.size() * sizeof(double));
  memory = allocatePinned(slotCount * (statusBytes + settingsBytes));
  for (size_t index = 0; index < slotCount; ++index) {
    std::byte *start = memory.get() + index * (statusBytes + settingsBytes);
    slots.push_back({start, start + statusBytes, createEvent(), nullptr});
  }
}

RunRing::~RunRing() {
  for (Slot &slot : slots)
    if (slot.completion)
      slot.completion->harvest();
}

void RunRing::begin(std::span<const Transfer> settings, cudaStream_t stream) {
  Slot &slot = slots[current];
  if (slot.completion)
    slot.completion->wait();
  // Equal handles do not prove that the stream is the same one.
  if (previousFinished)
    check(cudaStreamWaitEvent(stream, previousFinished, 0), "use the stream");

  std::byte *pinned = slot.settings;
  for (const Transfer &setting : settings) {
    std::memcpy(pinned, setting.source, setting.bytes);
    check(cudaMemcpyAsync(setting.destination, pinned, setting.bytes,
                          cudaMemcpyHostToDevice, stream),
          "upload the run's settings");
    pinned += setting.bytes;
  }
}

std::shared_ptr<Completion> RunRing::end(cudaStream_t stream) {
  Slot &slot = slots[current];
  if (!status.empty())
    check(cudaMemcpyAsync(slot.status, status.data(), status.size(),
                          cudaMemcpyDeviceToHost, stream),
          "fetch the run's status");
  check(cudaEventRecord(slot.finished.get(), stream), "mark the run's end");
  previousFinished = slot.finished.get();
  slot.completion = std::make_shared<SlotCompletion>(
      slot.finished.get(), std::span(slot.status, status.size()));
  current = (current + 1) % slots.size();
  return slot.completion;
}

} // namespace quipc::runtime::cuda
