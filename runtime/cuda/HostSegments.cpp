// CUDA's own allocation clears and pins small pages on one thread, which takes
// most of a second for each GiB. Huge pages that several threads have touched
// are registered many times faster.

#include "cuda/HostSegments.h"

#include "cuda/Support.h"

#include <algorithm>
#include <sys/mman.h>

namespace quipc::runtime::cuda {
namespace {

constexpr size_t pageBytes = 4 << 10, hugePageBytes = 2 << 20;

/// Null if the system or CUDA will not have it.
Memory mapAndRegister(size_t bytes, int device) {
  size_t room = bytes + hugePageBytes;
  void *start = mmap(nullptr, room, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED)
    return nullptr;
  std::shared_ptr<void> mapping(start, [room](void *mapped) {
    if (!areDevicesAbandoned())
      munmap(mapped, room);
  });
  madvise(start, room, MADV_HUGEPAGE);
  // A data loader's fork would otherwise copy all of it at once.
  madvise(start, room, MADV_DONTFORK);
  auto *data =
      static_cast<std::byte *>(std::align(hugePageBytes, bytes, start, room));
  splitAmongThreads(bytes, [data](size_t first, size_t end) {
    for (size_t at = first; at < end; at += pageBytes)
      data[at] = std::byte{0};
  });
  if (cudaHostRegister(data, bytes,
                       cudaHostRegisterPortable | cudaHostRegisterMapped) !=
      cudaSuccess) {
    cudaGetLastError();
    return nullptr;
  }
  return {data, [mapping, device](std::byte *registered) {
            if (areDevicesAbandoned())
              return;
            // The caller's kernels may still use a view of it.
            DeviceScope scope(device);
            cudaDeviceSynchronize();
            cudaHostUnregister(registered);
          }};
}

} // namespace

Memory allocateHostSegment(size_t bytes, int device) {
  if (bytes >= hugePageBytes &&
      attributeOf(device, cudaDevAttrCanUseHostPointerForRegisteredMem))
    if (Memory memory = mapAndRegister(bytes, device))
      return memory;
  try {
    Memory pinned = allocatePinned(bytes);
    std::fill_n(pinned.get(), bytes, std::byte{0});
    return pinned;
  } catch (const Error &error) {
    throw Error(error.status, error.what(),
                ". Compile with a lower budget for the host");
  }
}

} // namespace quipc::runtime::cuda
