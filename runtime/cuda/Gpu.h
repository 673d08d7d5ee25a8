#ifndef QUIPC_RUNTIME_CUDA_GPU_H
#define QUIPC_RUNTIME_CUDA_GPU_H

#include "cuda/CudnnLibrary.h"
#include "cuda/MatmulLibrary.h"
#include "cuda/PlainAttention.h"
#include "cuda/ServiceKernels.h"

namespace quipc::runtime::cuda {

/// What the stages on one card share. Used only while that card is current.
struct Gpu {
  Gpu(int ordinal, int stages, int spareSms)
      : ordinal(ordinal), stages(stages), spareSms(spareSms),
        matmuls(ordinal, spareSms, stream.get()) {}

  /// Not during a capture, the first time.
  const ServiceKernels &getServices() {
    if (!services)
      services.emplace(ordinal);
    return *services;
  }

  int ordinal, stages;
  /// Long kernels leave this many SMs to those that wait for other devices.
  int spareSms;
  /// For set-up and capture. Idle between calls.
  Stream stream = createStream();
  MatmulLibrary matmuls;
  CudnnLibrary cudnn{ordinal, stream.get()};
  PlainAttention plainAttention{ordinal};

private:
  std::optional<ServiceKernels> services;
};

} // namespace quipc::runtime::cuda

#endif // QUIPC_RUNTIME_CUDA_GPU_H
