// What the recording layer's files share.

#ifndef QUIPC_TEST_RUNTIME_RECORDING_OBJECTS_H
#define QUIPC_TEST_RUNTIME_RECORDING_OBJECTS_H

#include "Machine.h"

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <functional>
#include <source_location>

namespace quipc::recording {

using Caller = std::source_location;
using Work = std::function<void()>;

int currentGpu();
void misuse(const std::string &what, Caller caller = Caller::current());
/// For queued work, which otherwise takes none between two events.
void takeTime(double milliseconds);

/// Counts a call, and says whether it is the one to fail.
bool failsNow();

/// Whatever has a handle. It belongs to the GPU that was current.
struct Object {
  Object() { ++tally().liveObjects; }
  virtual ~Object() { --tally().liveObjects; }
  Object(const Object &) = delete;
  Object &operator=(const Object &) = delete;

  int gpu = currentGpu();
};

/// Stores a new object's handle, unless this call is to fail.
template <typename Kind = Object, typename Handle>
bool create(Handle *handle) {
  if (failsNow())
    return false;
  *handle = reinterpret_cast<Handle>(static_cast<Object *>(new Kind));
  return true;
}

template <typename Kind = Object>
Kind &peek(const void *handle) {
  return static_cast<Kind &>(
      *static_cast<Object *>(const_cast<void *>(handle)));
}

template <typename Kind = Object>
Kind &use(const void *handle, Caller caller = Caller::current()) {
  if (peek(handle).gpu != currentGpu())
    misuse("a handle of GPU " + std::to_string(peek(handle).gpu), caller);
  return peek<Kind>(handle);
}

inline void destroy(const void *handle, Caller caller = Caller::current()) {
  delete &use(handle, caller);
}

struct Kernel {
  Object *library;
  std::string name;
};

template <typename Value>
Value argument(void **arguments, size_t index) {
  return *static_cast<Value *>(arguments[index]);
}

inline cudaError_t outcome(bool succeeded) {
  return succeeded ? cudaSuccess : cudaErrorUnknown;
}

inline CUresult driver(bool succeeded) {
  return succeeded ? CUDA_SUCCESS : CUDA_ERROR_UNKNOWN;
}

constexpr int host = -1, unknown = -2;

/// A GPU, `host` for pinned memory, or `unknown`.
int ownerOf(const void *pointer, size_t bytes = 0);
/// As "[SIZE+OFFSET]" in its allocation, or empty if it lies in none.
std::string describeAddress(const void *pointer);
/// Appends a line to $QUIPC_LAUNCH_LOG, if that is set.
void logLaunch(const std::string &line);
bool canRead(int reader, int owner);
/// The pointer must lie in the current GPU's memory.
void useMemory(const void *pointer, Caller caller = Caller::current());
/// Queues or captures the work, unless this call is to fail.
bool enqueue(cudaStream_t stream, Work work, Caller caller = Caller::current());

} // namespace quipc::recording

#endif // QUIPC_TEST_RUNTIME_RECORDING_OBJECTS_H
