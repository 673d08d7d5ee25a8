#ifndef QUIPC_RUNTIME_CUDA_CUDNNLIBRARY_H
#define QUIPC_RUNTIME_CUDA_CUDNNLIBRARY_H

#include "cuda/CudnnGraph.h"
#include "cuda/Support.h"

#include <future>

namespace quipc::runtime::cuda {

/// Attention and convolutions through cuDNN, on one card. Equal problems share
/// a plan.
class CudnnLibrary {
public:
  /// The stream outlives the library, and is idle during `prepare`.
  CudnnLibrary(int device, cudaStream_t setupStream)
      : device(device), setupStream(setupStream) {}

  /// cuDNN compiles plans, so they are built side by side in the background.
  const std::shared_future<CudnnGraph> &planFor(const CudnnProblem &problem);
  /// `workspace` holds what the call's plan needs.
  Enqueue prepare(const Image &image, const CudnnCall &call, void *workspace);

private:
  /// Device memory that holds these values for as long as the library lives.
  void *constant(const std::vector<int32_t> &values);

  int device;
  cudaStream_t setupStream;
  /// Made only for the programs that need one. Planning does not change it.
  Owned<cudnnHandle_t, cudnnDestroy> handle;
  std::map<CudnnProblem, std::shared_future<CudnnGraph>> plans;
  std::map<std::vector<int32_t>, Memory> constants;
};

} // namespace quipc::runtime::cuda

#endif // QUIPC_RUNTIME_CUDA_CUDNNLIBRARY_H
