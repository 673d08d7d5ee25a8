//===- CudaShim.h - Runs CUDA text on the host ------------------*- C++ -*-===//
//
// Each thread of a block is a fiber. A warp runs as far as it can before the
// next one starts, so a missing barrier gives wrong numbers.
//
//===----------------------------------------------------------------------===//

#ifndef QUIPC_TEST_CODEGEN_CUDASHIM_H
#define QUIPC_TEST_CODEGEN_CUDASHIM_H

#include <sanitizer/common_interface_defs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __global__
#define __launch_bounds__(...)
#define __shared__ static

inline struct {
  unsigned x;
} threadIdx, blockIdx;
inline char *sharedMemory;

namespace shim {

constexpr unsigned kWarp = 32, kMostThreads = 1024, kStackBytes = 64 << 10;
/// On sm_86 and sm_89, less a little for static arrays.
constexpr size_t kMostSharedBytes = 98 << 10;

using Kernel = void (*)(void *const *operands);

enum class State { AtShuffle, AtBarrier, Done };

/// What a thread shows the others of its warp.
struct Offer {
  alignas(8) char bytes[40];
};

struct Fiber {
  ucontext_t context;
  const void *stack;
  size_t stackBytes;
  State state;
  /// The barrier or exchange at which it waits.
  const void *site;
  Offer offered;
};

inline Fiber scheduler, fibers[kMostThreads];
inline Offer lastOffers[kWarp];
inline Kernel kernel;
inline void *const *operands;

inline void require(bool condition, const char *problem) {
  if (condition)
    return;
  printf("FAILED in block %u: %s\n", blockIdx.x, problem);
  exit(EXIT_FAILURE);
}

/// Not swapcontext, at which AddressSanitizer forgets a stack's red zones.
inline void switchFibers(Fiber &from, Fiber &to) {
  volatile bool isBack = false;
  void *fakeStack = nullptr;
  __sanitizer_start_switch_fiber(&fakeStack, to.stack, to.stackBytes);
  getcontext(&from.context);
  if (!isBack) {
    isBack = true;
    setcontext(&to.context);
  }
  __sanitizer_finish_switch_fiber(fakeStack, nullptr, nullptr);
}

inline void wait(State state, const void *site) {
  Fiber &self = fibers[threadIdx.x];
  self.state = state;
  self.site = site;
  switchFibers(self, scheduler);
}

/// Waits for the whole warp. `getOffer` then gives each lane's `value`.
template <typename T>
void offer(const T &value, const void *site) {
  static_assert(sizeof(T) <= sizeof(Offer));
  memcpy(&fibers[threadIdx.x].offered, &value, sizeof(T));
  wait(State::AtShuffle, site);
}

template <typename T>
const T &getOffer(unsigned lane) {
  return *reinterpret_cast<const T *>(lastOffers[lane].bytes);
}

inline void runFiber() {
  __sanitizer_finish_switch_fiber(nullptr, &scheduler.stack,
                                  &scheduler.stackBytes);
  for (;;) {
    kernel(operands);
    wait(State::Done, nullptr);
  }
}

inline void resume(unsigned thread) {
  Fiber &fiber = fibers[thread];
  if (!fiber.stack) {
    getcontext(&fiber.context);
    fiber.stack = fiber.context.uc_stack.ss_sp = malloc(kStackBytes);
    fiber.stackBytes = fiber.context.uc_stack.ss_size = kStackBytes;
    makecontext(&fiber.context, runFiber, 0);
  }
  threadIdx.x = thread;
  switchFibers(scheduler, fiber);
}

inline unsigned inOrder(unsigned number, unsigned count, bool backwards) {
  return backwards ? count - 1 - number : number;
}

/// Runs a warp until each of its threads is at a barrier or done.
inline void runWarp(unsigned first, unsigned count, bool backwards) {
  Fiber *warp = fibers + first;
  for (;;) {
    bool shuffles = false;
    for (unsigned number = 0; number < count; ++number) {
      unsigned lane = inOrder(number, count, backwards);
      resume(first + lane);
      shuffles |= warp[lane].state == State::AtShuffle;
    }
    if (!shuffles)
      return;
    require(count == kWarp, "a shuffle in a warp that is not whole");
    for (unsigned lane = 0; lane < kWarp; ++lane) {
      require(warp[lane].site == warp[0].site,
              "not all threads of a warp reach a shuffle");
      lastOffers[lane] = warp[lane].offered;
    }
  }
}

inline void runBlock(unsigned threads, bool backwards) {
  unsigned warps = (threads + kWarp - 1) / kWarp;
  do {
    for (unsigned number = 0; number < warps; ++number) {
      unsigned first = inOrder(number, warps, backwards) * kWarp;
      runWarp(first, threads - first < kWarp ? threads - first : kWarp,
              backwards);
    }
    for (unsigned thread = 0; thread < threads; ++thread)
      require(fibers[thread].site == fibers[0].site,
              "not all threads of a block reach a barrier");
  } while (fibers[0].state != State::Done);
}

/// Runs blocks, warps and threads from first to last, or `backwards`.
inline void launch(Kernel function, unsigned blocks, unsigned threads,
                   size_t sharedBytes, void *const *arguments, bool backwards) {
  require(blocks > 0 && threads > 0 && threads <= kMostThreads &&
              sharedBytes <= kMostSharedBytes,
          "no device can launch this grid");
  kernel = function;
  operands = arguments;
  sharedMemory = static_cast<char *>(malloc(sharedBytes));
  for (unsigned number = 0; number < blocks; ++number) {
    blockIdx.x = inOrder(number, blocks, backwards);
    memset(sharedMemory, 0xff, sharedBytes);
    runBlock(threads, backwards);
  }
  free(sharedMemory);
}

/// Stands in for reinterpret_cast. The sanitizers miss a misaligned copy of a
/// struct, on which a GPU faults.
template <typename Pointer, typename T>
Pointer alignedCast(T *address) {
  Pointer result = reinterpret_cast<Pointer>(address);
  require(reinterpret_cast<size_t>(address) % alignof(decltype(*result)) == 0,
          "misaligned address");
  return result;
}

template <bool IsF16>
float widen(unsigned short bits) {
  return IsF16 ? __builtin_bit_cast(_Float16, bits)
               : __builtin_bit_cast(float, unsigned(bits) << 16);
}

} // namespace shim

