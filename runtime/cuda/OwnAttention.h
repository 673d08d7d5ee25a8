#ifndef QUIPC_RUNTIME_CUDA_OWNATTENTION_H
#define QUIPC_RUNTIME_CUDA_OWNATTENTION_H

#include "cuda/Hopper.h"

namespace quipc::runtime::cuda {

/// Runs a backward pass with kernels/Attention.cu. Empty if that cannot.
Enqueue prepareOwnAttention(Hopper &card, const Image &image,
                            const fb::AttentionT &attention);

} // namespace quipc::runtime::cuda

#endif // QUIPC_RUNTIME_CUDA_OWNATTENTION_H
