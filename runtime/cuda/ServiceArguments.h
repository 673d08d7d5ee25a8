// What ServiceKernels.cpp passes to ServiceKernels.cu.

#ifndef QUIPC_RUNTIME_CUDA_SERVICEARGUMENTS_H
#define QUIPC_RUNTIME_CUDA_SERVICEARGUMENTS_H

#include "../links/Copy.h"

namespace quipc::runtime::cuda {

/// A copy that a graph makes before its run, or none if it has no bytes. It
/// lies in pinned memory, where a GPU's reads of one line wait for each other.
struct alignas(128) Errand {
  Copy copy;
};
constexpr unsigned errandsOfRun = 8;

/// Each run takes the next slot, and its last kernel advances `next`.
struct ErrandRing {
  const Errand *errands;
  /// For the first slot. Each further one's destination is `reportStride` on.
  Copy report;
  unsigned long long reportStride;
  unsigned slots;
  unsigned *next;
};

} // namespace quipc::runtime::cuda

#endif // QUIPC_RUNTIME_CUDA_SERVICEARGUMENTS_H
