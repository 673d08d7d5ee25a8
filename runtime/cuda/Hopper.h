#ifndef QUIPC_RUNTIME_CUDA_HOPPER_H
#define QUIPC_RUNTIME_CUDA_HOPPER_H

#include "cuda/Kernels.h"
#include "kernels/Arguments.h"

#include <map>

namespace quipc::runtime::cuda {

/// What the kernels of kernels/ need from one card.
class Hopper {
public:
  /// They leave `spareSms` of its multiprocessors to other kernels.
  Hopper(int device, int spareSms) : device(device), spareSms(spareSms) {}

  /// Whether the card can run them, and the artifact was planned for them.
  bool serves(const fb::ArtifactT &artifact) const {
    return generationOf(device).hasOwnKernels &&
           target::getGeneration(artifact.gpu_arch).hasOwnKernels;
  }
  int countSms() const;

  /// Loads that code on first use.
  cudaKernel_t findKernel(const std::string &code, const char *symbol);
  /// Lets a kernel take all of a multiprocessor's shared memory.
  cudaKernel_t withAllMemory(cudaKernel_t kernel) const;

  /// One dimension of a 16-bit tensor. The first has adjacent elements.
  struct Axis {
    int64_t extent, stride;
    /// How much of it one copy moves.
    uint32_t box;
  };
  /// Whether the copy engine can address such a tensor.
  static bool canMap(const void *data, std::span<const Axis> axes);
  static hopper::TensorMap map(void *data, std::span<const Axis> axes);

private:
  int device, spareSms;
  std::map<std::string, Library> libraries;
};

} // namespace quipc::runtime::cuda

#endif // QUIPC_RUNTIME_CUDA_HOPPER_H
