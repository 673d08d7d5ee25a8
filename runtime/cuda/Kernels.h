#ifndef QUIPC_RUNTIME_CUDA_KERNELS_H
#define QUIPC_RUNTIME_CUDA_KERNELS_H

#include "cuda/Support.h"

namespace quipc::runtime::cuda {

using Library = Owned<cudaLibrary_t, cudaLibraryUnload>;

/// From a cubin or PTX.
Library loadLibrary(const void *code);
cudaKernel_t findKernel(const Library &library, const char *symbol);

/// An artifact's generated kernels, in the form that the device can run.
class Kernels {
public:
  Kernels(const fb::ArtifactT &artifact, int device);

  Enqueue prepare(const Image &image, const fb::LaunchT &launch) const;

private:
  bool usesCubins;
  std::vector<Library> libraries;
  std::vector<cudaKernel_t> functions;
};

} // namespace quipc::runtime::cuda

#endif // QUIPC_RUNTIME_CUDA_KERNELS_H
