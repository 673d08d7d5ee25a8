// Hopper's barriers, copy engine and tensor cores. Addresses in shared memory
// are 32-bit numbers. QUIPC_BF16 chooses between the two 16-bit types.

#ifndef QUIPC_KERNELS_INSTRUCTIONS_H
#define QUIPC_KERNELS_INSTRUCTIONS_H

#include "Arguments.h"

#if QUIPC_BF16
#define QUIPC_ELEMENT "bf16"
#else
#define QUIPC_ELEMENT "f16"
#endif

namespace quipc::hopper {

using Element = unsigned short;
/// Two elements.
using Pair = unsigned;
using Address = unsigned;

constexpr int warpThreads = 32, groupWarps = 4, groupThreads = 128;
constexpr unsigned wholeWarp = ~0U;
constexpr int panelRowBytes = panelColumns * sizeof(Element);

inline int lane() { return threadIdx.x % warpThreads; }
/// The shuffle tells the compiler that all of a warp agree.
inline int warp() {
  return __shfl_sync(wholeWarp, threadIdx.x / warpThreads, 0);
}

inline int divideUp(int number, int divisor) {
  return (number + divisor - 1) / divisor;
}

inline Address addressOf(const void *shared) {
  return __cvta_generic_to_shared(shared);
}

inline Pair pack(float low, float high) {
  Pair pair;
  asm("cvt.rn." QUIPC_ELEMENT "x2.f32 %0, %2, %1;"
      : "=r"(pair)
      : "f"(low), "f"(high));
  return pair;
}

inline float widen(Element element) {
  float wide;
  asm("cvt.f32." QUIPC_ELEMENT " %0, %1;" : "=f"(wide) : "h"(element));
  return wide;
}

inline float2 widen(Pair pair) {
  if (QUIPC_BF16)
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
  return {widen(Element(pair)), widen(Element(pair >> 16))};
}

/// Comes before any access to global memory: the kernel may have been launched
/// while its producers still ran.
inline void awaitProducers() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

template <int Count>
void growRegisters() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}
template <int Count>
void shrinkRegisters() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}

//===----------------------------------------------------------------------===//
// Barriers
//===----------------------------------------------------------------------===//

struct Barrier {
  unsigned long long state;

  void initialize(int arrivals) {
    asm volatile(
        "mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(addressOf(this)),
        "r"(arrivals));
  }
  void arrive() {
    asm volatile(
        "mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(addressOf(this))
        : "memory");
  }
  /// One arrival for the whole warp.
  void arriveAsWarp() {
    __syncwarp();
    if (lane() == 0)
      arrive();
  }
  /// On this barrier's twin in another block of the cluster.
  void arriveAt(int block) {
    asm volatile("{ .reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1;"
                 "mbarrier.arrive.shared::cluster.b64 _, [twin]; }" ::"r"(
                     addressOf(this)),
                 "r"(block)
                 : "memory");
  }
  /// The phase ends once the copy engine has also brought these bytes.
  void arriveAndExpect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(
                     addressOf(this)),
                 "r"(bytes)
                 : "memory");
  }
  bool hasEnded(int parity) {
    int ended;
    asm volatile("{ .reg .pred done;"
                 "mbarrier.test_wait.parity.shared::cta.b64 done, [%1], %2;"
                 "selp.b32 %0, 1, 0, done; }"
                 : "=r"(ended)
                 : "r"(addressOf(this)), "r"(parity)
                 : "memory");
    return ended;
  }
  void wait(int parity) {
    asm volatile("{ .reg .pred done; again:"
                 "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
                 "@!done bra again; }" ::"r"(addressOf(this)),
                 "r"(parity)
                 : "memory");
  }
};

/// Hands slots from their writers to their readers and back. Both sides count
/// their turns from 0.
template <unsigned Slots>
struct Ring {
  Barrier fullSlots[Slots], emptySlots[Slots];

  void initialize(int writers, int readers) {
    for (unsigned slot = 0; slot < Slots; ++slot) {
      fullSlots[slot].initialize(writers);
      emptySlots[slot].initialize(readers);
    }
  }
  static unsigned slot(unsigned turn) { return turn % Slots; }
  Barrier &full(unsigned turn) { return fullSlots[slot(turn)]; }
  Barrier &empty(unsigned turn) { return emptySlots[slot(turn)]; }
  bool isFull(unsigned turn) { return full(turn).hasEnded(turn / Slots % 2); }
  void awaitFull(unsigned turn) { full(turn).wait(turn / Slots % 2); }
  void awaitEmpty(unsigned turn) { empty(turn).wait(1 - turn / Slots % 2); }
};

/// Lets the copy engine and the tensor cores see this thread's stores.
inline void publishShared() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

