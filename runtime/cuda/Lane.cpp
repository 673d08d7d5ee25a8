#include "cuda/Lane.h"

#include "quipc/Format/Layout.h"

#include <cstring>

namespace quipc::runtime::cuda {

Lane::Lane(const Image &image, size_t stage, int ordinal, size_t slotCount)
    : status(image.segment(fb::SegmentKind::Status, stage)),
      ownStream(image.artifact->devices > 1 ? createStream() : nullptr),
      inputs(ordinal, image.segment(fb::SegmentKind::Inputs, stage)) {
  size_t statusBytes = fb::alignUp(status.size());
  size_t slotBytes =
      2 * statusBytes +
      fb::alignUp(image.artifact->hyperparameters.size() * sizeof(double));
  memory = allocatePinned(slotCount * slotBytes);
  for (size_t index = 0; index < slotCount; ++index) {
    std::byte *start = memory.get() + index * slotBytes;
    slots.push_back({start, start + statusBytes, createEvent()});
  }
}

// A run that failed to queue has no event to wait for.
Lane::~Lane() {
  if (ownStream)
    cudaStreamSynchronize(ownStream.get());
}

Run::Part Lane::begin(const Delivery &delivery, size_t index) {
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

  Slot &slot = slots[index];
  std::byte *pinned = slot.settings;
  for (const Transfer &setting : delivery.settings) {
    std::memcpy(pinned, setting.source, setting.bytes);
    check(cudaMemcpyAsync(setting.destination, pinned, setting.bytes,
                          cudaMemcpyHostToDevice, stream),
          "upload the run's settings");
    pinned += setting.bytes;
  }
  inputs.enqueue(delivery, stream);
  return {slot.finished.get(), {slot.status, status.size()}, 0};
}

void Lane::launch(cudaGraphExec_t graph) const {
  check(cudaGraphLaunch(graph, stream), "launch the graph");
}

void Lane::end(const Delivery &delivery, size_t index) {
  Slot &slot = slots[index];
  if (!status.empty())
    check(cudaMemcpyAsync(slot.status, status.data(), status.size(),
                          cudaMemcpyDeviceToHost, stream),
          "fetch the run's status");
  check(cudaEventRecord(slot.finished.get(), stream), "mark the run's end");
  previousFinished = slot.finished.get();
  if (ownStream)
    check(cudaStreamWaitEvent(static_cast<cudaStream_t>(delivery.stream),
                              previousFinished, 0),
          "use the stream");
}

} // namespace quipc::runtime::cuda
