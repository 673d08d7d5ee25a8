#ifndef QUIPC_RUNTIME_CUDA_ATTENTIONLIBRARY_H
#define QUIPC_RUNTIME_CUDA_ATTENTIONLIBRARY_H

#include "cuda/Cudnn.h"
#include "cuda/CudnnGraph.h"

#include <future>

namespace quipc::runtime::cuda {

/// Attention through cuDNN. Equal problems share a plan.
class AttentionLibrary {
public:
  /// Both must outlive the library. The stream is idle during `prepare`.
  AttentionLibrary(int device, Cudnn &cudnn, cudaStream_t setupStream)
      : device(device), cudnn(cudnn), setupStream(setupStream) {}

  /// cuDNN compiles each plan, so they are built side by side in the
  /// background.
  Enqueue prepare(const Image &image, const fb::AttentionT &attention);
  void waitForPlans() const;

private:
  std::shared_future<CudnnGraph> planFor(const AttentionProblem &problem);
  /// Device memory that holds these values for as long as the library lives.
  void *constant(const std::vector<int32_t> &values);

  int device;
  Cudnn &cudnn;
  cudaStream_t setupStream;
  std::map<AttentionProblem, std::shared_future<CudnnGraph>> plans;
  std::map<std::vector<int32_t>, Memory> constants;
};

} // namespace quipc::runtime::cuda

#endif // QUIPC_RUNTIME_CUDA_ATTENTIONLIBRARY_H