inline void syncCluster() {
  asm volatile("fence.mbarrier_init.release.cluster;"
               "barrier.cluster.arrive; barrier.cluster.wait;" ::
                   : "memory");
}

//===----------------------------------------------------------------------===//
// The copy engine. It reads zeros beyond a tensor's end, and writes nothing.
//===----------------------------------------------------------------------===//

inline void loadBytes(Address target, const void *source, int bytes,
                      Barrier &done) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1], %2, [%3];" ::"r"(target),
      "l"(source), "r"(bytes), "r"(addressOf(&done))
      : "memory");
}

inline void loadBox(Address target, const TensorMap &map, int4 at,
                    Barrier &done) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::"
               "complete_tx::bytes"
               " [%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(target),
               "l"(&map), "r"(addressOf(&done)), "r"(at.x), "r"(at.y),
               "r"(at.z), "r"(at.w)
               : "memory");
}

inline void loadBox(Address target, const TensorMap &map, int2 at,
                    Barrier &done) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::"
               "complete_tx::bytes"
               " [%0], [%1, {%3, %4}], [%2];" ::"r"(target),
               "l"(&map), "r"(addressOf(&done)), "r"(at.x), "r"(at.y)
               : "memory");
}

/// Into the same place of each of a cluster's blocks.
template <int Blocks>
void loadBoxForAll(Address target, const TensorMap &map, int2 at,
                   Barrier &done) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::"
      "bytes"
      ".multicast::cluster [%0], [%1, {%3, %4}], [%2], %5;" ::"r"(target),
      "l"(&map), "r"(addressOf(&done)), "r"(at.x), "r"(at.y),
      "h"(static_cast<unsigned short>((1 << Blocks) - 1))
      : "memory");
}

inline void storeBox(const TensorMap &map, int2 at, Address source) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group"
               " [%0, {%2, %3}], [%1]; cp.async.bulk.commit_group;" ::"l"(&map),
               "r"(source), "r"(at.x), "r"(at.y)
               : "memory");
}

/// Adds f32 numbers to those in global memory. It counts as a store.
inline void addBytes(void *target, Address source, int bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32"
               " [%0], [%1], %2; cp.async.bulk.commit_group;" ::"l"(target),
               "r"(source), "r"(bytes)
               : "memory");
}

/// Until this thread's stores have read their sources.
inline void awaitStoreSources() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

/// Until ordinary loads can find what they stored.
inline void awaitStores() {
  asm volatile("cp.async.bulk.wait_group 0; fence.proxy.async.global;" ::
                   : "memory");
}

//===----------------------------------------------------------------------===//
// Tensor cores. Four warps hold a tile of 64 rows together. Of each 8 columns,
// a thread has those from 2 * (lane % 4) on, first in row 16 * warp + lane / 4
// and then 8 rows below.
//===----------------------------------------------------------------------===//

constexpr int groupRows = 64, warpRows = 16, stepDepth = 16;

/// 16 columns of such a tile, in 16 bits.
struct Fragment {
  Pair pairs[4];
};

inline Fragment narrow(const float *sums) {
  return {pack(sums[0], sums[1]), pack(sums[2], sums[3]),
          pack(sums[4], sums[5]), pack(sums[6], sums[7])};
}

/// This lane's part in moving the `index`th fragment of a warp's 16 rows of a
/// panel, which is swizzled as the copy engine does it.
inline Address fragmentAt(Address rows, int index) {
  int row = lane() % warpRows, chunk = 2 * index + lane() / warpRows;
  return rows + row * panelRowBytes + (chunk ^ row % 8) * 16;
}

inline Fragment loadFragment(Address rows, int index) {
  Fragment f;
  asm volatile(
      "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
      : "=r"(f.pairs[0]), "=r"(f.pairs[1]), "=r"(f.pairs[2]), "=r"(f.pairs[3])
      : "r"(fragmentAt(rows, index))
      : "memory");
  return f;
}

inline void storeFragment(Address rows, int index, const Fragment &f) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {%0, %1, %2, %3};" ::"r"(
          f.pairs[0]),
      "r"(f.pairs[1]), "r"(f.pairs[2]), "r"(f.pairs[3]),
      "r"(fragmentAt(rows, index))
      : "memory");
}

/// The dimension along which the rows of an operand's panels run.
enum Along { Depth, Width };

/// An operand in shared memory, as panels of `PanelRows` rows.
template <Along Rows, int PanelRows>
struct Operand {
  static constexpr int panelBytes = PanelRows * panelRowBytes;
  Address start;

