//===- Libraries.h - What NVIDIA's libraries do and need --------*- C++ -*-===//
//
// The libraries choose their algorithms when an artifact is loaded, among those
// that fit the workspaces below.
//
//===----------------------------------------------------------------------===//

#ifndef QUIPC_TARGET_LIBRARIES_H
#define QUIPC_TARGET_LIBRARIES_H

#include "quipc/Target/Cards.h"

namespace quipc::target {

/// A 16-bit attention, either pass.
struct Attention {
  int64_t batches, heads, keyHeads, queries, keys, size, valueSize;
  bool hasBias, hasDropout, deterministic;
};

/// Why cuDNN cannot run both of its passes there, or empty.
std::string findObstacle(const Generation &generation,
                         const Attention &attention);

int64_t getForwardWorkspaceBytes(const Generation &generation,
                                 const Attention &attention);
int64_t getBackwardWorkspaceBytes(const Generation &generation,
                                  const Attention &attention);

int64_t getProductWorkspaceBytes(int64_t resultElements, int64_t depth);

struct Convolution {
  int64_t inputBytes, filterBytes, outputBytes;
  /// Of one group, and of all groups.
  int64_t inputChannels, outputChannels;
};

int64_t getWorkspaceBytes(const Convolution &convolution);

/// Whether that cuBLASLt, by `cublasLtGetVersion`, may give a wrong product
/// with this algorithm while another kernel runs.
bool isFaultyAlgorithm(const Generation &generation, uint64_t cublasVersion,
                       int algorithm);
inline constexpr std::string_view kFirstSoundCublas = "13.1.1.3";

} // namespace quipc::target

#endif // QUIPC_TARGET_LIBRARIES_H
