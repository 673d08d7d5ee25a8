#ifndef QUIPC_RUNTIME_CORE_OPTIONS_H
#define QUIPC_RUNTIME_CORE_OPTIONS_H

#include "quipc/Format/Artifact_generated.h"
#include "quipc/Runtime/quipc.h"

#include <array>
#include <chrono>
#include <optional>
#include <vector>

namespace quipc::runtime {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;
using Deadline = Clock::time_point;
using NcclId = std::array<std::byte, QUIPC_NCCL_ID_BYTES>;

constexpr Deadline never = Deadline::max();

inline Deadline deadlineIn(std::optional<Seconds> wait) {
  return wait ? Clock::now() + duration_cast<Clock::duration>(*wait) : never;
}

/// A `quipc_options` that suits its artifact, with the defaults filled in.
struct Options {
  fb::Target target;
  /// The CUDA ordinal of each device.
  std::vector<int> ordinals;
  quipc_link link;
  Seconds timeout;
  std::optional<Seconds> poll;
  size_t rank, ranks;
  std::vector<NcclId> ncclIds;
  quipc_all_reduce allReduce;
  void *allReduceContext;
  quipc_read_shard readShard;
  void *readShardContext;
  bool hasShards = false;

  size_t deviceCount() const { return ordinals.size(); }
};

/// Widens the options of a caller that was built with an older header.
quipc_options readOptions(const quipc_options *given);

Options checkOptions(const quipc_options &given, const fb::ArtifactT &artifact);

} // namespace quipc::runtime

#endif // QUIPC_RUNTIME_CORE_OPTIONS_H
