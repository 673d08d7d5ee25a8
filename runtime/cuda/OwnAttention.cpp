#include "cuda/OwnAttention.h"

#include "core/Error.h"
#include "quipc/Format/Layout.h"

#include <algorithm>
#include <array>
#include <utility>

namespace quipc::runtime::cuda {
namespace {

using namespace hopper::attention;

/// The rows of a tile of sums.
constexpr int sumRows = 64;

int countTiles(int64_t length, int tile) {
  return static_cast<int>(fb::divideUp(length, tile));
}

int paddedSize(const Arguments &args) {
  return countTiles(args.size, hopper::panelColumns) * hopper::panelColumns;
}

std::array<Hopper::Axis, 4> axesOf(const fb::ViewT &view,
                                   uint32_t tileRows = 1) {
  return {{{view.shape[3], view.strides[3], hopper::panelColumns},
           {view.shape[1], view.strides[1], tileRows},
           {view.shape[2], view.strides[2], 1},
           {view.shape[0], view.strides[0], 1}}};
}

/// Dropout needs cuDNN's random numbers, and sums in global memory have no
/// fixed order.
bool isSupported(const Image &image, const fb::AttentionT &call) {
  if (!call.grad_output || call.dropout != 0 || image.artifact->deterministic)
    return false;
  int64_t size = call.query->shape[3];
  return size <= largestHead && size % 8 == 0 && call.value->shape[3] == size &&
         (!call.bias ||
          reinterpret_cast<uintptr_t>(image.address(*call.bias)) % 16 == 0) &&
         std::ranges::all_of(
             std::array{call.query.get(), call.key.get(), call.value.get(),
                        call.output.get(), call.grad_output.get(),
                        call.grad_query.get(), call.grad_key.get(),
                        call.grad_value.get()},
             [&](const fb::ViewT *view) {
               return Hopper::canMap(image.address(*view), axesOf(*view));
             });
}

Arguments describeTensors(const Image &image, const fb::AttentionT &call) {
  auto map = [&](const fb::ViewT &view, uint32_t tileRows) {
    return Hopper::map(image.address(view), axesOf(view, tileRows));
  };
  auto heads = [&](const fb::ViewT &view) {
    return Heads{image.address(view), view.strides[0], view.strides[1],
                 view.strides[2]};
  };
  auto extent = [](const auto &view, size_t axis) {
    return view ? static_cast<int>(view->shape[axis]) : 0;
  };
  return {.queryMap = map(*call.query, tileQueries),
          .keyMap = map(*call.key, tileKeys),
          .valueMap = map(*call.value, tileKeys),
          .gradOutputMap = map(*call.grad_output, tileQueries),
          .output = heads(*call.output),
          .gradOutput = heads(*call.grad_output),
          .gradQuery = heads(*call.grad_query),
          .gradKey = heads(*call.grad_key),
          .gradValue = heads(*call.grad_value),
          .stats = reinterpret_cast<const float *>(image.address(*call.stats)),
          .bias = call.bias ? image.address(*call.bias) : nullptr,
          .batches = extent(call.query, 0),
          .heads = extent(call.query, 2),
          .keyHeads = extent(call.key, 2),
          .queries = extent(call.query, 1),
          .keys = extent(call.key, 1),
          .size = extent(call.query, 3),
          .biasBatches = extent(call.bias, 0),
          .biasHeads = extent(call.bias, 1),
          .queryTiles = countTiles(call.query->shape[1], tileQueries),
          .keyTiles = countTiles(call.key->shape[1], tileKeys),
          .scale = call.scale,
          .causal = call.causal};
}

int64_t countQueryTiles(const Arguments &args) {
  return int64_t{args.batches} * args.heads * args.queryTiles;
}
int64_t countKeyTiles(const Arguments &args) {
  return int64_t{args.batches} * args.keyHeads * args.keyTiles;
}
int64_t countBiasTiles(const Arguments &args) {
  return int64_t{args.biasBatches} * args.biasHeads * args.keyTiles *
         args.queryTiles;
}
/// The tiles of sums for the keys, and so for the values.
int64_t countKeySums(const Arguments &args) {
  return args.parts == 1 ? 0 : countKeyTiles(args) * tileKeys / sumRows;
}

void planJobs(Arguments &args, int sms) {
  int longest = args.queryTiles * (args.heads / args.keyHeads);
  args.parts = static_cast<int>(std::max<int64_t>(
      std::min<int64_t>(fb::divideUp(enoughJobs, countKeyTiles(args)),
                        longest / fewestSteps),
      1));
  // With two jobs for each block, a round's short ones even out its long ones.
  int unitsInRound = std::max(2 * sms / args.keyTiles, 1);
  args.rounds =
      std::max(args.batches * args.keyHeads * args.parts / unitsInRound, 1);
}

/// target::getBackwardWorkspaceBytes bounds this need.
void divideWorkspace(Arguments &args, std::span<std::byte> workspace) {
  size_t used = 0;
  auto take = [&]<typename Item>(Item *&items, int64_t count) {
    items = reinterpret_cast<Item *>(workspace.data() +
                                     std::min(used, workspace.size()));
    used += fb::alignUp(count * sizeof(Item));
  };
  int64_t tileSums = int64_t{sumRows} * paddedSize(args);
  take(args.tickets, 1);
  take(args.rowTerms, countQueryTiles(args) * 2 * tileQueries);
  take(args.querySums, countQueryTiles(args) * tileSums);
  take(args.keySums, countKeySums(args) * tileSums);
  take(args.valueSums, countKeySums(args) * tileSums);
  take(args.tiles, countBiasTiles(args));
  if (used > workspace.size())
    throw Error(QUIPC_INVALID_ARTIFACT, "attention's backward pass needs ",
                used, " bytes of workspace, and the artifact reserves ",
                workspace.size());
}

} // namespace

Enqueue prepareOwnAttention(Hopper &card, const Image &image,
                            const fb::AttentionT &attention) {
  if (!isSupported(image, attention) || !card.serves(*image.artifact))
    return {};
  Arguments args = describeTensors(image, attention);
  int sms = card.countSms();
  planJobs(args, sms);
  divideWorkspace(args, {image.address(*attention.workspace),
                         attention.workspace->bytes()});

  std::string code =
      fb::concat("attention_", fb::EnumNameDType(attention.query->dtype), "_",
                 paddedSize(args), "_", args.bias ? 1 : 0);
  auto helper = [&](const char *symbol, int64_t blocks) {
    return Launch{card.findKernel(code, symbol), static_cast<unsigned>(blocks),
                  helperThreads, 0, true};
  };
  int64_t sumTiles = countQueryTiles(args) + 2 * countKeySums(args);
  std::array launches{
      helper("quipc_attention_prepare", sumTiles),
      helper("quipc_attention_survey", countBiasTiles(args)),
      Launch{
          card.withAllMemory(card.findKernel(code, "quipc_attention_backward")),
          static_cast<unsigned>(
              std::min<int64_t>(sms, countKeyTiles(args) * args.parts)),
          static_cast<unsigned>(threadsFor(paddedSize(args))),
          hopper::sharedBytes, true},
      helper("quipc_attention_finish", sumTiles)};
  return [launches, args](cudaStream_t stream) mutable {
    void *parameter = &args;
    for (const Launch &launch : launches)
      launch.enqueue(&parameter, stream);
  };
}

} // namespace quipc::runtime::cuda
