//===- HostLink.h - The values that the link can carry for free -*- C++ -*-===//

#ifndef QUIPC_LIB_FUSION_HOSTLINK_H
#define QUIPC_LIB_FUSION_HOSTLINK_H

#include "Playback.h"

namespace quipc::recomputation {

/// An instance that only waits during some event.
struct IdleValue {
  unsigned instance;
  /// Of computing it again, for each byte that this frees. It may be infinite.
  double timePerByte;
};

/// Leaves out those that are not worth a copy beside the others.
void dropSmall(std::vector<IdleValue> &values, const Problem &problem,
               const Playback &playback);

/// Parks the dearest of the values that are idle during `event`, as far as
/// their copies can run beside the kernels before and after it.
std::vector<Parking> fillHostLink(const Problem &problem,
                                  const Playback &playback, unsigned event,
                                  llvm::MutableArrayRef<IdleValue> values,
                                  int64_t limit);

} // namespace quipc::recomputation

#endif // QUIPC_LIB_FUSION_HOSTLINK_H