  /// The 16 elements of depth that one instruction takes.
  unsigned long long describe(int step) const {
    constexpr int stepsPerPanel = panelColumns / stepDepth;
    int offset = Rows == Depth ? step / stepsPerPanel * panelBytes +
                                     step % stepsPerPanel * stepDepth * 2
                               : step * stepDepth * panelRowBytes;
    constexpr unsigned long long swizzled = 1ULL << 62,
                                 eightRows = 8 * panelRowBytes / 16;
    // In a cluster, an address's high bits name the block.
    return swizzled | eightRows << 32 |
           (start % (1 << 18) / 16 + offset / 16 + (panelBytes / 16 << 16));
  }
};

/// The same bytes as 8-bit numbers, so that a step is twice as deep. The tensor
/// cores cannot transpose those.
template <int PanelRows>
struct ByteOperand {
  Address start;

  unsigned long long describe(int step) const {
    return Operand<Depth, PanelRows>{start}.describe(step);
  }
};

inline void beginProducts() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
inline void commitProducts() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Until only the last `Pending` commits still run.
template <int Pending>
void awaitProducts() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

/// Keeps the compiler from moving a use of registers across a wait for them.
template <int Count>
void pin(float (&sums)[Count]) {
#pragma unroll
  for (float &sum : sums)
    asm volatile("" : "+f"(sum)::"memory");
}
template <int Count>
void pin(unsigned (&sums)[Count]) {
#pragma unroll
  for (unsigned &sum : sums)
    asm volatile("" : "+r"(sum)::"memory");
}

// The instruction names each register of its sums. They are operands 0 and up.
#define QUIPC_SUMS_8(as, at)                                                   \
  as(sums[at]), as(sums[at + 1]), as(sums[at + 2]), as(sums[at + 3]),          \
      as(sums[at + 4]), as(sums[at + 5]), as(sums[at + 6]), as(sums[at + 7])
#define QUIPC_SUMS_24(as)                                                      \
  QUIPC_SUMS_8(as, 0), QUIPC_SUMS_8(as, 8), QUIPC_SUMS_8(as, 16)
#define QUIPC_SUMS_32(as) QUIPC_SUMS_24(as), QUIPC_SUMS_8(as, 24)
#define QUIPC_SUMS_40(as) QUIPC_SUMS_32(as), QUIPC_SUMS_8(as, 32)
#define QUIPC_SUMS_64(as)                                                      \
  QUIPC_SUMS_40(as), QUIPC_SUMS_8(as, 40), QUIPC_SUMS_8(as, 48),               \
      QUIPC_SUMS_8(as, 56)
#define QUIPC_SUMS_96(as)                                                      \
  QUIPC_SUMS_64(as), QUIPC_SUMS_8(as, 64), QUIPC_SUMS_8(as, 72),               \
      QUIPC_SUMS_8(as, 80), QUIPC_SUMS_8(as, 88)
#define QUIPC_SUMS_128(as)                                                     \
  QUIPC_SUMS_96(as), QUIPC_SUMS_8(as, 96), QUIPC_SUMS_8(as, 104),              \
      QUIPC_SUMS_8(as, 112), QUIPC_SUMS_8(as, 120)
#define QUIPC_NAMES_24                                                         \
  "%0"                                                                         \
  ", %1, %2, %3, %4, %5, %6, %7, %8"                                           \
  ", %9, %10, %11, %12, %13, %14, %15, %16"                                    \
  ", %17, %18, %19, %20, %21, %22, %23"
#define QUIPC_NAMES_32 QUIPC_NAMES_24 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define QUIPC_NAMES_40 QUIPC_NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define QUIPC_NAMES_64                                                         \
  QUIPC_NAMES_40 ", %40, %41, %42, %43, %44, %45, %46, %47"                    \
                 ", %48, %49, %50, %51, %52, %53, %54, %55"                    \
                 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define QUIPC_NAMES_96                                                         \
  QUIPC_NAMES_64 ", %64, %65, %66, %67, %68, %69, %70, %71"                    \
                 ", %72, %73, %74, %75, %76, %77, %78, %79"                    \
                 ", %80, %81, %82, %83, %84, %85, %86, %87"                    \
                 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define QUIPC_NAMES_128                                                        \
  QUIPC_NAMES_96 ", %96, %97, %98, %99, %100, %101, %102, %103"                \
                 ", %104, %105, %106, %107, %108, %109, %110, %111"            \
                 ", %112, %113, %114, %115, %116, %117, %118, %119"            \
                 ", %120, %121, %122, %123, %124, %125, %126, %127"
#define QUIPC_MULTIPLY_AS(types, count, columns, operands)                     \
  "{ .reg .pred adds; setp.ne.b32 adds, %" #count                              \
  ", 0; wgmma.mma_async.sync.aligned.m64n" #columns types                      \
  " {" QUIPC_NAMES_##count "}, " operands "; }"
