//===- CudaTiling.cpp - How threads share a kernel's positions ------------===//

#include "CudaTiling.h"
#include "llvm/Support/MathExtras.h"

using namespace quipc;
using llvm::divideCeilSigned;

static constexpr int64_t kWarp = 32, kThreads = 256, kVectorBytes = 16,
                         kMostLanes = 8;
/// About as many blocks as a large card runs at once.
static constexpr int64_t kBlocksToFill = 264;
/// A thread keeps this many elements of each input at the most.
static constexpr int64_t kMostKept = 32;

static int64_t roundUpToPowerOfTwo(int64_t number) {
  return static_cast<int64_t>(llvm::PowerOf2Ceil(number));
}

CudaTiling::CudaTiling(const KernelShape &shape) {
  if (!shape.accumulates)
    lanes = std::min(kMostLanes, kVectorBytes / shape.elementBytes);
  if (shape.usesTensorCores)
    lanes = kMostLanes;
  while (shape.columns % lanes != 0)
    lanes /= 2;
  int64_t vectors = shape.columns / lanes;

  if (shape.transformsRows) {
    bool isLong = vectors > (shape.reducesColumns ? 2 : 12) * kThreads;
    steps = divideCeilSigned(vectors, (isLong ? 2 : 1) * kThreads);
    width = static_cast<int64_t>(
        llvm::alignTo(divideCeilSigned(vectors, steps), kWarp));
    keepsRow = steps * lanes <= kMostKept / 2;
    // One block loads while another transforms.
    blocksAtOnce = isLong && !shape.reducesColumns ? 1 : 2;
  } else if (shape.reducesRows) {
    int64_t mostSteps =
        (shape.reducesColumns ? kMostKept / 2 : kMostKept) / lanes;
    steps = std::min(divideCeilSigned(vectors, kThreads), mostSteps);
    width = divideCeilSigned(vectors, steps);
    width = width <= kWarp ? roundUpToPowerOfTwo(width)
                           : static_cast<int64_t>(llvm::alignTo(width, kWarp));
    if (width > 2 * kThreads) {
      keepsRow = false;
      width = 4 * kThreads;
      steps = divideCeilSigned(vectors, width);
    }
    // Shuffles need whole warps.
    int64_t useful =
        roundUpToPowerOfTwo(shape.reducesColumns ? shape.chunk : shape.rows);
    height = std::max(
        {std::min<int64_t>(llvm::bit_floor<uint64_t>(kThreads / width), useful),
         kWarp / width, int64_t(1)});
  } else if (shape.reducesColumns) {
    // Narrow blocks make more of them, and shorten each thread's chain of rows.
    int64_t bands = shape.rows / shape.chunk,
            tallest = roundUpToPowerOfTwo(shape.chunk);
    bool isScarce = bands * divideCeilSigned(vectors, kWarp) < kBlocksToFill;
    height = std::min(tallest, isScarce ? kWarp : kThreads / kWarp);
    width = std::min(roundUpToPowerOfTwo(vectors), kThreads / height);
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
