#ifndef QUIPC_RUNTIME_CUDA_PLAINATTENTION_H
#define QUIPC_RUNTIME_CUDA_PLAINATTENTION_H

#include "cuda/Kernels.h"

namespace quipc::runtime::cuda {

/// Runs the attention that cuDNN declines on this card, or on the artifact's.
/// The compiler plans none for the card that it is told of.
class PlainAttention {
public:
  explicit PlainAttention(int device) : device(device) {}

  /// Empty where cuDNN will do. That is so for both passes or for neither.
  Enqueue prepare(const Image &image, const fb::AttentionT &attention);

private:
  int device;
  Library library;
};

} // namespace quipc::runtime::cuda

#endif // QUIPC_RUNTIME_CUDA_PLAINATTENTION_H
