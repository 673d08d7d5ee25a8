#ifndef QUIPC_RUNTIME_CUDA_CHOICES_H
#define QUIPC_RUNTIME_CUDA_CHOICES_H

#include "cuda/CudnnProblem.h"
#include "cuda/Gpu.h"

namespace quipc::runtime::cuda {

/// A launch, a library call or a link.
struct Step {
  const fb::CommandT *command;
  /// Null until it is prepared.
  Enqueue enqueue{};
  std::optional<CudnnCall> cudnnCall{};
  /// Whether it needs more workspace on this card than the artifact reserves.
  bool overflows = false;
};

/// The steps of one alternative, or a command that is no choice.
using Way = std::vector<Step>;

/// The ways to run `command` between which the card has to choose. There is at
/// least one.
std::vector<Way> listWays(const fb::CommandT &command, const Kernels &kernels);

/// Leaves the fastest way of each command whose steps are all prepared.
void chooseWays(Gpu &gpu, const Image &image,
                std::span<std::vector<Way>> commands);

} // namespace quipc::runtime::cuda

#endif // QUIPC_RUNTIME_CUDA_CHOICES_H
