// What lib/Providers passes to attention's kernels, and the tiles that both
// sides must agree on. An artifact holds the struct as data.

#ifndef QUIPC_KERNELS_ATTENTIONARGUMENTS_H
#define QUIPC_KERNELS_ATTENTIONARGUMENTS_H

#include "Arguments.h"

namespace quipc::attention {

constexpr int mostTerms = 12, largestHead = 512, helperThreads = 128;
/// The backward pass keeps the terms of this many queries together.
constexpr int tileQueries = 64;

/// A 16-bit [batch, length, heads, size] tensor. Strides count elements.
struct Heads {
  void *data;
  long long batchStride, rowStride, headStride;
};

/// A dense [queries or 1, keys or 1] matrix for each head.
struct Term {
  const void *data;
  long long batchStride, headStride;
};

/// A query's keys, or a key's queries, as `quip.fused_attention` describes.
struct alignas(16) Span {
  int first, end, restFirst, restEnd;
};

struct Arguments {
  hopper::TensorMap queryMap, keyMap, valueMap, gradOutputMap;
  Heads query, key, value, output;
  Heads gradOutput, gradQuery, gradKey, gradValue;
  Term terms[mostTerms];
  const Span *spans;
  /// These two are [batches, heads, queries]. The sink may be null.
  float *stats;
  const float *sink;
  /// [termParts, heads, queries, keys].
  float *gradTerm;
  const unsigned long long *seed;

  // The workspace.
  /// One counter of jobs for each kernel, or null if they need none.
  unsigned *tickets;
  /// For each tile of queries: their stats in base 2, then Σ output × its
  /// gradient.
  float *rowTerms;
  /// Tiles of f32 sums, for the kernel that adds to them. Those of keys and
  /// values exist only with several `parts`.
  float *querySums, *keySums, *valueSums;
  /// Where the other kernels write a head for each part: with one part, the
  /// gradients themselves.
  Heads keyParts, valueParts;

  int batches, heads, keyHeads, queries, keys, keySize, valueSize, queryTiles;
  /// Without spans, query i sees the keys from i + lowest to i + highest.
  int lowest, highest;
  int spansPerBatch, termParts;
  /// The number of blocks that share a tile of keys.
  int parts;
  /// The heads of queries, and of keys, are worked off in this many rounds, so
  /// that they stay in the cache.
  int queryRounds, keyRounds;
  float scale;
  /// A weight is dropped if its random bits are below this.
  unsigned dropThreshold;
  float keepScale;
  /// The output of a query that sees nothing.
  float blindOutput;
  /// Unnamed, these bytes would differ from one compile to the next.
  int padding;
};

/// What a block does with the rows that it owns: queries, but for the third.
enum class Pass { Forward, Queries, Keys, Term };

struct Tiling {
  /// It owns this many rows, and walks over this many columns at a time, of
  /// which shared memory has this many tiles.
  int rows, columns, slots;
  /// With mma.sync, this many warps share each 16 rows, and divide the
  /// result's columns.
  int shares;
};

/// One warp can hold 256 columns of a result.
constexpr int countShares(int size) { return size <= 256 ? 1 : 2; }

/// For mma.sync, in 99 KiB. Sizes are rounded up to whole panels.
constexpr Tiling tilePortably(Pass pass, int keySize, int valueSize) {
  int size = keySize > valueSize ? keySize : valueSize;
  if (pass == Pass::Forward)
    return size <= 256 ? Tiling{64, size <= 64 ? 64 : 32, 2, 1}
                       : Tiling{32, 16, 2, countShares(valueSize)};
  int shares = pass == Pass::Term || size <= 128 ? 1
               : pass == Pass::Queries
                   ? countShares(keySize)
                   : countShares(keySize) + countShares(valueSize);
  int columns = size <= 64 ? 64 : size <= 128 ? 32 : 16;
  return size <= 256 ? Tiling{64, columns, 2, shares}
                     : Tiling{32, columns, 1, shares};
}

constexpr int countPortableBytes(Pass pass, int keySize, int valueSize) {
  Tiling tiling = tilePortably(pass, keySize, valueSize);
  int both = keySize + valueSize;
  return 2 * (tiling.rows * (pass == Pass::Forward ? keySize : both) +
              tiling.slots * tiling.columns * both);
}

constexpr int largestHopperHead = 256, hopperThreads = 384;

constexpr Tiling tileForHopper(Pass pass, int keySize, int valueSize) {
  int both = keySize + valueSize;
  if (pass == Pass::Forward)
    return both <= 128
               ? Tiling{128, 128, 4, 1}
               : Tiling{128, both <= 320 && valueSize <= 128 ? 128 : 80, 2, 1};
  int slots = both <= 256 ? 4 : 2;
  return pass == Pass::Keys ? Tiling{64, tileQueries, slots, 1}
                            : Tiling{128, both <= 384 ? 64 : 48, slots, 1};
}

/// Hopper's kernel for all three gradients at once.
namespace joint {
constexpr int tileKeys = 128, largestHead = 128;

/// With heads of one panel, the registers suffice for a fourth warp group.
constexpr int threadsFor(int size) {
  return size == hopper::panelColumns ? 512 : 384;
}
} // namespace joint

} // namespace quipc::attention

#endif // QUIPC_KERNELS_ATTENTIONARGUMENTS_H