#define QUIPC_MULTIPLY(count, columns, operands)                               \
  QUIPC_MULTIPLY_AS("k16.f32." QUIPC_ELEMENT "." QUIPC_ELEMENT, count,         \
                    columns, operands)

// `multiply` starts sums = lhs × rhs for one step of depth, or with `adds` sums
// += that. The lhs is in shared memory or in registers. `a` to `f` are the six
// numbers after `count`.
#define QUIPC_DEFINE_MULTIPLY(columns, count, a, b, c, d, e, f)                \
  template <Along L, int LhsRows, Along R, int RhsRows>                        \
  void multiply(float (&sums)[count], Operand<L, LhsRows> lhs,                 \
                Operand<R, RhsRows> rhs, int step, int adds) {                 \
    asm volatile(QUIPC_MULTIPLY(count, columns,                                \
                                "%" #a ", %" #b ", adds, 1, 1, %" #c ", %" #d) \
                 : QUIPC_SUMS_##count("+f")                                    \
                 : "r"(adds), "l"(lhs.describe(step)),                         \
                   "l"(rhs.describe(step)), "n"(int{L}), "n"(int{R}));         \
  }                                                                            \
  template <int LhsRows, int RhsRows>                                          \
  void multiply(float (&sums)[count], ByteOperand<LhsRows> lhs,                \
                ByteOperand<RhsRows> rhs, int step, int adds) {                \
    asm volatile(QUIPC_MULTIPLY_AS("k32.f32.e4m3.e4m3", count, columns,        \
                                   "%" #a ", %" #b ", adds, 1, 1")             \
                 : QUIPC_SUMS_##count("+f")                                    \
                 : "r"(adds), "l"(lhs.describe(step)),                         \
                   "l"(rhs.describe(step)));                                   \
  }                                                                            \
  template <int Steps, Along R, int RhsRows>                                   \
  void multiply(float (&sums)[count], const Fragment(&lhs)[Steps],             \
                Operand<R, RhsRows> rhs, int step, int adds) {                 \
    const Pair *pairs = lhs[step].pairs;                                       \
    asm volatile(QUIPC_MULTIPLY(count, columns,                                \
                                "{%" #a ", %" #b ", %" #c ", %" #d "}, %" #e   \
                                ", adds, 1, 1, %" #f)                          \
                 : QUIPC_SUMS_##count("+f")                                    \
                 : "r"(adds), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]),     \
                   "r"(pairs[3]), "l"(rhs.describe(step)), "n"(int{R}));       \
  }
QUIPC_DEFINE_MULTIPLY(48, 24, 25, 26, 27, 28, 29, 30)
QUIPC_DEFINE_MULTIPLY(64, 32, 33, 34, 35, 36, 37, 38)
QUIPC_DEFINE_MULTIPLY(80, 40, 41, 42, 43, 44, 45, 46)
QUIPC_DEFINE_MULTIPLY(128, 64, 65, 66, 67, 68, 69, 70)
QUIPC_DEFINE_MULTIPLY(192, 96, 97, 98, 99, 100, 101, 102)
QUIPC_DEFINE_MULTIPLY(256, 128, 129, 130, 131, 132, 133, 134)

/// Of unsigned bytes. The sums wrap around.
template <int LhsRows, int RhsRows>
void multiply(unsigned (&sums)[128], ByteOperand<LhsRows> lhs,
              ByteOperand<RhsRows> rhs, int step, int adds) {
  asm volatile(QUIPC_MULTIPLY_AS("k32.s32.u8.u8", 128, 256, "%129, %130, adds")
               : QUIPC_SUMS_128("+r")
               : "r"(adds), "l"(lhs.describe(step)), "l"(rhs.describe(step)));
}

/// Multiplies a thread's upper row by `factors.x`, and its lower by
/// `factors.y`.
template <int Count>
void scaleRows(float (&sums)[Count], float2 factors) {
#pragma unroll
  for (int at = 0; at < Count; ++at)
    sums[at] *= at % 4 < 2 ? factors.x : factors.y;
  pin(sums);
}

/// Starts and commits a product of `Steps` steps.
template <int Steps, typename Sums, typename Lhs, typename Rhs>
void startProduct(Sums &sums, const Lhs &lhs, Rhs rhs, bool adds) {
  beginProducts();
#pragma unroll
  for (int step = 0; step < Steps; ++step)
    multiply(sums, lhs, rhs, step, adds || step > 0);
  commitProducts();
}

} // namespace quipc::hopper

#endif // QUIPC_KERNELS_INSTRUCTIONS_H
