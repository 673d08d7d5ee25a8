// Error checks and owners for CUDA's handles.

#ifndef QUIPC_RUNTIME_CUDA_SUPPORT_H
#define QUIPC_RUNTIME_CUDA_SUPPORT_H

#include "core/Backend.h"
#include "core/Error.h"

#include <cuda_runtime_api.h>
#include <functional>
#include <type_traits>

namespace quipc::runtime::cuda {

/// Throws "cannot <action>: <CUDA's reason>".
template <typename... Parts>
void check(cudaError_t error, const Parts &...action) {
  if (error == cudaSuccess)
    return;
  // Other users of this CUDA runtime would take the error for their own.
  cudaGetLastError();
  throw Error(error == cudaErrorMemoryAllocation ? QUIPC_OUT_OF_MEMORY
                                                 : QUIPC_DEVICE_ERROR,
              "cannot ", action..., ": ", cudaGetErrorString(error));
}

/// Freeing anything would wait for a kernel that never ends, so from now on
/// nothing is freed.
void abandonDevices();
bool areDevicesAbandoned();

template <auto Destroy>
struct Deleter {
  void operator()(auto *handle) const {
    if (!areDevicesAbandoned())
      Destroy(handle);
  }
};

template <typename Handle, auto Destroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Deleter<Destroy>>;

using Stream = Owned<cudaStream_t, cudaStreamDestroy>;
using Event = Owned<cudaEvent_t, cudaEventDestroy>;
using PinnedMemory = Owned<std::byte *, cudaFreeHost>;

/// Adds one command's work to a stream that is being captured.
using Enqueue = std::function<void(cudaStream_t)>;

/// Makes a device current for a scope. The device must be known to work.
class DeviceScope {
public:
  explicit DeviceScope(int device);
  ~DeviceScope();
  DeviceScope(const DeviceScope &) = delete;
  DeviceScope &operator=(const DeviceScope &) = delete;

private:
  int device;
  int previous;
};

struct DeleteOnDevice {
  int device = 0;

  void operator()(auto *object) const {
    DeviceScope scope(device);
    delete object;
  }
};

/// An object that is made and destroyed with its device current.
template <typename Object>
using OnDevice = std::unique_ptr<Object, DeleteOnDevice>;

template <typename Object, typename... Arguments>
OnDevice<Object> makeOnDevice(int device, Arguments &&...arguments) {
  DeviceScope scope(device);
  return {new Object(std::forward<Arguments>(arguments)...), {device}};
}

int attributeOf(int device, cudaDeviceAttr attribute);

/// Independent of the legacy default stream.
Stream createStream();
Event createEvent(unsigned flags = cudaEventDisableTiming);

/// Whether the condition holds by then. CUDA's own waits have no deadline.
bool pollUntil(Deadline deadline, const std::function<bool()> &condition);
/// Whether the event has happened, or its device has failed, by then.
bool waitFor(cudaEvent_t event, Deadline deadline);

/// Runs `action(first, end)` side by side on parts of that many bytes. One
/// thread reaches only a fraction of the memory's or the link's speed.
void splitAmongThreads(
    size_t bytes, const std::function<void(size_t first, size_t end)> &action);

/// Uninitialized host memory that every device can address.
PinnedMemory allocatePinned(size_t bytes);
/// Uninitialized memory on the current device.
Memory allocateOnDevice(size_t bytes);
/// Waits for the copy, and so for the stream.
void copyAndWait(void *destination, const void *source, size_t bytes,
                 cudaStream_t stream);

} // namespace quipc::runtime::cuda

#endif // QUIPC_RUNTIME_CUDA_SUPPORT_H
