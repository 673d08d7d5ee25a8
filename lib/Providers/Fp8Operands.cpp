//===- Fp8Operands.cpp - Transposed and decoded 8-bit matrices ------------===//
//
// kernels/Fp8Operands.h has the kernels for any GPU, and kernels/Fp8Host.h
// those for the CPU.
//
//===----------------------------------------------------------------------===//

#include "BuiltIn.h"
#include "SideJobs.h"
#include "dialects/Quip/Fp8Ops.h"
#include "kernels/Fp8Arguments.h"
#include "quipc/Codegen/Emitters.h"
#include "quipc/Providers/KernelArguments.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;
using llvm::formatv;

static constexpr const char *kTransposeText = R"(#include "Prelude.h"
#include "Fp8Operands.h"
extern "C" __global__ void __launch_bounds__(quipc::fp8::threads)
quipc_transpose_fp8(const __grid_constant__ quipc::fp8::Transposition problem) {{
  awaitProducers();
  quipc::fp8::transpose<{0}>(problem, quipc::fp8::Worker::ofKernel());
}
)";

static constexpr const char *kHostTransposeText = R"(
extern "C" void quipc_transpose_fp8(void *const *p, long first, long last) {
  while (first < last)
    quipc::fp8::transpose(*static_cast<const quipc::fp8::Transposition *>(p[0]), first++);
}
)";

static constexpr const char *kDecoderText = R"(
  typedef u{0} Index;
  typedef float Real;
  const float inverse = 1 / *scale;
  auto decodeGroup = [&](Index group, float *scaled) {{
    Real values[8];
    {{
{1}
    }
    for (int lane = 0; lane < 8; ++lane)
      scaled[lane] = {2} * inverse;
  };)";

static constexpr const char *kDecodeText = R"(#include "Prelude.h"
#include "Fp8Operands.h"
extern "C" __global__ void __launch_bounds__(quipc::fp8::threads) quipc_decode_fp8({0}) {{
  awaitProducers();{1}
  quipc::fp8::decode{2}<Index, {3}, {4}>(result, quipc::fp8::Worker::ofKernel(), decodeGroup);
}
)";

static constexpr const char *kTransposeChunkText = R"(#include "Fp8Operands.h"
template <typename Job> QUIP_FUNCTION void runChunk(const Job &job, u32 chunk) {
  int places = (job.rows + quipc::fp8::vectorBytes - 1) & -quipc::fp8::vectorBytes;
  quipc::fp8::transpose<false>(
      {job.parts[0], static_cast<const float *>(job.parts[1]), nullptr, job.matrix, 1, 0, job.rows, job.columns, places},
      quipc::fp8::Worker::ofChunk(chunk));
}
)";

static constexpr const char *kDecodeChunkText = R"(#include "Fp8Operands.h"
template <typename Job> QUIP_FUNCTION void runChunk(const Job &job, u32 chunk) {{
{0}{1}
  quipc::fp8::decode{2}<Index, {3}, {4}>(static_cast<e4m3 *>(job.matrix), quipc::fp8::Worker::ofChunk(chunk), decodeGroup);
}
)";

static constexpr const char *kHostDecodeText = R"(
extern "C" void quipc_decode_fp8(void *const *operands, long first, long last) {{
{0}{1}
  while (first < last)
    quipc::fp8::decode<{2}, {3}, {4}>(result, first++, decodeGroup);
}
)";

static std::string getHostHeaders() {
  return getPrelude(Backend::Cpu) + readKernelFile("Fp8Arguments.h") +
         readKernelFile("Fp8Host.h");
}

/// Of all the matrices that make up the call's result.
static int64_t countTiles(qexec::CallOp call, int64_t rows, int64_t columns,
                          int64_t tileColumns) {
  return sizeOf(call.getOp()->getResult(0)) / rows / columns *
         llvm::divideCeilSigned(rows, fp8::tileRows) *
         llvm::divideCeilSigned(columns, tileColumns);
}

static Offer::Launch launchOnTiles(qexec::CallOp call, Backend backend,
                                   StringRef entry, std::string source,
                                   int64_t rows, int64_t columns,
                                   int64_t tileColumns) {
  bool isOnGpu = backend == Backend::Cuda;
  return {{.entry = entry.str(),
           .source = isOnGpu ? std::move(source) : getHostHeaders() + source,
           .blocks = countTiles(call, rows, columns, tileColumns),
           .threads = isOnGpu ? fp8::threads : fp8::tileRows * tileColumns,
           .awaitsProducers = isOnGpu},
          call.getInputs(),
          call.getOutputs()};
}

