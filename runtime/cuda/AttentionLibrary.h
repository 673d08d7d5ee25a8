#ifndef QUIPC_RUNTIME_CUDA_ATTENTIONLIBRARY_H
#define QUIPC_RUNTIME_CUDA_ATTENTIONLIBRARY_H

#include "cuda/CudnnGraph.h"
#include "cuda/Support.h"

namespace quipc::runtime::cuda {

/// Attention through cuDNN. Equal problems share a plan.
class AttentionLibrary {
public:
  /// `setupStream` must outlive the library, and be idle during `prepare`.
  explicit AttentionLibrary(cudaStream_t setupStream)
      : setupStream(setupStream) {}

  Enqueue prepare(const Image &image, const fb::AttentionT &attention);

private:
  /// Device memory that holds these values for as long as the library lives.
  void *constant(const std::vector<int32_t> &values);

  cudaStream_t setupStream;
  Owned<cudnnHandle_t, cudnnDestroy> handle;
  std::map<AttentionProblem, CudnnGraph> plans;
  std::map<std::vector<int32_t>, Memory> constants;
};

} // namespace quipc::runtime::cuda

#endif // QUIPC_RUNTIME_CUDA_ATTENTIONLIBRARY_H
