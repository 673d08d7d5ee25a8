// What ServiceKernels.cpp passes to ServiceKernels.cu.

#ifndef QUIPC_RUNTIME_CUDA_SERVICEARGUMENTS_H
#define QUIPC_RUNTIME_CUDA_SERVICEARGUMENTS_H

#include "../links/Copy.h"

namespace quipc::runtime::cuda {

/// What differs from one run of a graph to the next. It lies in pinned memory.
struct Errands {
  static constexpr unsigned mostCopies = 8;

  /// Before the run. Those that are not needed have no bytes.
  Copy first[mostCopies];
  /// After it.
  Copy last;
};

/// Each run takes the next, and its last kernel advances `next`.
struct ErrandRing {
  const Errands *errands;
  unsigned count;
  unsigned *next;
};

} // namespace quipc::runtime::cuda

#endif // QUIPC_RUNTIME_CUDA_SERVICEARGUMENTS_H
