// What lib/Providers passes to the Hopper kernels. An artifact holds these
// structs as data, so they may change freely. NVRTC reads this too, so it
// includes nothing.

#ifndef QUIPC_KERNELS_ARGUMENTS_H
#define QUIPC_KERNELS_ARGUMENTS_H

namespace quipc::hopper {

/// A CUtensorMap.
struct alignas(64) TensorMap {
  unsigned long long opaque[16];
};

/// Tiles lie in shared memory as panels, whose rows have this many elements.
constexpr int panelColumns = 64;
/// Each persistent kernel takes all of a multiprocessor's.
constexpr int sharedBytes = 227 * 1024;

namespace attention {

constexpr int tileQueries = 64, tileKeys = 128;
constexpr int largestHead = 128, helperThreads = 128;
/// With fewer jobs than this, blocks share each tile of keys, but so that the
/// longest job keeps that many steps.
constexpr int enoughJobs = 220, fewestSteps = 4;

/// With heads of one panel, the registers suffice for a fourth warp group.
constexpr int threadsFor(int paddedSize) {
  return paddedSize == panelColumns ? 512 : 384;
}

/// A 16-bit [batch, length, heads, size] tensor. Strides count elements.
struct Heads {
  void *data;
  long long batchStride, rowStride, headStride;
};

/// What the bias does to a tile of scores.
enum class Tile : unsigned char { Hidden, Plain, Biased };

struct Arguments {
  TensorMap queryMap, keyMap, valueMap, gradOutputMap;
  Heads output, gradOutput, gradQuery, gradKey, gradValue;
  const float *stats;
  /// Null, or [biasBatches, biasHeads, queries, keys].
  const void *bias;

  // The workspace.
  unsigned *tickets;
  /// For each tile of queries: their stats in base 2, then Σ output × its
  /// gradient.
  float *rowTerms;
  /// Tiles of f32 sums. Those of keys and values exist only with several
  /// `parts`.
  float *querySums, *keySums, *valueSums;
  /// [biasBatches, biasHeads, keyTiles, queryTiles].
  Tile *tiles;

  int batches, heads, keyHeads, queries, keys, size;
  int biasBatches, biasHeads, queryTiles, keyTiles;
  /// The number of blocks that share the queries of a tile of keys.
  int parts;
  /// Heads are worked off in this many rounds, so that they stay in the cache.
  int rounds;
  float scale;
  bool causal;
};

} // namespace attention

namespace products {

constexpr int tileRows = 128, tileColumns = 256, tileDepth = panelColumns;
/// A warp stores this many rows at once.
constexpr int storedRows = 16;
/// The blocks of a cluster lie one above the other, and share their rhs.
constexpr int clusterBlocks = 2;
constexpr int threads = 384, mostTerms = 4;
/// An epilogue is written for this many threads, which never meet.
constexpr int epilogueThreads = 128;

/// result = Σ lhs × rhs + bias.
struct Arguments {
  TensorMap lhs[mostTerms], rhs[mostTerms], result;
  /// Null, or one row.
  const void *bias;
  int depths[mostTerms];
  int terms, rows, columns;
};

} // namespace products

} // namespace quipc::hopper

#endif // QUIPC_KERNELS_ARGUMENTS_H
