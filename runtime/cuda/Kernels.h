#ifndef QUIPC_RUNTIME_CUDA_KERNELS_H
#define QUIPC_RUNTIME_CUDA_KERNELS_H

#include "cuda/Driver.h"
#include "quipc/Target/Cards.h"

namespace quipc::runtime::cuda {

void unloadLibrary(CUlibrary library);
using Library = Owned<CUlibrary, unloadLibrary>;

/// 90 for sm_90.
unsigned capabilityOf(int device);
inline const target::Generation &generationOf(int device) {
  return target::getGeneration(capabilityOf(device));
}

/// What OwnCode.cmake has compiled under that name, or null.
const void *findOwnCode(std::string_view name);
/// From a cubin or PTX.
Library loadLibrary(const void *code);
/// The form of that own code which the device can run.
Library loadPortableCode(std::string_view name, int device);
cudaKernel_t findKernel(const Library &library, const char *symbol);

void reserveSharedMemory(cudaKernel_t kernel, uint32_t bytes, int device);

struct Launch {
  cudaKernel_t kernel;
  unsigned blocks, threads, sharedBytes = 0;
  /// Whether it waits for the kernels before it by itself, and so may start
  /// early.
  bool awaitsProducers = false;

  void enqueue(void **parameters, cudaStream_t stream) const;
};

/// An artifact's kernels, in the form that the device can run.
class Kernels {
public:
  /// Resident kernels leave `spareSms` of the device's SMs to others.
  Kernels(const fb::ArtifactT &artifact, int device, int spareSms);

  /// False for a kernel that is specific to another card.
  bool canRun(const fb::LaunchT &launch) const {
    return launches[launch.kernel].kernel != nullptr;
  }
  Enqueue prepare(const Image &image, const fb::LaunchT &launch) const;

private:
  Error describeMismatch(const fb::ArtifactT &artifact) const;

  int device;
  std::vector<Library> libraries;
  /// For each kernel.
  std::vector<Launch> launches;
};

} // namespace quipc::runtime::cuda

#endif // QUIPC_RUNTIME_CUDA_KERNELS_H
