//===- Sort.cpp - Sorting on any GPU, and on the CPU ----------------------===//
//
// kernels/Sort.h is the kernel.
//
//===----------------------------------------------------------------------===//

#include "kernels/Sort.h"
#include "BuiltIn.h"
#include "dialects/Quip/SortOps.h"
#include "quipc/Codegen/Emitters.h"
#include "quipc/Providers/KernelArguments.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;
using llvm::formatv;

static constexpr const char *kGpuText = R"(#include "Scalars.h"
#include "Sort.h"
extern "C" __global__ void __launch_bounds__(quipc::sorting::threads)
quipc_argsort(const __grid_constant__ quipc::sorting::Arguments args) {{
  quipc::sorting::mergeLevels<{0}, {1}>(args);
}
)";

static constexpr const char *kHostText = R"(#include "Scalars.h"
#include "Sort.h"
extern "C" void quipc_argsort(void *const *p, long first, long last) {{
  quipc::sorting::Problem problem = {{p[0], {{static_cast<i64 *>(p[1]), static_cast<i64 *>(p[2])}, {2}, {3}, {4}};
  while (first < last)
    quipc::sorting::sortRow<{0}, {1}>(problem, first++);
}
)";

/// Without its pointers.
static sorting::Problem describeProblem(ArgsortOp op) {
  sorting::Problem problem{};
  problem.size = shapeOf(op).back();
  problem.rows = sizeOf(op) / problem.size;
  problem.levels =
      static_cast<int>(std::max(1U, llvm::Log2_64_Ceil(problem.size)));
  return problem;
}

static Offer::Launch makeLaunch(qexec::CallOp call, ExternalKernel kernel) {
  return {std::move(kernel),
          call.getInputs(),
          {call.getOutputs().front(), call.getWorkspace()}};
}

static Offer offerForHost(qexec::CallOp call, ArgsortOp op) {
  sorting::Problem problem = describeProblem(op);
  return {{makeLaunch(
      call,
      {.entry = "quipc_argsort",
       .source = formatv(kHostText, getMemoryType(elementOf(op.getKeys())),
                         op.getDescending(), problem.rows, problem.size,
                         problem.levels),
       .blocks = problem.rows,
       .threads = problem.size})}};
}

static Offer offerForGpu(qexec::CallOp call, ArgsortOp op) {
  sorting::Problem problem = describeProblem(op);
  int64_t pieces = llvm::divideCeilSigned(problem.size, sorting::pieceSize);
  auto threadsOfRow = static_cast<int64_t>(std::min<uint64_t>(
      llvm::PowerOf2Ceil(pieces), llvm::alignTo(pieces, sorting::threads)));
  ExternalKernel kernel = {
      .entry = "quipc_argsort",
      .source = formatv(kGpuText, getMemoryType(elementOf(op.getKeys())),
                        op.getDescending()),
      .blocks =
          llvm::divideCeilSigned(problem.rows * threadsOfRow, sorting::threads),
      .threads = sorting::threads};
  Offer offer;
  for (int level = 0; level < problem.levels;) {
    Offer::Launch &launch =
        offer.launches.emplace_back(makeLaunch(call, kernel));
    launch.isHelper = level != 0;
    sorting::Arguments args;
    KernelArguments arguments(args, launch);
    args.problem = problem;
    args.threadsOfRow = threadsOfRow;
    args.firstLevel = level;
    level = level == 0 ? std::min(problem.levels, sorting::levelsInBlock)
                       : level + 1;
    args.endLevel = level;
    arguments.point(static_cast<const void *>(&args.problem.keys),
                    launch.inputs.front());
    for (auto [order, view] :
         llvm::zip_equal(args.problem.orders, launch.outputs))
      arguments.point(static_cast<const void *>(&order), view);
    launch.arguments = arguments.finish();
  }
  return offer;
}

namespace {
struct Sort : Provider {
  static constexpr StringLiteral kName = "sort";
  using Provider::Provider;

  FailureOr<std::vector<Offer>> offer(Steps steps, SymbolTable &) override {
    auto call = cast<qexec::CallOp>(steps.front());
    std::vector<Offer> offers;
    if (auto op = dyn_cast<ArgsortOp>(*call.getOp()))
      offers.push_back(target.getBackend() == Backend::Cpu
                           ? offerForHost(call, op)
                           : offerForGpu(call, op));
    return offers;
  }
};
} // namespace

void quipc::registerSort(DialectRegistry &registry) {
  Providers::add<Sort>(registry);
}
