#ifndef QUIPC_RUNTIME_CUDA_MATMULLIBRARY_H
#define QUIPC_RUNTIME_CUDA_MATMULLIBRARY_H

#include "cuda/Support.h"

namespace quipc::runtime::cuda {

/// Matrix products through cuBLASLt. Equal problems share a plan.
class MatmulLibrary {
public:
  MatmulLibrary();
  ~MatmulLibrary();

  Enqueue prepare(const Image &image, const fb::MatmulT &matmul);

private:
  struct State;
  std::unique_ptr<State> state;
};

} // namespace quipc::runtime::cuda

#endif // QUIPC_RUNTIME_CUDA_MATMULLIBRARY_H
