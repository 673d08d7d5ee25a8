#ifndef QUIPC_RUNTIME_CORE_PLACEMENT_H
#define QUIPC_RUNTIME_CORE_PLACEMENT_H

#include "core/Backend.h"
#include "core/Error.h"

namespace quipc::runtime {

template <typename... Parts>
void requireSameState(bool holds, const Parts &...difference) {
  if (!holds)
    throw Error(QUIPC_STATE_DIFFERS, "cannot reload: ", difference...);
}

/// Gives segments the memory that exists already: kept from `previous`, which
/// is null for a new trainer, or else lent by the caller.
Image placeSegments(const std::shared_ptr<const Catalog> &catalog,
                    void *const *lent, const Image *previous,
                    const Options &options, Backend &backend);

/// Lets go of the segments that a refresh and a run fill anew.
void releaseScratch(Image &image);

/// A module tensor that is new to its device takes its values from `previous`.
void allocateMissing(Image &image, const Image *previous, Backend &backend);

/// Copies weights and the optimizer's state from each first replica to the
/// rest.
void fillReplicas(const Image &image, Backend &backend);

/// A copy on the host of all that a run changes and a refresh cannot derive.
class Snapshot {
public:
  Snapshot(const Image &image, Backend &backend);

  void restore(Backend &backend) const;

private:
  struct Part {
    size_t device;
    std::byte *address;
    std::vector<std::byte> contents;
  };
  std::vector<Part> parts;
};

} // namespace quipc::runtime

#endif // QUIPC_RUNTIME_CORE_PLACEMENT_H
