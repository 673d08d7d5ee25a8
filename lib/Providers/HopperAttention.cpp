//===- HopperAttention.cpp - Attention's backward pass on sm_90 -----------===//
//
// kernels/Attention.cu has the kernels.
//
//===----------------------------------------------------------------------===//

#include "BuiltIn.h"
#include "kernels/Arguments.h"
#include "quipc/Providers/KernelArguments.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::hopper::attention;
using quip::FusedAttentionBackwardOp;
using quip::shapeOf;

/// The rows of a tile of sums.
static constexpr int kSumRows = 64;

static int countTiles(int64_t length, int tile) {
  return static_cast<int>(llvm::divideCeilSigned(length, tile));
}
static int getPaddedSize(const Arguments &args) {
  return countTiles(args.size, hopper::panelColumns) * hopper::panelColumns;
}
static int64_t countQueryTiles(const Arguments &args) {
  return int64_t{args.batches} * args.heads * args.queryTiles;
}
static int64_t countKeyTiles(const Arguments &args) {
  return int64_t{args.batches} * args.keyHeads * args.keyTiles;
}
static int64_t countBiasTiles(const Arguments &args) {
  return int64_t{args.biasBatches} * args.biasHeads * args.keyTiles *
         args.queryTiles;
}
/// The tiles of sums for the keys, and so for the values.
static int64_t countKeySums(const Arguments &args) {
  return args.parts == 1 ? 0 : countKeyTiles(args) * tileKeys / kSumRows;
}

static void describeSizes(FusedAttentionBackwardOp op, int sms,
                          Arguments &args) {
  auto getExtent = [](Value tensor, size_t dim) {
    return tensor ? static_cast<int>(shapeOf(tensor)[dim]) : 0;
  };
  args.batches = getExtent(op.getQuery(), 0);
  args.heads = getExtent(op.getQuery(), 2);
  args.keyHeads = getExtent(op.getKey(), 2);
  args.queries = getExtent(op.getQuery(), 1);
  args.keys = getExtent(op.getKey(), 1);
  args.size = getExtent(op.getQuery(), 3);
  args.biasBatches = getExtent(op.getBias(), 0);
  args.biasHeads = getExtent(op.getBias(), 1);
  args.queryTiles = countTiles(args.queries, tileQueries);
  args.keyTiles = countTiles(args.keys, tileKeys);

  int longest = args.queryTiles * (args.heads / args.keyHeads);
  args.parts = static_cast<int>(std::max<int64_t>(
      std::min<int64_t>(llvm::divideCeilSigned(enoughJobs, countKeyTiles(args)),
                        longest / fewestSteps),
      1));
  // With two jobs for each block, a round's short ones even out its long ones.
  int unitsInRound = std::max(2 * sms / args.keyTiles, 1);
  args.rounds =
      std::max(args.batches * args.keyHeads * args.parts / unitsInRound, 1);
}

/// Tells `place` the offset of each part of the workspace, and gives its size.
static int64_t
divideWorkspace(const Arguments &args,
                function_ref<void(const void *field, int64_t offset)> place) {
  int64_t used = 0;
  auto take = [&]<typename Item>(Item *const &field, int64_t count) {
    place(static_cast<const void *>(&field), used);
    used += llvm::alignTo(count * sizeof(Item), qexec::kBufferAlignment);
  };
  int64_t tileSums = int64_t{kSumRows} * getPaddedSize(args);
  take(args.tickets, 1);
  take(args.rowTerms, countQueryTiles(args) * 2 * tileQueries);
  take(args.querySums, countQueryTiles(args) * tileSums);
  take(args.keySums, countKeySums(args) * tileSums);
  take(args.valueSums, countKeySums(args) * tileSums);
  take(args.tiles, countBiasTiles(args));
  return used;
}

static std::array<TmaAxis, 4> getAxes(const Tensor &heads, int64_t tileRows) {
  const auto &[shape, strides, offset] = heads.layout;
  return {{{shape[3], strides[3], hopper::panelColumns},
           {shape[1], strides[1], tileRows},
           {shape[2], strides[2], 1},
           {shape[0], strides[0], 1}}};
}

static bool canAddress(const AttentionTensors &call) {
  return (!call.bias || call.bias.isAligned(16)) &&
         llvm::all_of(std::array{&call.query, &call.key, &call.value,
                                 &call.output, &call.gradOutput,
                                 &call.gradQuery, &call.gradKey,
                                 &call.gradValue},
                      [](const Tensor *heads) {
                        return canMap(*heads, getAxes(*heads, 1));
                      });
}

