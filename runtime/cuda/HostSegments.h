#ifndef QUIPC_RUNTIME_CUDA_HOSTSEGMENTS_H
#define QUIPC_RUNTIME_CUDA_HOSTSEGMENTS_H

#include "core/Backend.h"

namespace quipc::runtime::cuda {

/// Zeroed and pinned memory, at an address that holds on every device too.
/// `device` must be current.
Memory allocateHostSegment(size_t bytes, int device);

} // namespace quipc::runtime::cuda

#endif // QUIPC_RUNTIME_CUDA_HOSTSEGMENTS_H
