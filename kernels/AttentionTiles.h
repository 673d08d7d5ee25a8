// How attention's gradients lie in the workspace, and how they leave it.
// QUIPC_HEAD_SIZE is the head size, rounded up to whole panels.

#ifndef QUIPC_KERNELS_ATTENTIONTILES_H
#define QUIPC_KERNELS_ATTENTIONTILES_H

#include "Instructions.h"

namespace quipc::hopper::attention {

constexpr int headSize = QUIPC_HEAD_SIZE, panels = headSize / panelColumns;
/// Each thread's share of 64 rows of a head.
constexpr int headSums = groupRows * headSize / groupThreads;
constexpr float log2OfE = 1.4426950408889634F;

inline float infinity() { return __int_as_float(0x7F800000); }

inline Element *rowOf(const Heads &tensor, int batch, int row, int head) {
  return static_cast<Element *>(tensor.data) + batch * tensor.batchStride +
         row * tensor.rowStride + head * tensor.headStride;
}

/// A warp's share of 64 rows of a panel, in the order of its registers.
struct WarpSums {
  static constexpr int fours = warpRows * panelColumns / 4 / warpThreads;
  float4 values[fours][warpThreads];
};

/// This warp's part of a tile of sums, which has 64 rows.
inline WarpSums *sumsOf(float *tiles, int tile) {
  return reinterpret_cast<WarpSums *>(tiles) +
         (static_cast<long long>(tile) * groupWarps +
          threadIdx.x / warpThreads % groupWarps) *
             panels;
}

/// This thread's `index`th four.
inline float4 *fourOf(WarpSums *sums, int index) {
  return &sums[index / WarpSums::fours].values[index % WarpSums::fours][lane()];
}

inline void addSums(WarpSums *target, const float (&sums)[headSums]) {
#pragma unroll
  for (int at = 0; at < headSums; at += 4)
    asm volatile(
        "red.relaxed.gpu.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(
            fourOf(target, at / 4)),
        "f"(sums[at]), "f"(sums[at + 1]), "f"(sums[at + 2]), "f"(sums[at + 3])
        : "memory");
}

/// Among four neighbouring lanes, lane i's jth pair becomes lane j's ith.
inline void transposePairs(Pair (&pairs)[4]) {
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2) {
    bool isUpper = lane() & bit;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if (low & bit)
        continue;
      Pair given = isUpper ? pairs[low] : pairs[low | bit];
      Pair taken = __shfl_xor_sync(wholeWarp, given, bit);
      pairs[low] = isUpper ? taken : pairs[low];
      pairs[low | bit] = isUpper ? pairs[low | bit] : taken;
    }
  }
}

/// A warp group writes the 64 rows of a head from `first` on, as far as they
/// are below `length`.
inline void storeRows(const Heads &tensor, int batch, int first, int head,
                      int length, int size, const float (&sums)[headSums],
                      float factor) {
  int warpInGroup = threadIdx.x / warpThreads % groupWarps;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    int row = first + warpInGroup * warpRows + lane() / 4 + 8 * half;
    Element *elements = rowOf(tensor, batch, row, head);
#pragma unroll
    for (int start = 0; start < headSize; start += 32) {
      Pair pairs[4];
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        int at = start / 2 + 4 * index + 2 * half;
        pairs[index] = pack(sums[at] * factor, sums[at + 1] * factor);
      }
      transposePairs(pairs);
      int column = start + lane() % 4 * 8;
      if (row < length && column < size)
        *reinterpret_cast<uint4 *>(elements + column) = {pairs[0], pairs[1],
                                                         pairs[2], pairs[3]};
    }
  }
}

/// Where a query's term lies among its tile's, so that a thread finds those of
/// two times 8 columns side by side.
inline int placeOfTerm(int query) {
  return query / 16 * 16 + query % 8 / 2 * 4 + query / 8 % 2 * 2 + query % 2;
}

/// The index of a head's matrix of the bias.
inline int biasMatrixOf(const Arguments &args, int batch, int head) {
  return (args.biasBatches == 1 ? 0 : batch) * args.biasHeads +
         (args.biasHeads == 1 ? 0 : head);
}

inline const Element *biasAt(const Arguments &args, int matrix, int query,
                             int key) {
  return static_cast<const Element *>(args.bias) +
         (static_cast<long long>(matrix) * args.queries + query) * args.keys +
         key;
}

} // namespace quipc::hopper::attention

#endif // QUIPC_KERNELS_ATTENTIONTILES_H