/// `table` is null unless the rows are routed to that many `groups`.
static Offer::Launch launchTransposition(qexec::CallOp call, Backend backend,
                                         Value input, Value factors,
                                         Value table = {}, int64_t groups = 0) {
  int64_t columns = shapeOf(input).back(),
          places = shapeOf(call.getOp()->getResult(0)).back(),
          rows = table ? countRoutedRows(table, groups)
                       : shapeOf(input).take_back(2)[0];
  Offer::Launch launch = launchOnTiles(
      call, backend, "quipc_transpose_fp8",
      backend == Backend::Cuda ? formatv(kTransposeText, bool(table)).str()
                               : kHostTransposeText,
      places, columns, fp8::transposedColumns);
  fp8::Transposition problem;
  KernelArguments arguments(problem, launch);
  auto point = [&](const auto &field, Value value) {
    arguments.point(static_cast<const void *>(&field), findTensor(call, value));
  };
  point(problem.input, input);
  point(problem.factors, factors);
  point(problem.table, table);
  point(problem.result, call.getOp()->getResult(0));
  problem.share = static_cast<int>(table ? rows * columns / sizeOf(input) : 1);
  problem.groups = static_cast<int>(groups);
  problem.rows = static_cast<int>(rows);
  problem.columns = static_cast<int>(columns);
  problem.places = static_cast<int>(places);
  launch.arguments = arguments.finish();
  return launch;
}

static SmallVector<std::string> declareInputs(qexec::CallOp call,
                                              DecodeFp8Op op) {
  SmallVector<std::string> declarations = {"const float *__restrict__ scale"};
  for (auto [number, part] : llvm::enumerate(op.getParts()))
    declarations.push_back(
        formatv("const {0} *__restrict__ p{1}",
                getMemoryType(findTensor(call, part).getElement()), number));
  return declarations;
}

/// Takes each from its place in an array of untyped pointers.
static std::string define(ArrayRef<std::string> declarations, StringRef array) {
  std::string text;
  for (auto [number, declaration] : llvm::enumerate(declarations))
    text += formatv("  {0} = ({1}){2}[{3}];\n", declaration,
                    StringRef(declaration).split("__").first, array, number);
  return text;
}

static std::string printScaledDecoder(DecodeFp8Op op) {
  double offset = op.getOffset().convertToDouble();
  return formatv(kDecoderText, llvm::isInt<32>(sizeOf(op)) ? 32 : 64,
                 printDecoder(op.getEncoding()),
                 offset == 0
                     ? "values[lane]"
                     : formatv("(values[lane] + {0:e8}f)", offset).str());
}

static std::string printOnGpu(const char *text, StringRef pointers,
                              DecodeFp8Op op) {
  // As stacks of matrices one tile high, weights of all heights share a kernel.
  bool isStack = !op.getTransposed() && op.getRows() % fp8::tileRows == 0;
  return formatv(text, pointers, printScaledDecoder(op),
                 op.getTransposed() ? "Columns" : "Rows",
                 isStack ? fp8::tileRows : op.getRows(), op.getColumns());
}

static Offer::Launch launchDecoding(qexec::CallOp call, DecodeFp8Op op,
                                    Backend backend) {
  SmallVector<std::string> declarations = declareInputs(call, op);
  declarations.push_back("e4m3 *__restrict__ result");
  return launchOnTiles(
      call, backend, "quipc_decode_fp8",
      backend == Backend::Cuda
          ? printOnGpu(kDecodeText, llvm::join(declarations, ", "), op)
          : formatv(kHostDecodeText, define(declarations, "operands"),
                    printScaledDecoder(op), op.getRows(), op.getColumns(),
                    op.getTransposed())
                .str(),
      op.getRows(), op.getColumns(), fp8::decodedColumns);
}

std::optional<SideJob> quipc::describeFp8Job(qexec::CallOp call) {
  SideJob job = {.inputs = call.getInputs(),
                 .matrix = call.getOutputs().front()};
  if (auto op = dyn_cast<DecodeFp8Op>(*call.getOp())) {
    job.kind = "decoding";
    job.text = printOnGpu(kDecodeChunkText,
                          define(declareInputs(call, op), "job.parts"), op);
    job.chunks =
        countTiles(call, op.getRows(), op.getColumns(), fp8::decodedColumns);
  } else if (auto op = dyn_cast<TransposeFp8Op>(*call.getOp())) {
    job.kind = "transposing";
    job.text = kTransposeChunkText;
    job.rows = shapeOf(op.getInput()).take_back(2)[0];
    job.columns = shapeOf(op.getInput()).back();
    job.chunks = countTiles(call, shapeOf(op).back(), job.columns,
                            fp8::transposedColumns);
  } else {
    return std::nullopt;
  }
  job.chunks *= fp8::chunksInTile;
  return job;
}

namespace {
struct Fp8OperandKernels : Provider {
  static constexpr StringLiteral kName = "fp8-operands";
  using Provider::Provider;

  FailureOr<std::vector<Offer>> offer(Steps steps, SymbolTable &) override {
    auto call = cast<qexec::CallOp>(steps.front());
    Backend backend = target.getBackend();
    std::vector<Offer> offers;
    if (auto op = dyn_cast<TransposeFp8Op>(*call.getOp()))
      offers.push_back({{launchTransposition(call, backend, op.getInput(),
                                             op.getFactors())}});
    if (auto op = dyn_cast<TransposeRoutedOp>(*call.getOp()))
      offers.push_back(
          {{launchTransposition(call, backend, op.getInput(), op.getFactors(),
                                op.getRoute(), op.getGroups())}});
    if (auto op = dyn_cast<DecodeFp8Op>(*call.getOp()))
      offers.push_back({{launchDecoding(call, op, backend)}});
    return offers;
  }
};
} // namespace

void quipc::registerFp8Operands(DialectRegistry &registry) {
  Providers::add<Fp8OperandKernels>(registry);
}
