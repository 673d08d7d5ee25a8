#ifndef QUIPC_RUNTIME_CUDA_SERVICEKERNELS_H
#define QUIPC_RUNTIME_CUDA_SERVICEKERNELS_H

#include "cuda/Kernels.h"
#include "cuda/ServiceArguments.h"
#include "links/Route.h"

namespace quipc::runtime::cuda {

/// An errand has only one block, so larger copies are left to CUDA.
constexpr size_t mostErrandBytes = 256 << 10;

/// The kernels of ServiceKernels.cu.
class ServiceKernels {
public:
  explicit ServiceKernels(int device);

  void signal(Signal signal, cudaStream_t stream) const;
  /// Either side may be a peer's memory or the host's.
  void copy(Copy copy, cudaStream_t stream) const;
  /// The first does a run's errands, and the second reports its status.
  void beginRun(ErrandRing ring, cudaStream_t stream) const;
  void endRun(ErrandRing ring, cudaStream_t stream) const;
  /// Adds a kernel that does what a memset node does.
  cudaGraphNode_t addFill(cudaGraph_t graph,
                          std::span<const cudaGraphNode_t> after,
                          cudaMemsetParams memset) const;
  /// Reads the GPU's clock.
  void stamp(protocol::Word *nanoseconds, cudaStream_t stream) const;

private:
  Library library;
  cudaKernel_t signalKernel, copyKernel, beginKernel, endKernel, fillKernel,
      stampKernel;
};

} // namespace quipc::runtime::cuda

#endif // QUIPC_RUNTIME_CUDA_SERVICEKERNELS_H
