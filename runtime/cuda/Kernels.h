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
  /// The kernel takes a pointer for each of `operands` after `parameters`.
  void enqueue(std::vector<void *> parameters, std::vector<void *> operands,
               cudaStream_t stream) const;
};

std::vector<void *> addressesOf(const Image &image, const fb::LaunchT &launch);

/// An artifact's generated kernels, in the form that the device can run.
class Kernels {
public:
  Kernels(const fb::ArtifactT &artifact, int device);

  Enqueue prepare(const Image &image, const fb::LaunchT &launch) const;
  cudaKernel_t find(uint32_t codeObject, const std::string &symbol) const;

private:
  bool usesCubins;
  std::vector<Library> libraries;
  std::vector<cudaKernel_t> functions;
};

} // namespace quipc::runtime::cuda

#endif // QUIPC_RUNTIME_CUDA_KERNELS_H
