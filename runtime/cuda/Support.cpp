#include "cuda/Support.h"

#include <algorithm>
#include <atomic>
#include <thread>

namespace quipc::runtime::cuda {

static std::atomic<bool> areAbandoned;

void abandonDevices() { areAbandoned = true; }
bool areDevicesAbandoned() { return areAbandoned; }

DeviceScope::DeviceScope(int device) : device(device), previous(device) {
  cudaGetDevice(&previous);
  cudaSetDevice(device);
}

DeviceScope::~DeviceScope() {
  if (previous != device)
    cudaSetDevice(previous);
}

int attributeOf(int device, cudaDeviceAttr attribute) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, attribute, device),
        "query cuda:", device);
  return value;
}

Stream createStream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking),
        "create a stream");
  return Stream(stream);
}

Event createEvent(unsigned flags) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, flags), "create an event");
  return Event(event);
}

bool pollUntil(Deadline deadline, const std::function<bool()> &condition) {
  using namespace std::chrono_literals;
  // Sleeping would add noticeably to a short wait alone.
  Deadline drowsy = Clock::now() + 50ms;
  while (!condition()) {
    Deadline now = Clock::now();
    if (now >= deadline)
      return false;
    if (now < drowsy)
      std::this_thread::yield();
    else
      std::this_thread::sleep_for(100us);
  }
  return true;
}

bool waitFor(cudaEvent_t event, Deadline deadline) {
  return pollUntil(deadline,
                   [&] { return cudaEventQuery(event) != cudaErrorNotReady; });
}

void splitAmongThreads(size_t bytes,
                       const std::function<void(size_t, size_t)> &action) {
  constexpr size_t leastBytes = 2 << 20, mostThreads = 16;
  if (bytes < 2 * leastBytes)
    return action(0, bytes);
  size_t count = std::clamp<size_t>(
      std::min<size_t>(std::thread::hardware_concurrency(), bytes / leastBytes),
      1, mostThreads);
  std::vector<std::jthread> threads;
  threads.reserve(count);
  for (size_t number = 1; number < count; ++number)
    threads.emplace_back(action, bytes * number / count,
                         bytes * (number + 1) / count);
  action(0, bytes / count);
}

PinnedMemory allocatePinned(size_t bytes) {
  void *data = nullptr;
  check(cudaHostAlloc(&data, std::max<size_t>(bytes, 1),
                      cudaHostAllocPortable | cudaHostAllocMapped),
        "allocate ", bytes, " bytes of pinned host memory");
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
            Deleter<cudaFree>()(data);
          }};
}

void copyAndWait(void *destination, const void *source, size_t bytes,
                 cudaStream_t stream) {
  if (bytes == 0)
    return;
  check(cudaMemcpyAsync(destination, source, bytes, cudaMemcpyDefault, stream),
        "copy ", bytes, " bytes");
  check(cudaStreamSynchronize(stream), "copy ", bytes, " bytes");
}

} // namespace quipc::runtime::cuda
