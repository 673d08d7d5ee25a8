//===- Libraries.cpp - What NVIDIA's libraries do and need ----------------===//

#include "quipc/Target/Libraries.h"

#include <algorithm>
#include <climits>

using namespace quipc;
using namespace quipc::target;

static constexpr int64_t kHalfBytes = 2, kFloatBytes = 4;
static constexpr int64_t kLeastWorkspaceBytes = 4096;
/// Of queries, and of keys.
static constexpr int64_t kTile = 128;
/// cuDNN gives batches and heads a dimension of the grid each.
static constexpr int64_t kLongestGridSide = 65535;

static int64_t roundUp(int64_t value, int64_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

std::string target::findObstacle(const Generation &generation,
                                 const Attention &attention) {
  const AttentionTraits &traits = generation.attention;
  if (attention.size % 8 != 0 || attention.size > traits.largestHead ||
      attention.size != attention.valueSize)
    return "fused attention needs one head size, a multiple of 8 up to " +
           std::to_string(traits.largestHead);
  if (attention.keys == 1)
    return "fused attention needs more than one key";
  if (std::max(attention.batches, attention.heads) > kLongestGridSide)
    return "fused attention takes at most " + std::to_string(kLongestGridSide) +
           " sequences, and as many heads";
  if (attention.deterministic && !traits.isAlwaysDeterministic &&
      (attention.hasBias || attention.hasDropout))
    return "on this card, deterministic fused attention takes no dropout and "
           "no mask but the causal one";
  return "";
}

int64_t target::getForwardWorkspaceBytes(const Generation &generation,
                                         const Attention &attention) {
  if (!attention.hasDropout || !generation.attention.storesDropout)
    return kLeastWorkspaceBytes;
  return kLeastWorkspaceBytes + attention.batches * attention.heads *
                                    roundUp(attention.queries, kTile) *
                                    roundUp(attention.keys, kTile) / CHAR_BIT;
}

int64_t target::getBackwardWorkspaceBytes(const Generation &generation,
                                          const Attention &attention) {
  const AttentionTraits &traits = generation.attention;
  int64_t heads = attention.batches * attention.heads,
          queries = roundUp(attention.queries, kTile),
          keys = roundUp(attention.keys, kTile),
          size = roundUp(attention.size, traits.sizeMultiple);
  bool isGrouped = attention.keyHeads != attention.heads;
  // Two numbers for each row.
  int64_t bytes = heads * queries * 2 * kFloatBytes +
                  getForwardWorkspaceBytes(generation, attention);
  // The key's and the value's gradients for each head, before they are summed.
  int64_t partsOfKeys = 2 * heads * keys * size;
  if (isGrouped)
    bytes +=
        partsOfKeys * (attention.deterministic && generation.hasTensorMemory
                           ? kFloatBytes
                           : kHalfBytes);
  if (attention.deterministic)
    return bytes +
           (traits.storesScores ? heads * queries * keys * kHalfBytes : 0);

  return bytes + traits.querySums * heads * queries * size * kFloatBytes;
}

/// Room to split a long inner dimension, which only small results need.
int64_t target::getProductWorkspaceBytes(int64_t resultElements,
                                         int64_t depth) {
  int64_t splits = std::min<int64_t>(depth / 512 * 4, 32);
  return std::min<int64_t>(splits * kFloatBytes * resultElements, 16 << 20) +
         kLeastWorkspaceBytes;
}

/// Room for padded copies of the tensors, and for partial sums of the filter's
/// gradient.
int64_t target::getWorkspaceBytes(const Convolution &convolution) {
  auto [input, filter, output, inputChannels, outputChannels] = convolution;
  int64_t bytes =
      std::min<int64_t>(64 * filter, 32 << 20) + kLeastWorkspaceBytes;
  // cuDNN splits a small filter's gradient into many parts, and keeps tables of
  // positions.
  bytes += std::min<int64_t>(input + output, 64 << 20);
  if (inputChannels % 8 != 0 || outputChannels % 8 != 0)
    bytes += input / inputChannels * roundUp(inputChannels, 8) + 2 * output;
  return bytes;
}

/// NVIDIA's release note 5807900.
bool target::isFaultyAlgorithm(const Generation &generation,
                               uint64_t cublasVersion, int algorithm) {
  return generation.hasTensorMemory && cublasVersion < 130101 &&
         algorithm == 66;
}
