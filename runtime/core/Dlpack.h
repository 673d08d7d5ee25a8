#ifndef QUIPC_RUNTIME_CORE_DLPACK_H
#define QUIPC_RUNTIME_CORE_DLPACK_H

#include "core/Backend.h"

namespace quipc::runtime {

/// Returns a new DLManagedTensor that shares ownership of the tensor's segment.
void *exportDlpack(const Image &image, const fb::TensorT &tensor, int device);

} // namespace quipc::runtime

#endif // QUIPC_RUNTIME_CORE_DLPACK_H
