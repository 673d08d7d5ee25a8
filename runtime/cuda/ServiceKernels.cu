// The runtime's own kernels. NVRTC compiles this after links/Protocol.h.

using namespace quipc::runtime::protocol;

extern "C" __global__ void quipc_signal(Action action, Link link) {
  perform(action, link);
}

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
  size_t first = size_t{blockIdx.x} * blockDim.x + threadIdx.x;
  size_t stride = size_t{gridDim.x} * blockDim.x;
  bool isAligned = (size_t(destination) | size_t(source)) % sizeof(uint4) == 0;
  size_t vectors = isAligned ? bytes / sizeof(uint4) : 0;
#pragma unroll 4
  for (size_t index = first; index < vectors; index += stride)
    reinterpret_cast<uint4 *>(destination)[index] =
        loadFresh(reinterpret_cast<const uint4 *>(source) + index);
  for (size_t index = vectors * sizeof(uint4) + first; index < bytes;
       index += stride)
    destination[index] = static_cast<const volatile char *>(source)[index];
  __threadfence_system();
}

extern "C" __global__ void quipc_stamp(Word *nanoseconds) {
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(*nanoseconds));
}
