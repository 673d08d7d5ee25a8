#ifndef QUIPC_RUNTIME_CUDA_CUDNN_H
#define QUIPC_RUNTIME_CUDA_CUDNN_H

#include "cuda/Support.h"

#include <cudnn.h>

namespace quipc::runtime::cuda {

inline void checkCudnn(cudnnStatus_t status, const char *action) {
  if (status != CUDNN_STATUS_SUCCESS)
    throw Error(QUIPC_DEVICE_ERROR, "cuDNN cannot ", action, ": ",
                cudnnGetErrorString(status));
}

/// A cuDNN handle that is made only for the programs that need one.
class Cudnn {
public:
  /// For the current device. Not during a capture.
  cudnnHandle_t start() {
    if (!handle) {
      cudnnHandle_t created = nullptr;
      checkCudnn(cudnnCreate(&created), "start");
      handle.reset(created);
    }
    return handle.get();
  }

  cudnnHandle_t on(cudaStream_t stream) const {
    checkCudnn(cudnnSetStream(handle.get(), stream), "use a stream");
    return handle.get();
  }

private:
  Owned<cudnnHandle_t, cudnnDestroy> handle;
};

} // namespace quipc::runtime::cuda

#endif // QUIPC_RUNTIME_CUDA_CUDNN_H
