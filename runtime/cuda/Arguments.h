#ifndef QUIPC_RUNTIME_CUDA_ARGUMENTS_H
#define QUIPC_RUNTIME_CUDA_ARGUMENTS_H

#include "core/Backend.h"

namespace quipc::runtime::cuda {

/// The bytes of a launch's `arguments`, with its addresses and tensor maps.
std::vector<uint8_t> fillArguments(const Image &image,
                                   const fb::LaunchT &launch);

} // namespace quipc::runtime::cuda

#endif // QUIPC_RUNTIME_CUDA_ARGUMENTS_H
