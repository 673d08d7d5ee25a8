#ifndef QUIPC_RUNTIME_CUDA_CONTEXT_H
#define QUIPC_RUNTIME_CUDA_CONTEXT_H

#include "cuda/Communicators.h"
#include "cuda/Gpu.h"
#include "links/Crew.h"
#include "links/Supervisor.h"

namespace quipc::runtime::cuda {

/// What all of a trainer's executables share.
struct Context {
  explicit Context(const Options &options);

  Gpu &gpuOf(size_t stage) const { return *gpus.at(options.ordinals[stage]); }

  Options options;
  std::map<int, OnDevice<Gpu>> gpus;
  PinnedMemory board;
  Communicators communicators{options};
  Supervisor supervisor;
  Crew crew{options.deviceCount(), /*callerJoins=*/true};
};

} // namespace quipc::runtime::cuda

#endif // QUIPC_RUNTIME_CUDA_CONTEXT_H