__attribute__((noinline)) inline void __syncthreads() {
  shim::wait(shim::State::AtBarrier, __builtin_return_address(0));
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned choice) {
  unsigned long long bytes = 0x100000000ULL * high + low;
  unsigned word = 0;
  for (int place = 0; place < 4; ++place)
    word |= (bytes >> (choice >> 4 * place & 7) * 8 & 255) << 8 * place;
  return word;
}

template <typename T>
__attribute__((noinline)) T __shfl_xor_sync(unsigned mask, T value,
                                            unsigned distance) {
  shim::require(mask == ~0U && distance < shim::kWarp,
                "a shuffle must be among the threads of one whole warp");
  shim::offer(value, __builtin_return_address(0));
  return shim::getOffer<T>(threadIdx.x % shim::kWarp ^ distance);
}

template <typename T>
__attribute__((noinline)) T __shfl_sync(unsigned mask, T value, unsigned lane) {
  shim::require(mask == ~0U && lane < shim::kWarp,
                "a shuffle must be among the threads of one whole warp");
  shim::offer(value, __builtin_return_address(0));
  return shim::getOffer<T>(lane);
}

/// mma.m16n8k16.
template <bool IsF16>
__attribute__((noinline, no_sanitize("address", "undefined"))) void
multiplyTiles(float (&sums)[4], const unsigned (&a)[4], unsigned b0,
              unsigned b1) {
  struct Registers {
    unsigned short a[4][2], b[2][2];
  };
  shim::offer<unsigned[6]>({a[0], a[1], a[2], a[3], b0, b1},
                           __builtin_return_address(0));
  unsigned lane = threadIdx.x % shim::kWarp;
  for (unsigned part = 0; part < 4; ++part) {
    unsigned row = lane / 4 + part / 2 * 8, column = lane % 4 * 2 + part % 2;

    for (unsigned k = 0; k < 16; ++k) {
      auto *left =
          (const Registers *)&shim::lastOffers[row % 8 * 4 + k % 8 / 2];
      auto *right =
          (const Registers *)&shim::lastOffers[column * 4 + k % 8 / 2];
      sums[part] += shim::widen<IsF16>(left->a[row / 8 + k / 8 * 2][k % 2]) *
                    shim::widen<IsF16>(right->b[k / 8][k % 2]);
    }
  }
}

/// mma.sp.m16n8k32.
template <bool IsF16, int Selector>
__attribute__((noinline, no_sanitize("address", "undefined"))) void
multiplySparseTiles(float (&sums)[4], const unsigned (&a)[4],
                    const unsigned (&b)[4], unsigned places) {
  struct Registers {
    unsigned short a[4][2], b[4][2];
    unsigned places;
  };
  shim::offer<unsigned[9]>(
      {a[0], a[1], a[2], a[3], b[0], b[1], b[2], b[3], places},
      __builtin_return_address(0));
  auto of = [](unsigned lane) {
    return (const Registers *)&shim::lastOffers[lane];
  };
  unsigned lane = threadIdx.x % shim::kWarp;
  for (unsigned part = 0; part < 4; ++part) {
    unsigned row = lane / 4 + part / 2 * 8, column = lane % 4 * 2 + part % 2;
    for (unsigned entry = 0; entry < 16; ++entry) {
      unsigned k =
          entry / 2 * 4 + (of(row % 8 * 4 + Selector * 2 + entry / 8)->places >>
                               (row / 8 * 16 + entry % 8 * 2) &
                           3);
      sums[part] +=
          shim::widen<IsF16>(of(row % 8 * 4 + entry % 8 / 2)
                                 ->a[row / 8 + entry / 8 * 2][entry % 2]) *
          shim::widen<IsF16>(of(column * 4 + k % 8 / 2)->b[k / 8][k % 2]);
    }
  }
}

/// ldmatrix.x4.trans.
__attribute__((noinline)) inline void loadTransposed(unsigned (&pairs)[4],
                                                     const void *row) {
  using Row = unsigned short[8];
  shim::require(reinterpret_cast<size_t>(row) % sizeof(Row) == 0,
                "misaligned address");
  shim::offer(*static_cast<const Row *>(row), __builtin_return_address(0));
  unsigned column = threadIdx.x % shim::kWarp / 4, first = threadIdx.x % 4 * 2;
  for (unsigned matrix = 0; matrix < 4; ++matrix)
    pairs[matrix] =
        shim::getOffer<Row>(matrix * 8 + first)[column] |
        unsigned(shim::getOffer<Row>(matrix * 8 + first + 1)[column]) << 16;
}

template <typename T>
void atomicAdd(T *address, T value) {
  *address += value;
}

#endif // QUIPC_TEST_CODEGEN_CUDASHIM_H
