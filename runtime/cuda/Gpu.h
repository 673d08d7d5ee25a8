#ifndef QUIPC_RUNTIME_CUDA_GPU_H
#define QUIPC_RUNTIME_CUDA_GPU_H

#include "cuda/AttentionLibrary.h"
#include "cuda/ConvolutionLibrary.h"
#include "cuda/Hopper.h"
#include "cuda/MatmulLibrary.h"
#include "cuda/ServiceKernels.h"

namespace quipc::runtime::cuda {

/// What the stages on one card share. Used only while that card is current.
struct Gpu {
  Gpu(int ordinal, int stages, int spareSms)
      : ordinal(ordinal), stages(stages),
        matmuls(ordinal, spareSms, stream.get()), hopper(ordinal, spareSms) {}

  /// Not during a capture, the first time.
  const ServiceKernels &getServices() {
    if (!services)
      services.emplace();
    return *services;
  }

  int ordinal, stages;
  /// For set-up and capture. Idle between calls.
  Stream stream = createStream();
  MatmulLibrary matmuls;
  Hopper hopper;
  Cudnn cudnn;
  AttentionLibrary attentions{ordinal, cudnn, stream.get()};
  ConvolutionLibrary convolutions{cudnn};

private:
  std::optional<ServiceKernels> services;
};

} // namespace quipc::runtime::cuda

#endif // QUIPC_RUNTIME_CUDA_GPU_H
