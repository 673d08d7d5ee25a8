#include "core/Profile.h"

#include "quipc/Format/Layout.h"
#include "quipc/Format/Message.h"

#include <algorithm>
#include <optional>
#include <utility>

namespace quipc::runtime {
namespace {

struct Work {
  const char *kind;
  std::string name;
  double bytes = 0, flops = 0;
  fb::DType dtype = fb::DType::U8;
};

double countOf(const fb::ViewT &view) {
  return static_cast<double>(fb::elementCount(view));
}

/// A broadcast axis is counted once.
template <typename... Views>
double bytesOf(const Views &...views) {
  double total = 0;
  for (const fb::ViewT *view : {views.get()...}) {
    if (!view)
      continue;
    auto bytes = static_cast<double>(fb::elementBytes(view->dtype));
    for (size_t axis = 0; axis < view->shape.size(); ++axis)
      bytes *= view->strides[axis] ? static_cast<double>(view->shape[axis]) : 1;
    total += bytes;
  }
  return total;
}

Work describe(const fb::ArtifactT &artifact, const fb::LaunchT &launch) {
  Work work{"kernel", artifact.kernels[launch.kernel]->symbol};
  for (const fb::Region &operand : launch.operands)
    work.bytes += static_cast<double>(operand.bytes());
  return work;
}

Work describe(const fb::MatmulT &matmul) {
  return {"matmul",
          fb::concat(fb::listText(matmul.lhs->shape), " x ",
                     fb::listText(matmul.rhs->shape)),
          bytesOf(matmul.lhs, matmul.rhs, matmul.addend, matmul.result),
          2 * countOf(*matmul.result) *
              static_cast<double>(matmul.lhs->shape[2]),
          matmul.lhs->dtype};
}

Work describe(const fb::AttentionT &attention) {
  bool isBackward = attention.grad_output != nullptr;
  // The backward pass has five products to the forward pass's two.
  double flops = 2 * (countOf(*attention.query) + countOf(*attention.output)) *
                 static_cast<double>(attention.key->shape[1]) *
                 (attention.causal ? 0.5 : 1) * (isBackward ? 2.5 : 1);
  return {"attention",
          fb::concat(isBackward ? "backward " : "forward ",
                     fb::listText(attention.query->shape), " on ",
                     fb::listText(attention.key->shape)),
          bytesOf(attention.query, attention.key, attention.value,
                  attention.bias, attention.output, attention.stats,
                  attention.grad_output, attention.grad_query,
                  attention.grad_key, attention.grad_value),
          flops, attention.query->dtype};
}

Work describe(const fb::ConvolutionT &convolution) {
  const fb::ViewT &filter = *convolution.filter;
  return {"convolution",
          fb::concat(fb::EnumNameComputed(convolution.computed), " of ",
                     fb::listText(convolution.input->shape), " * ",
                     fb::listText(filter.shape)),
          bytesOf(convolution.input, convolution.filter, convolution.output),
          2 * countOf(*convolution.output) * countOf(filter) /
              static_cast<double>(filter.shape[0]),
          filter.dtype};
}

Work describe(const fb::ArtifactT &artifact,
              const fb::OperationUnion &operation) {
  if (const fb::LaunchT *launch = operation.AsLaunch())
    return describe(artifact, *launch);
  if (const fb::MatmulT *matmul = operation.AsMatmul())
    return describe(*matmul);
  if (const fb::AttentionT *attention = operation.AsAttention())
    return describe(*attention);
  if (const fb::ConvolutionT *convolution = operation.AsConvolution())
    return describe(*convolution);
  if (const fb::SendT *send = operation.AsSend())
    return {"send",
            fb::concat("to stage ", artifact.channels[send->channel]->receiver),
            static_cast<double>(send->data->bytes())};
  if (const fb::ReceiveT *receive = operation.AsReceive())
    return {
        "receive",
        fb::concat("from stage ", artifact.channels[receive->channel]->sender),
        static_cast<double>(receive->data->bytes())};
  if (const fb::AllReduceT *reduce = operation.AsAllReduce())
    return {"all_reduce", fb::EnumNameCombiner(reduce->combiner),
            bytesOf(reduce->data), 0, reduce->data->dtype};
  return {"agree", ""};
}

} // namespace

Profile describeRuns(const fb::ArtifactT &artifact, const Program &program,
                     const std::vector<Durations> &runs) {
  Profile profile;
  std::vector<double> samples(runs.size());
  for (const fb::ProgramT *part : program.parts) {
    std::optional<Work> joined;
    for (size_t index = 0; index < part->commands.size(); ++index) {
      for (size_t run = 0; run < runs.size(); ++run)
        samples[run] = runs[run][part->device][index];
      std::ranges::sort(samples);
      const fb::CommandT &command = *part->commands[index];
      Work work = describe(artifact, command.operation);
      if (std::optional<Work> earlier = std::exchange(joined, std::nullopt))
        work = {earlier->kind, earlier->name + " + " + work.name,
                earlier->bytes + work.bytes, earlier->flops + work.flops,
                earlier->dtype};
      if (samples.front() == joinedToNext) {
        joined = std::move(work);
        continue;
      }
      profile.timings.push_back(
          {part->device, work.kind,
           profile.names.emplace_back(std::move(work.name)).c_str(),
           command.label.c_str(), samples[samples.size() / 2], work.bytes,
           work.flops, static_cast<quipc_dtype>(work.dtype)});
    }
  }
  return profile;
}

} // namespace quipc::runtime
