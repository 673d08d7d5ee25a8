#ifndef QUIPC_RUNTIME_CUDA_CHANNELS_H
#define QUIPC_RUNTIME_CUDA_CHANNELS_H

#include "cuda/Context.h"

namespace quipc::runtime::cuda {

/// The memory of an artifact's links. A channel's slots lie on the sender if
/// the receiver can read them there, and else in pinned host memory. A pattern
/// has crossed each channel.
class Channels {
public:
  Channels(Context &context, const fb::ArtifactT &artifact);

  const Wiring &getWiring() const { return wiring; }

private:
  PinnedMemory counters;
  Wiring wiring;
};

} // namespace quipc::runtime::cuda

#endif // QUIPC_RUNTIME_CUDA_CHANNELS_H
