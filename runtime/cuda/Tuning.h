#ifndef QUIPC_RUNTIME_CUDA_TUNING_H
#define QUIPC_RUNTIME_CUDA_TUNING_H

#include "cuda/Support.h"

namespace quipc::runtime::cuda {

using EnqueueCandidate = std::function<void(size_t candidate, cudaStream_t)>;

/// Times `repeats` runs of each candidate on an idle stream, unless the cache
/// on disk knows the fastest one for this key. The first must be clearly
/// beaten. Times that another process has disturbed settle nothing for later.
size_t chooseFastest(const std::string &key, size_t candidates, int repeats,
                     cudaStream_t stream, const EnqueueCandidate &enqueue);

} // namespace quipc::runtime::cuda

#endif // QUIPC_RUNTIME_CUDA_TUNING_H
