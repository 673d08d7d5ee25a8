//===- HopperGrouped.cpp - Grouped products on sm_90 ----------------------===//
//
// kernels/GroupedHopper.h is the kernel.
//
//===----------------------------------------------------------------------===//

#include "BuiltIn.h"
#include "GroupedTensors.h"
#include "kernels/GroupedHopperArguments.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;
namespace sm90 = grouped::sm90;

static constexpr const char *kText = R"(#define QUIPC_BF16 {0}
#include "GroupedHopper.h"
{1}
namespace sm90 = quipc::grouped::sm90;
extern "C" __global__ void __launch_bounds__(sm90::threads, 1) __cluster_dims__({2})
quipc_grouped_wgmma(const __grid_constant__ sm90::Arguments args) {{
  sm90::Block<form, {3}, {4}, {5}>(args).run();
}
)";
static constexpr const char *kFinishText = R"(
extern "C" __global__ void quipc_grouped_finish(const __grid_constant__ sm90::Arguments args) {
  sm90::finishSplit(args, form);
}
)";
static constexpr const char *kResetText = R"(
extern "C" __global__ void quipc_grouped_reset(const __grid_constant__ sm90::Arguments args) {
  sm90::resetDraws(args);
}
)";

/// A deep product with few columns, as for the gradient of a head's input, has
/// few and long tiles. Their parts get cuBLASLt's room, or beside a large lhs
/// enough for four rounds of all SMs.
static int64_t countSlots(Operation *op) {
  constexpr int64_t kEnoughBytes = 264 * int64_t{sm90::slotBytes},
                    kFractionOfLhs = 8;
  auto product = dyn_cast<GroupedMatmulOp>(op);
  if (!product || !product.isCounted())
    return 0;
  int64_t depth = shapeOf(product.getLhs()).back();
  if (depth <= shapeOf(product).back())
    return 0;
  return std::max(target::getProductWorkspaceBytes(sizeOf(product), depth) -
                      sm90::splitBytes,
                  std::min(bytesOf(product.getLhs()) / kFractionOfLhs,
                           kEnoughBytes)) /
         sm90::slotBytes;
}

/// The matrix of each group, in boxes one panel wide.
static SmallVector<TmaAxis> getAxes(const Tensor &matrices,
                                    int64_t boxRows = hopper::panelColumns) {
  const auto &[shape, strides, offset] = matrices.layout;
  size_t last = shape.size() - 1;
  SmallVector<TmaAxis> axes = {
      {shape[last], strides[last], countPanelColumns(matrices)},
      {shape[last - 1], strides[last - 1], boxRows}};
  if (shape.size() == 3)
    axes.append({{shape[0], strides[0], 1}, {1, 0, 1}});
  return axes;
}

/// Routed rows are gathered without the copy engine.
static bool mapsLhs(grouped::Form form) {
  return !form.isRouted || (form.isOuter && form.isFp8);
}
static bool mapsRhs(grouped::Form form) {
  return !form.isRouted || !form.hasRowsAsDepth();
}

static bool canRun(const GroupedTensors &tensors) {
  return tensors.suitsTensorCores() &&
         tensors.problem.groups <= sm90::mostGroups &&
         (!mapsLhs(tensors.form) ||
          canMap(tensors.lhs, getAxes(tensors.lhs))) &&
         (!mapsRhs(tensors.form) ||
          canMap(tensors.rhs, getAxes(tensors.rhs))) &&
         (!sm90::mapsResult(tensors.form) ||
          canMap(tensors.result, getAxes(tensors.result, sm90::storedRows)));
}

static Offer::Launch makeLaunch(const GroupedTensors &tensors,
                                ExternalKernel kernel, const Tensor &workspace,
                                int64_t slots) {
  Offer::Launch launch = tensors.launch(std::move(kernel));
  bool draws = sm90::drawsTiles(tensors.form);
  if (slots != 0 || draws)
    launch.outputs.push_back(workspace.view);
  sm90::Arguments args;
  KernelArguments arguments(args, launch);
  tensors.describe(args.problem, arguments);
  if (mapsLhs(tensors.form))
    arguments.map(&args.lhs, tensors.lhs, getAxes(tensors.lhs));
  if (mapsRhs(tensors.form))
    arguments.map(&args.rhs, tensors.rhs, getAxes(tensors.rhs));
  if (sm90::mapsResult(tensors.form))
    arguments.map(&args.result, tensors.result,
                  getAxes(tensors.result, sm90::storedRows));
  if (slots != 0)
    arguments.point(static_cast<const void *>(&args.split), workspace);
  if (draws)
    arguments.point(static_cast<const void *>(&args.drawnTiles), workspace);
  args.slots = static_cast<int>(slots);
  launch.arguments = arguments.finish();
  return launch;
}