static void describeTensors(const AttentionTensors &call, Arguments &args,
                            KernelArguments &arguments) {
  auto map = [&](hopper::TensorMap &field, const Tensor &tensor, int rows) {
    arguments.map(&field, tensor, getAxes(tensor, rows));
  };
  map(args.queryMap, call.query, tileQueries);
  map(args.keyMap, call.key, tileKeys);
  map(args.valueMap, call.value, tileKeys);
  map(args.gradOutputMap, call.gradOutput, tileQueries);
  auto point = [&](Heads &field, const Tensor &tensor) {
    ArrayRef<int64_t> strides = tensor.layout.strides;
    field = {nullptr, strides[0], strides[1], strides[2]};
    arguments.point(&field, tensor);
  };
  point(args.output, call.output);
  point(args.gradOutput, call.gradOutput);
  point(args.gradQuery, call.gradQuery);
  point(args.gradKey, call.gradKey);
  point(args.gradValue, call.gradValue);
  arguments.point(static_cast<const void *>(&args.stats), call.stats);
  arguments.point(static_cast<const void *>(&args.bias), call.bias);
  args.scale = call.scale;
  args.causal = call.causal;
}

namespace {
class HopperAttention : public Provider {
public:
  static constexpr StringLiteral kName = "hopper-attention";
  using Provider::Provider;

  int64_t getWorkspaceBytes(quip::LibraryOpInterface other) override {
    FusedAttentionBackwardOp op = match(other);
    if (!op)
      return 0;
    Arguments args = {};
    describeSizes(op, sms, args);
    return divideWorkspace(args, [](const void *, int64_t) {});
  }

  FailureOr<std::vector<Offer>> offer(Steps steps, SymbolTable &) override {
    auto call = cast<qexec::CallOp>(steps.front());
    FusedAttentionBackwardOp op = match(call.getOp());
    if (!op || target.getBackend() != quip::Backend::Cuda ||
        !canAddress(AttentionTensors(call)))
      return std::vector<Offer>();

    Offer::Launch launch = {{}, call.getInputs(), call.getOutputs()};
    launch.outputs.push_back(call.getWorkspace());
    Arguments args;
    KernelArguments arguments(args, launch);
    describeSizes(op, sms, args);
    describeTensors(AttentionTensors(call), args, arguments);
    divideWorkspace(args, [&](const void *field, int64_t offset) {
      arguments.point(field, call.getWorkspace(), offset);
    });
    launch.arguments = arguments.finish();
    launch.kernel.source =
        llvm::formatv("#define QUIPC_BF16 {0}\n#define QUIPC_HEAD_SIZE {1}\n"
                      "#define QUIPC_BIAS {2}\n#include \"Attention.cu\"\n",
                      int{quip::elementOf(op.getQuery()).isBF16()},
                      getPaddedSize(args), op.getBias() ? 1 : 0);
    return std::vector<Offer>{{listLaunches(std::move(launch), args)}};
  }

private:
  /// Dropout needs cuDNN's random numbers, and sums in global memory have no
  /// fixed order.
  FusedAttentionBackwardOp match(Operation *other) const {
    auto op = dyn_cast<FusedAttentionBackwardOp>(other);
    if (!op || op.getSeed() || target.getDeterministic())
      return {};
    int64_t size = shapeOf(op.getQuery())[3];
    return size <= largestHead && size % 8 == 0 &&
                   shapeOf(op.getValue())[3] == size
               ? op
               : nullptr;
  }

  /// They differ only in their kernels.
  static std::vector<Offer::Launch> listLaunches(Offer::Launch like,
                                                 const Arguments &args) {
    like.kernel.isSpecific = true;
    like.kernel.awaitsProducers = like.kernel.contracts = true;
    std::vector<Offer::Launch> launches;
    auto add = [&](StringRef name, int64_t blocks,
                   bool isHelper) -> ExternalKernel & {
      Offer::Launch &launch = launches.emplace_back(like);
      launch.isHelper = isHelper;
      launch.kernel.entry = "quipc_attention_" + name.str();
      launch.kernel.blocks = blocks;
      launch.kernel.threads =
          isHelper ? helperThreads : threadsFor(getPaddedSize(args));
      return launch.kernel;
    };
    int64_t sumTiles = countQueryTiles(args) + 2 * countKeySums(args);
    add("prepare", sumTiles, /*isHelper=*/true);
    if (int64_t biasTiles = countBiasTiles(args))
      add("survey", biasTiles, /*isHelper=*/true);
    ExternalKernel &main =
        add("backward", countKeyTiles(args) * args.parts, /*isHelper=*/false);
    main.sharedBytes = hopper::sharedBytes;
    main.residentCluster = 1;
    add("finish", sumTiles, /*isHelper=*/true);
    return launches;
  }

  int sms = target.findCard().limits.multiprocessors;
};
} // namespace

void quipc::registerHopperAttention(DialectRegistry &registry) {
  Providers::add<HopperAttention>(registry);
}
