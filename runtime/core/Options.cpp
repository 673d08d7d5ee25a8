#include "core/Options.h"

#include "core/Error.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <numeric>

namespace quipc::runtime {
namespace {

constexpr double defaultTimeout = 600;
/// Keeps deadlines within the clock's range.
constexpr double longestWait = 1e9;

Seconds checkSeconds(double seconds, const char *name) {
  requireArgument(seconds > 0, name, " must be a positive number of seconds");
  return Seconds(std::min(seconds, longestWait));
}

Seconds chooseTimeout(double given) {
  if (given != 0)
    return checkSeconds(given, "timeout_seconds");
  const char *text = std::getenv("QUIPC_TIMEOUT");
  if (!text)
    return Seconds(defaultTimeout);
  char *end = nullptr;
  double seconds = std::strtod(text, &end);
  return checkSeconds(*end ? 0 : seconds, "QUIPC_TIMEOUT");
}

quipc_link chooseLink(quipc_link given) {
  requireArgument(given >= QUIPC_LINK_AUTOMATIC && given <= QUIPC_LINK_STAGED,
                  "unknown kind of link ", given);
  const char *text = std::getenv("QUIPC_LINK");
  if (given != QUIPC_LINK_AUTOMATIC || !text)
    return given;
  std::string_view name = text;
  requireArgument(name == "peer" || name == "staged",
                  "QUIPC_LINK must be 'peer' or 'staged', not '", name, "'");
  return name == "peer" ? QUIPC_LINK_PEER : QUIPC_LINK_STAGED;
}

std::vector<int> chooseOrdinals(const quipc_options &given,
                                const fb::ArtifactT &artifact) {
  std::vector<int> ordinals(artifact.devices);
  if (given.devices) {
    requireArgument(given.device_count == artifact.devices,
                    "the artifact was compiled for ", artifact.devices,
                    " devices, and ", given.device_count, " were given");
    std::copy_n(given.devices, ordinals.size(), ordinals.begin());
  } else if (artifact.target == fb::Target::Cuda) {
    std::iota(ordinals.begin(), ordinals.end(), 0);
  }
  for (int ordinal : ordinals)
    requireArgument(artifact.target != fb::Target::Cpu || ordinal == 0,
                    "the CPU target has only device 0, not ", ordinal);
  return ordinals;
}

} // namespace

quipc_options readOptions(const quipc_options *given) {
  quipc_options options{};
  if (given) {
    requireArgument(given->size >= sizeof given->size,
                    "quipc_options.size must be the size of the structure");
    const auto *bytes = reinterpret_cast<const char *>(given);
    size_t known = std::min(given->size, sizeof options);
    requireArgument(std::all_of(bytes + known, bytes + given->size,
                                [](char byte) { return byte == 0; }),
                    "an option is set that needs a newer runtime");
    std::memcpy(&options, given, known);
  }
  return options;
}

Options checkOptions(const quipc_options &given,
                     const fb::ArtifactT &artifact) {
  Options options{artifact.target,        chooseOrdinals(given, artifact),
                  chooseLink(given.link), chooseTimeout(given.timeout_seconds),
                  std::nullopt,           given.rank,
                  artifact.ranks,         {},
                  given.all_reduce,       given.all_reduce_context,
                  given.read_shard,       given.read_shard_context};
  if (given.poll_seconds != 0)
    options.poll = checkSeconds(given.poll_seconds, "poll_seconds");
  requireArgument(given.rank < artifact.ranks, "rank ", given.rank,
                  " does not exist: the artifact was compiled for ",
                  artifact.ranks);
  if (artifact.ranks == 1)
    return options;

  options.hasShards =
      std::ranges::any_of(artifact.tensors, [](const auto &tensor) {
        return tensor->shard_elements != 0;
      });
  bool usesNccl = artifact.target == fb::Target::Cuda;
  requireArgument(usesNccl ? given.nccl_ids != nullptr
                           : given.all_reduce != nullptr,
                  "an artifact of ", artifact.ranks, " ranks needs the option ",
                  usesNccl ? "nccl_ids" : "all_reduce");
  if (usesNccl) {
    options.ncclIds.resize(artifact.devices);
    std::memcpy(options.ncclIds.data(), given.nccl_ids,
                artifact.devices * sizeof(NcclId));
  }
  return options;
}

} // namespace quipc::runtime
