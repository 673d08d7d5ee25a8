#include "core/Profile.h"

#include "quipc/Format/Message.h"
#include "quipc/Format/Operands.h"

#include <algorithm>

namespace quipc::runtime {
namespace {

/// For a command that does not say.
quipc_timing describe(const fb::ArtifactT &artifact,
                      const fb::OperationUnion &operation, Profile &profile) {
  quipc_timing timing{};
  timing.dtype = QUIPC_U8;
  for (auto [region, view, use] : fb::listOperands(operation)) {
    timing.bytes += static_cast<double>(region.bytes());
    timing.dtype = view ? static_cast<quipc_dtype>(view->dtype) : timing.dtype;
  }
  auto name = [&](const char *kind, const auto &...parts) {
    timing.kind = kind;
    timing.name = profile.names.emplace_back(fb::concat(parts...)).c_str();
    return timing;
  };
  if (const fb::LaunchT *launch = operation.AsLaunch())
    return name("kernel", artifact.kernels[launch->kernel]->symbol);
  if (const fb::SendT *send = operation.AsSend())
    return name("send", "to stage ",
                artifact.channels[send->channel]->receiver);
  if (const fb::ReceiveT *receive = operation.AsReceive())
    return name("receive", "from stage ",
                artifact.channels[receive->channel]->sender);
  if (const fb::AllReduceT *reduce = operation.AsAllReduce())
    return name("all_reduce", fb::EnumNameCombiner(reduce->combiner));
  if (const fb::HostCopyT *copy = operation.AsHostCopy()) {
    timing.bytes = static_cast<double>(copy->source->bytes());
    return name("host_copy",
                artifact.segments[copy->source->segment()]->space ==
                        fb::Space::Host
                    ? "from the host"
                    : "to the host");
  }
  if (operation.AsAllGather())
    return name("all_gather", "");
  if (operation.AsReduceScatter())
    return name("reduce_scatter", "");
  return operation.AsAgree()
             ? name("agree", "")
             : name("call", fb::EnumNameOperation(operation.type));
}

quipc_timing describe(const fb::WorkT &work) {
  quipc_timing timing{};
  timing.kind = work.kind.c_str();
  timing.name = work.name.c_str();
  timing.bytes = work.bytes;
  timing.flops = work.flops;
  timing.dtype = static_cast<quipc_dtype>(work.dtype);
  return timing;
}

} // namespace

Profile describeRuns(const fb::ArtifactT &artifact,
                     const std::vector<Durations> &runs) {
  Profile profile;
  std::vector<double> samples(runs.size());
  for (size_t device = 0; device < artifact.devices; ++device) {
    for (size_t index = 0; index < runs.front()[device].size(); ++index) {
      for (size_t run = 0; run < runs.size(); ++run)
        samples[run] = runs[run][device][index].seconds;
      std::ranges::sort(samples);
      const fb::CommandT &step = *runs.front()[device][index].step;
      quipc_timing &timing = profile.timings.emplace_back(
          step.work ? describe(*step.work)
                    : describe(artifact, step.operation, profile));
      timing.device = device;
      timing.module = step.label.c_str();
      timing.seconds = samples[samples.size() / 2];
    }
  }
  return profile;
}

} // namespace quipc::runtime
