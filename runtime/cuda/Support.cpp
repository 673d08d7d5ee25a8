#include "cuda/Support.h"

#include <algorithm>

namespace quipc::runtime::cuda {

DeviceScope::DeviceScope(int device) : device(device), previous(device) {
  cudaGetDevice(&previous);
  cudaSetDevice(device);
}

DeviceScope::~DeviceScope() {
  if (previous != device)
    cudaSetDevice(previous);
}

Stream createStream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking),
        "create a stream");
  return Stream(stream);
}

Event createEvent() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming),
        "create an event");
  return Event(event);
}

cudaError_t waitFor(cudaEvent_t event) {
  cudaError_t state = cudaEventQuery(event);
  return state == cudaErrorNotReady ? cudaEventSynchronize(event) : state;
}

PinnedMemory allocatePinned(size_t bytes) {
  void *data = nullptr;
  check(cudaMallocHost(&data, std::max<size_t>(bytes, 1)), "allocate ", bytes,
        " bytes of pinned host memory");
  return PinnedMemory(static_cast<std::byte *>(data));
}

Memory allocateOnDevice(size_t bytes) {
  int device = 0;
  check(cudaGetDevice(&device), "find the current device");
  void *data = nullptr;
  check(cudaMalloc(&data, std::max<size_t>(bytes, 1)), "allocate ", bytes,
        " bytes on cuda:", device);
  return {static_cast<std::byte *>(data), [device](std::byte *data) {
            DeviceScope scope(device);
            cudaFree(data);
          }};
}

} // namespace quipc::runtime::cuda
