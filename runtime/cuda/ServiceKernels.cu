// The kernels that signal, copy, fill and read the clock, on every card.

#include "../links/Protocol.h"

using namespace quipc::runtime::protocol;

extern "C" __global__ void quipc_signal(Action action, Link link) {
  perform(action, link);
}

size_t firstIndex() { return size_t{blockIdx.x} * blockDim.x + threadIdx.x; }
size_t threadCount() { return size_t{gridDim.x} * blockDim.x; }

/// Another device wrote the source, so no cached copy of it will do.
uint4 loadFresh(const uint4 *address) {
  uint4 value;
  asm volatile("ld.volatile.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(address));
  return value;
}

extern "C" __global__ void quipc_copy(char *destination, const char *source,
                                      size_t bytes) {
  bool isAligned = (size_t(destination) | size_t(source)) % sizeof(uint4) == 0;
  size_t vectors = isAligned ? bytes / sizeof(uint4) : 0;
#pragma unroll 4
  for (size_t index = firstIndex(); index < vectors; index += threadCount())
    reinterpret_cast<uint4 *>(destination)[index] =
        loadFresh(reinterpret_cast<const uint4 *>(source) + index);
  for (size_t index = vectors * sizeof(uint4) + firstIndex(); index < bytes;
       index += threadCount())
    destination[index] = static_cast<const volatile char *>(source)[index];
  __threadfence_system();
}

/// `word` holds the pattern as it lies at any multiple of four bytes.
extern "C" __global__ void quipc_fill(char *rows, size_t pitch, size_t bytes,
                                      unsigned word) {
  char *row = rows + blockIdx.y * pitch;
  size_t vectors = size_t(row) % sizeof(uint4) == 0 ? bytes / sizeof(uint4) : 0;
  for (size_t index = firstIndex(); index < vectors; index += threadCount())
    reinterpret_cast<uint4 *>(row)[index] = {word, word, word, word};
  for (size_t index = vectors * sizeof(uint4) + firstIndex(); index < bytes;
       index += threadCount())
    row[index] = word >> size_t(row + index) % 4 * 8;
}

extern "C" __global__ void quipc_stamp(Word *nanoseconds) {
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(*nanoseconds));
}
