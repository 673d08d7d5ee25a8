//===- CudaTiling.cpp - How threads share a kernel's positions ------------===//

#include "CudaTiling.h"
#include "llvm/Support/MathExtras.h"

using namespace quipc;
using llvm::divideCeilSigned;

static constexpr int64_t kWarp = 32, kThreads = 256, kVectorBytes = 16,
                         kMostLanes = 8, kRegisters = 1 << 16,
                         kCacheBytes = 224 << 10;
/// About as many blocks as a large card runs at once.
static constexpr int64_t kBlocksToFill = 264;
/// A thread keeps this many elements of each input at the most.
static constexpr int64_t kMostKept = 32;

static int64_t roundUpToPowerOfTwo(int64_t number) {
  return static_cast<int64_t>(llvm::PowerOf2Ceil(number));
}

static int64_t roundUpToWarps(int64_t threads) {
  return static_cast<int64_t>(llvm::alignTo(threads, kWarp));
}

/// A block takes one row at a time, through several barriers. So memory is kept
/// busy by other blocks beside it, or else by prefetching.
void CudaTiling::tileHeldRows(const KernelShape &shape) {
  int64_t vectors = shape.columns / lanes;
  // A short row is spread over many threads with few registers. A long one
  // goes to few, as large tiles of a transform cost fewer instructions.
  bool isShort = vectors <= 4 * kThreads;
  if (isShort) {
    bool needsMore = shape.reducesColumns && !shape.transformsRows;
    steps = vectors > (needsMore ? 2 : 1) * kThreads ? 2 : 1;
    width = roundUpToWarps(divideCeilSigned(vectors, steps));
  } else {
    width = shape.reducesColumns ? 2 * kThreads
            : std::max(vectors, shape.longestTransform / lanes) > 6 * kThreads
                ? kThreads
                : kThreads / 2;
    steps = divideCeilSigned(vectors, width);
  }
  keepsRow = steps <= 2 || (steps == 3 && shape.transforms == 1 &&
                            shape.columnSums == 1 && !shape.transformsWideRows);
  prefetches = shape.reducesColumns && !shape.transformsRows;
  prefetchesEarly =
      shape.reducesColumns && shape.transformsRows && (isShort || !keepsRow);

  int64_t registers =
      !isShort || shape.reducesColumns || shape.transformsWideRows ? 128
      : shape.longestTransform > shape.columns                     ? 80
                                                                   : 64;
  blocksAtOnce = std::max<int64_t>(kRegisters / registers / width, 1);
  spareRegisters = isShort || shape.reducesColumns                    ? 24
                   : shape.transformsWideRows || shape.transforms > 1 ? 48
                                                                      : 96;
}

void CudaTiling::tileRows(const KernelShape &shape) {
  int64_t vectors = shape.columns / lanes;
  steps = std::min(divideCeilSigned(vectors, kThreads), kMostKept / lanes);
  width = divideCeilSigned(vectors, steps);
  width = width <= kWarp ? roundUpToPowerOfTwo(width) : roundUpToWarps(width);
  if (width > 2 * kThreads) {
    keepsRow = false;
    width = 4 * kThreads;
    steps = divideCeilSigned(vectors, width);
    // Later sweeps find the row in the first-level cache, if two blocks do not
    // have to share that.
    bool fillsCache = 2 * shape.rowBytes > kCacheBytes;
    blocksAtOnce = fillsCache ? 1 : 0;
    unrolledSteps = fillsCache ? 8 : 4;
    // It reads its row only twice, and gains more from a block beside it.
    if (shape.isOneSoftmax &&
        shape.rowBytes == shape.columns * shape.elementBytes) {
      blocksAtOnce = 2;
      unrolledSteps = 4;
    }
  }
  // A lone row, as of the tokens' losses, has the card to itself. More threads
  // load as much at once as unrolling would, with a fraction of the code.
  if (shape.rows == 1 && steps * lanes > kMostLanes) {
    keepsRow = false;
    steps = divideCeilSigned(vectors, 4 * kThreads);
    width = roundUpToWarps(divideCeilSigned(vectors, steps));
    unrolledSteps = kMostLanes / lanes;
  }
  // Shuffles need whole warps.
  int64_t useful =
      roundUpToPowerOfTwo(shape.reducesColumns ? shape.chunk : shape.rows);
  height = std::max(
      {std::min<int64_t>(llvm::bit_floor<uint64_t>(kThreads / width), useful),
       kWarp / width, int64_t(1)});
}

void CudaTiling::tileColumns(const KernelShape &shape) {
  // Narrow blocks make more of them, and shorten each thread's chain of rows.
  // A long chain is all latency, so its block may be as narrow as one sector.
  constexpr int64_t kLongChain = 128, kSectorBytes = 32,
                    kNarrowest = kThreads / kWarp;
  while (lanes > 1 && shape.chunk >= kLongChain &&
         lanes * kNarrowest * shape.elementBytes > kSectorBytes &&
         shape.rows / shape.chunk * shape.columns / lanes / kNarrowest <
             kBlocksToFill)
    lanes /= 2;
  int64_t vectors = shape.columns / lanes, bands = shape.rows / shape.chunk;
  bool isScarce = bands * divideCeilSigned(vectors, kWarp) < kBlocksToFill;
  int64_t filling =
      std::clamp(kThreads / roundUpToPowerOfTwo(vectors), kNarrowest, kWarp);
  height =
      std::min(roundUpToPowerOfTwo(shape.chunk), isScarce ? kWarp : filling);
  // But a block's rows have to be added up, so it takes no more than fill the
  // card.
  while (height > 1 && vectors * height > kThreads &&
         bands * vectors * height / 2 >= 4 * kBlocksToFill * kThreads)
    height /= 2;
  width = std::min(roundUpToPowerOfTwo(vectors), kThreads / height);
}

CudaTiling::CudaTiling(const KernelShape &shape) {
  if (!shape.accumulates)
    lanes = std::min(kMostLanes, kVectorBytes / shape.elementBytes);
  if (shape.usesTensorCores)
    lanes = kMostLanes;
  while (shape.columns % lanes != 0)
    lanes /= 2;
  int64_t vectors = shape.columns / lanes;

  if (shape.transformsRows ||
      (shape.reducesRows && shape.reducesColumns && vectors > kThreads)) {
    tileHeldRows(shape);
  } else if (shape.reducesRows) {
    tileRows(shape);
  } else if (shape.reducesColumns) {
    tileColumns(shape);
  } else {
    width = std::min(roundUpToPowerOfTwo(vectors), kThreads);
    height = shape.accumulatesInOrder
                 ? 1
                 : std::min(kThreads / width, roundUpToPowerOfTwo(shape.rows));
  }

  tiles = divideCeilSigned(shape.columns, getTileColumns());
  blockRows =
      shape.reducesColumns || shape.accumulatesInOrder ? shape.chunk : height;
  blocks = divideCeilSigned(shape.rows, blockRows) * tiles;
  if (shape.accumulatesInOrder)
    owners = std::clamp<int64_t>(4 * kBlocksToFill / blocks, 1,
                                 divideCeilSigned(shape.chunk, kWarp));
  blocks *= owners;
}
