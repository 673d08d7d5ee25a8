#ifndef QUIPC_RUNTIME_CUDA_CONVOLUTIONLIBRARY_H
#define QUIPC_RUNTIME_CUDA_CONVOLUTIONLIBRARY_H

#include "cuda/Cudnn.h"

#include <map>

namespace quipc::runtime::cuda {

/// Convolutions through cuDNN. Equal problems share a plan.
class ConvolutionLibrary {
public:
  /// `cudnn` must outlive the library.
  explicit ConvolutionLibrary(Cudnn &cudnn) : cudnn(cudnn) {}

  Enqueue prepare(const Image &image, const fb::ConvolutionT &convolution);

private:
  class Plan;

  Cudnn &cudnn;
  std::map<std::vector<int64_t>, std::shared_ptr<const Plan>> plans;
};

} // namespace quipc::runtime::cuda

#endif // QUIPC_RUNTIME_CUDA_CONVOLUTIONLIBRARY_H