/// A head has so many columns that a narrow last tile gains it nothing.
static int64_t countLastPanels(const GroupedTensors &tensors) {
  int64_t columns =
      tensors.form.isRouted ? tensors.problem.columns : sm90::tileColumns;
  return (columns - 1) % sm90::tileColumns / hopper::panelColumns + 1;
}

namespace {
/// As sm90::Block describes.
struct Variant {
  bool isBf16 = true, isWide = false, splits = false;
  int64_t lastPanels = sm90::tileColumns / hopper::panelColumns;
};
} // namespace

static std::string printSource(grouped::Form form, Variant variant) {
  return llvm::formatv(kText, int{variant.isBf16}, printForm(form),
                       sm90::getClusterBlocks(form.isRouted), variant.isWide,
                       variant.splits, variant.lastPanels)
             .str() +
         (variant.splits           ? kFinishText
          : sm90::drawsTiles(form) ? kResetText
                                   : "");
}

static Offer makeOffer(qexec::CallOp call, const GroupedTensors &tensors) {
  int64_t cluster = sm90::getClusterBlocks(tensors.form.isRouted),
          slots = countSlots(call.getOp());
  int64_t tiles =
      tensors.countTiles(cluster * sm90::tileRows, sm90::tileColumns);
  bool splits = slots >= 2, draws = sm90::drawsTiles(tensors.form);
  ExternalKernel kernel = {
      .entry = "quipc_grouped_wgmma",
      .source = printSource(tensors.form,
                            {.isBf16 = !tensors.lhs.getElement().isF16(),
                             .isWide = tensors.result.getElement().isF32(),
                             .splits = splits,
                             .lastPanels = countLastPanels(tensors)}),
      .blocks = (tiles + slots) * cluster,
      .threads = sm90::threads,
      .sharedBytes = hopper::sharedBytes,
      .residentCluster = cluster,
      .isSpecific = true,
      .awaitsProducers = true};
  auto makeHelper = [&](StringRef entry, int64_t blocks, int64_t threads) {
    Offer::Launch launch = makeLaunch(tensors,
                                      {.entry = entry.str(),
                                       .source = kernel.source,
                                       .blocks = blocks,
                                       .threads = threads,
                                       .isSpecific = true,
                                       .awaitsProducers = true},
                                      call.getWorkspace(), slots);
    launch.isHelper = true;
    return launch;
  };
  Offer offer;
  if (draws)
    offer.launches.push_back(makeHelper("quipc_grouped_reset", 1, 1));
  offer.launches.push_back(
      makeLaunch(tensors, kernel, call.getWorkspace(), splits ? slots : 0));
  // A split tile has at least two parts.
  if (splits)
    offer.launches.push_back(
        makeHelper("quipc_grouped_finish",
                   slots / 2 * cluster * sm90::tileRows / sm90::finishedRows,
                   sm90::finishingThreads));
  return offer;
}

namespace {
struct HopperGrouped : Provider {
  static constexpr StringLiteral kName = "hopper-grouped";
  using Provider::Provider;

  int64_t getWorkspaceBytes(LibraryOpInterface op) override {
    if (auto product = dyn_cast<GroupedMatmulOp>(*op);
        product ? !product.isCounted() : isa<ScaledGroupedMatmulOp>(*op))
      return sizeof(int);
    int64_t slots = countSlots(op);
    return slots == 0 ? 0 : sm90::splitBytes + slots * sm90::slotBytes;
  }

  FailureOr<std::vector<Offer>> offer(Steps steps, SymbolTable &) override {
    auto call = cast<qexec::CallOp>(steps.front());
    std::vector<Offer> offers;
    if (target.getBackend() == Backend::Cuda &&
        GroupedTensors::takes(call.getOp()))
      if (GroupedTensors tensors(call); canRun(tensors))
        offers.push_back(makeOffer(call, tensors));
    return offers;
  }

  /// A bf16 head's logits, and the gradients of its input and its weight.
  std::vector<StockKernel> listStockKernels() override {
    auto describe = [](bool isOuter, bool isTransposed,
                       Variant variant) -> StockKernel {
      grouped::Form form = {isOuter, isTransposed,   /*isRouted=*/false, 1,
                            1,       /*isFp8=*/false};
      return {printSource(form, variant), /*isSpecific=*/true,
              /*contracts=*/false};
    };
    return {describe(false, true, {}), describe(false, false, {.splits = true}),
            describe(true, false, {.isWide = true})};
  }
};
} // namespace

void quipc::registerHopperGrouped(DialectRegistry &registry) {
  Providers::add<HopperGrouped>(registry);
}
