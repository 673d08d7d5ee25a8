// The kernels that signal, copy, fill and read the clock, on every card.

#include "../links/Protocol.h"
#include "ServiceArguments.h"

using quipc::runtime::Copy;
using quipc::runtime::cuda::ErrandRing;
using quipc::runtime::cuda::errandsOfRun;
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

/// For the thread that is `first` of `threads`.
void copyShare(Copy copy, size_t first, size_t threads) {
  auto [destination, source, bytes] = copy;
  bool isAligned = (size_t(destination) | size_t(source)) % sizeof(uint4) == 0;
  size_t vectors = isAligned ? bytes / sizeof(uint4) : 0;
#pragma unroll 4
  for (size_t index = first; index < vectors; index += threads)
    static_cast<uint4 *>(destination)[index] =
        loadFresh(static_cast<const uint4 *>(source) + index);
#pragma unroll 4
  for (size_t index = vectors * sizeof(uint4) + first; index < bytes;
       index += threads)
    static_cast<char *>(destination)[index] =
        static_cast<const volatile char *>(source)[index];
}

extern "C" __global__ void quipc_copy(Copy copy) {
  copyShare(copy, firstIndex(), threadCount());
  __threadfence_system();
}

/// It has a block for each errand, which reads that in one request.
extern "C" __global__ void quipc_begin_run(ErrandRing ring) {
  __shared__ Copy copy;
  const auto *words = reinterpret_cast<const volatile Word *>(
      &ring.errands[*ring.next * errandsOfRun + blockIdx.x]);
  if (threadIdx.x < sizeof copy / sizeof(Word))
    reinterpret_cast<Word *>(&copy)[threadIdx.x] = words[threadIdx.x];
  __syncthreads();
  copyShare(copy, threadIdx.x, blockDim.x);
}

/// It has one block.
extern "C" __global__ void quipc_end_run(ErrandRing ring) {
  unsigned slot = *ring.next;
  auto [first, status, bytes] = ring.report;
  copyShare(
      {static_cast<char *>(first) + slot * ring.reportStride, status, bytes},
      threadIdx.x, blockDim.x);
  __syncthreads();
  if (threadIdx.x == 0)
    *ring.next = (slot + 1) % ring.slots;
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
