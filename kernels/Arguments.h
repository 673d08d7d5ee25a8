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

namespace products {

constexpr int tileRows = 128, tileColumns = 256, tileDepth = panelColumns;
/// A warp stores this many rows at once.
constexpr int storedRows = 16;
/// The blocks of a cluster lie one above the other, and share their rhs.
constexpr int clusterBlocks = 2;
constexpr int threads = 384, mostTerms = 6;
/// An epilogue is written for this many threads, which never meet.
constexpr int epilogueThreads = 128;

/// A warp decodes this many groups of eight weights at a time.
constexpr int chunkGroups = 256;
constexpr int mostJobs = 6, mostParts = 6;

/// Makes a matrix that a later kernel needs, a chunk for each warp.
struct SideJob {
  const void *parts[mostParts];
  void *matrix;
  /// Those that a decoder gives.
  long long groups;
  /// Of a matrix that is transposed.
  int rows, columns;
  /// The number of its first chunk, among those of all the jobs.
  unsigned firstChunk;
};

/// The factors by which an 8-bit term is multiplied.
struct Scales {
  const float *ofRows, *ofAll;
};

/// result = Σ lhs × rhs + bias + addend.
struct Arguments {
  TensorMap lhs[mostTerms], rhs[mostTerms], result;
  /// Null, or one row.
  const void *bias;
  /// Only beside 8-bit terms. Null, or a dense matrix, which may be the result.
  const void *addend;
  Scales scales[mostTerms];
  /// Only for a `quip.fixed_matmul`. Its terms have the high and the low bytes,
  /// the first has the rows' scales, and `bias` is the columns' offsets.
  const float *rowOffsets;
  int depths[mostTerms];
  /// The 8-bit terms come first.
  int terms, byteTerms, rows, columns;
  SideJob jobs[mostJobs];
  int jobCount;
  unsigned chunks;
};

} // namespace products

} // namespace quipc::hopper

#endif // QUIPC_KERNELS_ARGUMENTS_H
