#ifndef QUIPC_RUNTIME_CUDA_MATMULLIBRARY_H
#define QUIPC_RUNTIME_CUDA_MATMULLIBRARY_H

#include "cuda/Support.h"

namespace quipc::runtime::cuda {

/// Matrix products through cuBLASLt. Equal problems share a plan.
class MatmulLibrary {
public:
  /// `setupStream` must outlive the library. Products leave `spareSms` of the
  /// device's multiprocessors to other kernels.
  MatmulLibrary(int device, int spareSms, cudaStream_t setupStream);
  ~MatmulLibrary();

  /// May time algorithms, for which it writes to the arena of that device.
  Enqueue prepare(const Image &image, size_t device, const fb::MatmulT &matmul);
  /// All but the problem on which the fastest way to multiply depends.
  const std::string &describeSetting();

private:
  struct State;
  std::unique_ptr<State> state;
};

} // namespace quipc::runtime::cuda

#endif // QUIPC_RUNTIME_CUDA_MATMULLIBRARY_H
