#include "cuda/Lane.h"

#include "cuda/ServiceKernels.h"
#include "quipc/Format/Layout.h"

#include <cstring>

namespace quipc::runtime::cuda {

Lane::Lane(const Image &image, size_t stage, int ordinal, size_t slotCount,
           cudaStream_t setupStream)
    : status(image.segment(fb::SegmentKind::Status, stage)),
      ownStream(image.artifact->devices > 1 ? createStream() : nullptr),
      inputs(ordinal, image.segment(fb::SegmentKind::Inputs, stage)),
      slotBytes(
          2 * fb::alignUp(status.size()) +
          fb::alignUp(image.artifact->hyperparameters.size() * sizeof(double))),
      memory(allocatePinned(slotCount *
                            (errandsOfRun * sizeof(Errand) + slotBytes))) {
  auto *errands = reinterpret_cast<Errand *>(memory.get());
  auto *start =
      reinterpret_cast<std::byte *>(errands + slotCount * errandsOfRun);
  for (size_t index = 0; index < slotCount; ++index, start += slotBytes)
    slots.push_back({{errands + index * errandsOfRun, errandsOfRun},
                     start,
                     start + fb::alignUp(status.size()),
                     createEvent()});
  unsigned first = 0;
  copyAndWait(nextOnDevice.get(), &first, sizeof first, setupStream);
}

// A run that failed to queue has no event to wait for.
Lane::~Lane() {
  if (ownStream)
    cudaStreamSynchronize(ownStream.get());
}

ErrandRing Lane::getErrandRing() const {
  return {slots.front().errands.data(),
          {slots.front().status, status.data(), status.size()},
          slotBytes,
          static_cast<unsigned>(slots.size()),
          reinterpret_cast<unsigned *>(nextOnDevice.get())};
}

Run::Part Lane::begin(const Delivery &delivery) {
  const char *action = "use the stream";
  stream = static_cast<cudaStream_t>(delivery.stream);
  if (ownStream) {
    check(cudaEventRecord(callerReady.get(), stream), action);
    stream = ownStream.get();
    check(cudaStreamWaitEvent(stream, callerReady.get(), 0), action);
  } else if (previousFinished) {
    // Equal handles do not prove that the stream is the same one.
    check(cudaStreamWaitEvent(stream, previousFinished, 0), action);
  }

  Slot &slot = slots[next];
  std::span<Errand> free = slot.errands;
  for (Errand &errand : free)
    errand.copy = {};
  auto delegate = [&](const Transfer &transfer) {
    if (free.empty() || transfer.bytes > mostErrandBytes)
      return false;
    free.front().copy = {transfer.destination, transfer.source, transfer.bytes};
    free = free.subspan(1);
    return true;
  };
  std::byte *pinned = slot.settings;
  for (Transfer setting : delivery.settings) {
    setting.source = std::memcpy(pinned, setting.source, setting.bytes);
    if (!delegate(setting))
      check(cudaMemcpyAsync(setting.destination, pinned, setting.bytes,
                            cudaMemcpyHostToDevice, stream),
            "upload the run's settings");
    pinned += setting.bytes;
  }
  inputs.enqueue(delivery, stream, std::ref(delegate));
  finished = slot.finished.get();
  return {finished, {slot.status, status.size()}, 0};
}

void Lane::launch(cudaGraphExec_t graph) {
  check(cudaGraphLaunch(graph, stream), "launch the graph");
  next = (next + 1) % slots.size();
}

void Lane::end(const Delivery &delivery) {
  check(cudaEventRecord(finished, stream), "mark the run's end");
  previousFinished = finished;
  if (ownStream)
    check(cudaStreamWaitEvent(static_cast<cudaStream_t>(delivery.stream),
                              previousFinished, 0),
          "use the stream");
}

} // namespace quipc::runtime::cuda
