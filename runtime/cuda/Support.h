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

template <auto Destroy>
struct Deleter {
  void operator()(auto *handle) const { Destroy(handle); }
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

/// Independent of the legacy default stream.
Stream createStream();
Event createEvent();
/// Makes no blocking call if the event has already happened.
cudaError_t waitFor(cudaEvent_t event);
PinnedMemory allocatePinned(size_t bytes);
/// Uninitialized memory on the current device.
Memory allocateOnDevice(size_t bytes);

} // namespace quipc::runtime::cuda

#endif // QUIPC_RUNTIME_CUDA_SUPPORT_H
