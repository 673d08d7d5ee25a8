//===- Grouped.cpp - Grouped products on any GPU, and on the CPU ----------===//

#include "BuiltIn.h"
#include "GroupedTensors.h"
#include "quipc/Codegen/Emitters.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;
using llvm::formatv;

static constexpr const char *kAmpereText = R"(#define QUIPC_BF16 {0}
#include "GroupedAmpere.h"
{1}
namespace ampere = quipc::grouped::ampere;
extern "C" __global__ void __launch_bounds__(ampere::threads, 2)
quipc_grouped_mma(const __grid_constant__ quipc::grouped::Problem problem) {{
  ampere::Block<form, {2}>(problem).run();
}
)";

static constexpr const char *kPlainText = R"(#include "Prelude.h"
{0}
#include "GroupedPlain.h"
{1}
extern "C" __global__ void __launch_bounds__(quipc::grouped::plain::threads)
quipc_grouped_plain(const __grid_constant__ quipc::grouped::Problem problem) {{
  quipc::grouped::plain::multiplyTile<form, Input, Result>(problem);
}
)";

static constexpr const char *kHostText = R"(
extern "C" void quipc_grouped(void *const *p, long first, long last) {
  while (first < last)
    quipc::grouped::host::multiplyTile(*static_cast<const quipc::grouped::Problem *>(p[0]), first++);
}
)";

static constexpr const char *kSortText = R"(#include "GroupedSort.h"
extern "C" __global__ void __launch_bounds__(quipc::grouped::sortingThreads)
quipc_sort_rows(const __grid_constant__ quipc::grouped::Sorting sorting) {
  quipc::grouped::sortRows(sorting);
}
)";

/// It counts each group's rows, and fills the groups from their ends.
static constexpr const char *kHostSortText = R"(
extern "C" void quipc_sort_rows(void *const *p, long, long) {{
  constexpr int groups = {0}, rows = {1};
  int *starts = static_cast<int *>(p[1]), *order = starts + groups + 1, *places = order + rows;
  auto choose = [&](int row) {{
    long long choice = static_cast<const long long *>(p[0])[row];
    return choice < 0 ? 0 : choice < groups ? choice : groups - 1;
  };
  for (int group = 0; group <= groups; ++group)
    starts[group] = 0;
  for (int row = 0; row < rows; ++row)
    ++starts[choose(row)];
  for (int group = 0; group < groups; ++group)
    starts[group + 1] += starts[group];
  for (int row = rows - 1; row >= 0; --row)
    order[places[row] = --starts[choose(row)]] = row;
}
)";

static std::string printTypes(const GroupedTensors &tensors) {
  return formatv("using Input = {0};\nusing Result = {1};\n"
                 "#define QUIPC_ROUND {2}\n",
                 getMemoryType(tensors.lhs.getElement()),
                 getMemoryType(tensors.result.getElement()),
                 tensors.result.getElement().isBF16() ? "roundToBf16" : "");
}

static ExternalKernel describeHostKernel(const GroupedTensors &tensors) {
  using namespace grouped::host;
  return {.entry = "quipc_grouped",
          .source = getPrelude(Backend::Cpu) +
                    readKernelFile("Fp8Arguments.h") +
                    readKernelFile("GroupedArguments.h") + printTypes(tensors) +
                    printForm(tensors.form) + readKernelFile("GroupedHost.h") +
                    kHostText,
          .blocks = tensors.countTiles(tileRows, tileColumns),
          .threads = int64_t{tileRows} * tileColumns};
}

static ExternalKernel describeGpuKernel(const GroupedTensors &tensors) {
  using namespace grouped;
  if (!tensors.suitsTensorCores())
    return {.entry = "quipc_grouped_plain",
            .source = formatv(kPlainText, printTypes(tensors),
                              printForm(tensors.form)),
            .blocks = tensors.countTiles(plain::tileSize, plain::tileSize),
            .threads = plain::threads,
            .contracts = true};
  return {.entry = "quipc_grouped_mma",
          .source = formatv(kAmpereText, int{tensors.lhs.getElement().isBF16()},
                            printForm(tensors.form),
                            tensors.result.getElement().isF32()),
          .blocks = tensors.countTiles(ampere::tileSize, ampere::tileSize),
          .threads = ampere::threads,
          .sharedBytes = ampere::sharedBytes};
}

static Offer::Launch launchProduct(const GroupedTensors &tensors,
                                   Backend backend) {
  Offer::Launch launch =
      tensors.launch(backend == Backend::Cpu ? describeHostKernel(tensors)
                                             : describeGpuKernel(tensors));
  grouped::Problem problem;
  KernelArguments arguments(problem, launch);
  tensors.describe(problem, arguments);
  launch.arguments = arguments.finish();
  return launch;
}

static Offer::Launch launchSorting(qexec::CallOp call, Backend backend) {
  auto op = cast<SortRowsOp>(call.getOp());
  int64_t rows = sizeOf(op.getChoices());
  Offer::Launch launch = {
      {"quipc_sort_rows", kSortText, op.getGroups(), grouped::sortingThreads},
      call.getInputs(),
      call.getOutputs()};
  if (backend == Backend::Cpu) {
    launch.kernel.source = formatv(kHostSortText, op.getGroups(), rows);
    launch.kernel.blocks = 1;
    return launch;
  }
  grouped::Sorting sorting;
  KernelArguments arguments(sorting, launch);
  arguments.point(static_cast<const void *>(&sorting.choices),
                  launch.inputs.front());
  arguments.point(static_cast<const void *>(&sorting.table),
                  launch.outputs.front());
  sorting.rows = rows;
  launch.arguments = arguments.finish();
  return launch;
}

namespace {
struct Grouped : Provider {
  static constexpr StringLiteral kName = "grouped";
  using Provider::Provider;

  FailureOr<std::vector<Offer>> offer(Steps steps, SymbolTable &) override {
    auto call = cast<qexec::CallOp>(steps.front());
    std::vector<Offer> offers;
    if (isa<SortRowsOp>(*call.getOp()))
      offers.push_back({{launchSorting(call, target.getBackend())}});
    // Of the GPUs, only Hopper has kernels for 8 bits.
    else if (target.getBackend() == Backend::Cpu
                 ? GroupedTensors::takes(call.getOp())
                 : isGroupedProduct(call.getOp()))
      offers.push_back(
          {{launchProduct(GroupedTensors(call), target.getBackend())}});
    return offers;
  }
};
} // namespace

void quipc::registerGrouped(DialectRegistry &registry) {
  Providers::add<Grouped>(registry);
}
