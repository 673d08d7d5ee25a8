//===- Alignment.cpp - CTC's table on any GPU, and on the CPU -------------===//

#include "BuiltIn.h"
#include "dialects/Quip/AlignmentOps.h"
#include "quipc/Codegen/Emitters.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;
using llvm::formatv;

static constexpr const char *kGpuText = R"(#include "Prelude.h"
#include "Alignments.h"
extern "C" __global__ void __launch_bounds__(1024)
quipc_sum_alignments(const {0} *scores, const bool *maySkip, {0} *sums) {{
  i64 frames = {1}, places = {2}, start = blockIdx.x * frames * places;
  quipc::alignments::sum(scores + start, maySkip + blockIdx.x * places, sums + start, frames, places, threadIdx.x,
                         blockDim.x);
}
)";

static constexpr const char *kHostText = R"(
extern "C" void quipc_sum_alignments(void *const *p, long row, long end) {{
  for (i64 frames = {1}, places = {2}; row < end; ++row)
    quipc::alignments::sum(static_cast<{0} *>(p[0]) + row * frames * places, static_cast<bool *>(p[1]) + row * places,
                           static_cast<{0} *>(p[2]) + row * frames * places, frames, places, 0, 1);
}
)";

static ExternalKernel describeKernel(SumAlignmentsOp op, Backend backend) {
  ArrayRef<int64_t> shape = shapeOf(op);
  bool isHost = backend == Backend::Cpu;
  std::string source =
      formatv(isHost ? kHostText : kGpuText, getMemoryType(elementOf(op)),
              shape[1], shape[2]);
  if (isHost)
    source = getPrelude(backend) + readKernelFile("Alignments.h") + source;
  return {.entry = "quipc_sum_alignments",
          .source = source,
          .blocks = shape[0],
          .threads = std::min<int64_t>(shape[2], 1024)};
}

namespace {
struct Alignment : Provider {
  static constexpr StringLiteral kName = "alignment";
  using Provider::Provider;

  FailureOr<std::vector<Offer>> offer(Steps steps, SymbolTable &) override {
    auto call = cast<qexec::CallOp>(steps.front());
    std::vector<Offer> offers;
    if (auto op = dyn_cast<SumAlignmentsOp>(*call.getOp()))
      offers.push_back({{{describeKernel(op, target.getBackend()),
                          call.getInputs(), call.getOutputs()}}});
    return offers;
  }
};
} // namespace

void quipc::registerAlignment(DialectRegistry &registry) {
  Providers::add<Alignment>(registry);
}
