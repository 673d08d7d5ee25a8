#ifndef QUIPC_RUNTIME_CUDA_JOINS_H
#define QUIPC_RUNTIME_CUDA_JOINS_H

#include "cuda/Gpu.h"

namespace quipc::runtime::cuda {

/// Runs adjacent commands with one kernel of kernels/Products.h, wherever that
/// is faster: products that add up in place, and the launch that joins them.
///
/// `commands` holds what runs each command alone. Of those that are joined, the
/// last gets all the work and the others become empty. Timing writes to the
/// arena.
void joinCommands(Gpu &gpu, const Image &image, const Kernels &kernels,
                  const fb::ProgramT &part, std::vector<Enqueue> &commands);

} // namespace quipc::runtime::cuda

#endif // QUIPC_RUNTIME_CUDA_JOINS_H
