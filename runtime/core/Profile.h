#ifndef QUIPC_RUNTIME_CORE_PROFILE_H
#define QUIPC_RUNTIME_CORE_PROFILE_H

#include "core/Backend.h"

#include <list>

namespace quipc::runtime {

struct Profile {
  std::vector<quipc_timing> timings;
  /// The text that the timings point to, where the artifact does not hold it.
  std::list<std::string> names;
};

/// Describes each step, with its median time over the runs.
Profile describeRuns(const fb::ArtifactT &artifact,
                     const std::vector<Durations> &runs);

} // namespace quipc::runtime

#endif // QUIPC_RUNTIME_CORE_PROFILE_H
