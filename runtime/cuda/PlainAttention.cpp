#include "cuda/PlainAttention.h"

#include "cuda/PlainAttentionArguments.h"
#include "quipc/Format/Layout.h"
#include "quipc/Target/Libraries.h"

namespace quipc::runtime::cuda {
namespace {

using namespace plain_attention;

Arguments describeTensors(const Image &image, const fb::AttentionT &call) {
  auto address = [&](const std::unique_ptr<fb::ViewT> &view) -> void * {
    return view ? image.address(*view) : nullptr;
  };
  auto heads = [&](const std::unique_ptr<fb::ViewT> &view) {
    return view ? Heads{static_cast<unsigned short *>(address(view)),
                        view->strides[0], view->strides[1], view->strides[2],
                        static_cast<int>(view->shape[3])}
                : Heads{};
  };
  return {.query = heads(call.query),
          .key = heads(call.key),
          .value = heads(call.value),
          .output = heads(call.output),
          .gradOutput = heads(call.grad_output),
          .gradQuery = heads(call.grad_query),
          .gradKey = heads(call.grad_key),
          .gradValue = heads(call.grad_value),
          .bias = static_cast<unsigned short *>(address(call.bias)),
          .seed = static_cast<unsigned long long *>(address(call.seed)),
          .stats = static_cast<float *>(address(call.stats)),
          .batches = call.query->shape[0],
          .heads = call.query->shape[2],
          .keyHeads = call.key->shape[2],
          .queries = call.query->shape[1],
          .keys = call.key->shape[1],
          .biasBatches = call.bias ? call.bias->shape[0] : 0,
          .biasHeads = call.bias ? call.bias->shape[1] : 0,
          .scale = call.scale,
          .dropout = call.dropout,
          .causal = call.causal,
          .isBf16 = call.query->dtype == fb::DType::BF16};
}

} // namespace

Enqueue PlainAttention::prepare(const Image &image,
                                const fb::AttentionT &attention) {
  Arguments args = describeTensors(image, attention);
  target::Attention asked{args.batches,      args.heads,
                          args.keyHeads,     args.queries,
                          args.keys,         args.query.size,
                          args.value.size,   args.bias != nullptr,
                          args.dropout != 0, image.artifact->deterministic};
  auto isDeclined = [&](unsigned capability) {
    return !target::findObstacle(target::getGeneration(capability), asked)
                .empty();
  };
  if (!isDeclined(capabilityOf(device)) &&
      !isDeclined(image.artifact->gpu_arch))
    return {};
  if (std::max(asked.size, asked.valueSize) > largestHead)
    throw Error(QUIPC_INVALID_ARTIFACT,
                "no card has attention with heads of more than ", largestHead);

  if (!library)
    library = loadPortableCode("plain_attention", device);
  auto launch = [&](const char *symbol, int64_t heads, int64_t length) {
    return Launch{findKernel(library, symbol),
                  static_cast<unsigned>(fb::divideUp(
                      asked.batches * heads * length, rowsPerBlock)),
                  lanes * rowsPerBlock};
  };
  std::vector<Launch> launches;
  if (attention.grad_output)
    launches = {
        launch("quipc_plain_attention_queries", args.heads, args.queries),
        launch("quipc_plain_attention_keys", args.keyHeads, args.keys)};
  else
    launches = {launch("quipc_plain_attention", args.heads, args.queries)};
  return [launches, args](cudaStream_t stream) mutable {
    void *parameter = &args;
    for (const Launch &each : launches)
      each.enqueue(&parameter, stream);
  };
}

} // namespace quipc::runtime::cuda
