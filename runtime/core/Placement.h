#ifndef QUIPC_RUNTIME_CORE_PLACEMENT_H
#define QUIPC_RUNTIME_CORE_PLACEMENT_H

#include "core/Backend.h"

namespace quipc::runtime {

/// Gives segments the memory that exists already: kept from `previous`, which
/// is null for a new trainer, or else lent by the caller.
Image placeSegments(std::shared_ptr<const fb::ArtifactT> artifact,
                    void *const *lent, const Image *previous, Backend &backend);

/// Lets go of the segments that a refresh and a run fill anew.
void releaseScratch(Image &image);

void allocateMissing(Image &image, Backend &backend);

} // namespace quipc::runtime

#endif // QUIPC_RUNTIME_CORE_PLACEMENT_H
