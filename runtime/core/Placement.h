#ifndef QUIPC_RUNTIME_CORE_PLACEMENT_H
#define QUIPC_RUNTIME_CORE_PLACEMENT_H

#include "core/Backend.h"

namespace quipc::runtime {

/// Finds memory for each segment: kept from `previous`, which is null for a new
/// trainer, or else lent by the caller, or else allocated.
Image placeSegments(std::shared_ptr<const fb::ArtifactT> artifact,
                    void *const *lent, const Image *previous, Backend &backend);

} // namespace quipc::runtime

#endif // QUIPC_RUNTIME_CORE_PLACEMENT_H
