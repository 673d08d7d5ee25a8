//===- DecodeEmitter.cpp - Kernels that decode weights --------------------===//

#include "KernelPrinter.h"
#include "dialects/Quip/Codecs.h"
#include "kernels/Arguments.h"
#include "llvm/ADT/StringExtras.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::qexec;
using llvm::formatv;
using quip::kDecodedGroup;

/// A thread has several groups under way, as each waits for two loads in turn.
static constexpr int64_t kThreads = 256, kGroupsPerThread = 4,
                         kGroupsPerBlock = kThreads * kGroupsPerThread;

namespace {
class DecodeEmitter : KernelPrinter {
public:
  explicit DecodeEmitter(DecodeOp op)
      : KernelPrinter(op->getParentOfType<KernelOp>()), op(op),
        output(kernel.getMemrefs().back()),
        groups(rows * columns / kDecodedGroup),
        blocks(llvm::divideCeilSigned(groups, kGroupsPerBlock)) {}

  FailureOr<KernelSource> emitForCuda() {
    return printCudaKernel({"", blocks, kThreads}, 0, [&] {
      line("#pragma unroll");
      nest(formatv("for (int step = 0; step < {0}; ++step)", kGroupsPerThread),
           [&] {
             line("const Index group = (Index(blockIdx.x) * {0} + step) * {1} "
                  "+ threadIdx.x;",
                  kGroupsPerThread, kThreads);
             if (groups % kGroupsPerBlock != 0)
               line("if (group >= {0}) return;", groups);
             printDecoder(Backend::Cuda);
             line("store({0} + group * {1}, values.round());", getName(output),
                  kDecodedGroup);
           });
    });
  }

  FailureOr<KernelSource> emitForCpu() {
    std::string loop =
        formatv("for (Index group = block * {0}; group < "
                "Min::of<Index>((block + 1) * {0}, {1}); ++group)",
                kGroupsPerBlock, groups);
    return printCpuKernel(blocks, kGroupsPerBlock * kDecodedGroup, [&] {
      nest(loop, [&] {
        printDecoder(Backend::Cpu);
        line("for (int lane = 0; lane < {0}; ++lane)", kDecodedGroup);
        line("  pack({0}[group * {1} + lane], {2});", getName(output),
             kDecodedGroup, printRounding("values[lane]", getElement(output)));
      });
    });
  }

  std::string emitForChunks() {
    constexpr int64_t kWarp = 32,
                      kSteps = hopper::products::chunkGroups / kWarp;
    auto forEachGroup = [&](function_ref<void()> body) {
      line("#pragma unroll");
      nest(formatv("for (int step = 0; step < {0}; ++step)", kSteps), [&] {
        std::string group =
            formatv("(Index(chunk) * {0} + step) * {1} + threadIdx.x % {1}",
                    kSteps, kWarp);
        if (groups % hopper::products::chunkGroups != 0)
          group = formatv("Min::of<Index>({0}, job.groups - 1)", group).str();
        line("const Index group = {0};", group);
        body();
      });
    };
    StringRef element = getMemoryType(getElement(output));
    nest("template <typename Job> QUIP_FUNCTION void runChunk(const Job "
         "&job, u32 chunk)",
         [&] {
           line("typedef u{0} Index;", kernel.getWideIndices() ? 64 : 32);
           for (auto [number, part] :
                llvm::enumerate(kernel.getMemrefs().drop_back()))
             line("{0} = static_cast<const {1} *>(job.parts[{2}]);",
                  getDeclaration(part), getMemoryType(getElement(part)),
                  number);
           // No load may have to wait for a store.
           line("Vector<{0}, {1}> decoded[{2}];", element, kDecodedGroup,
                kSteps);
           forEachGroup([&] {
             printDecoder(Backend::Cuda, /*isOfWarp=*/true);
             line("decoded[step] = values.round();");
           });
           forEachGroup([&] {
             line("storePastCache(static_cast<{0} *>(job.matrix) + group * "
                  "{1}, decoded[step]);",
                  element, kDecodedGroup);
           });
         });
    return std::move(text);
  }

private:
  void printDecoder(Backend backend, bool isOfWarp = false) {
    line("typedef {0} Real;", getRegisterType(getElement(output)));
    if (backend == Backend::Cuda)
      line("Decoded<{0}, Real, {1}> values;", getMemoryType(getElement(output)),
           isOfWarp);
    else
      line("Real values[{0}];", kDecodedGroup);
    std::string decoder = quip::printDecoder(
        {op.getCodec(), ValueRange(kernel.getMemrefs().drop_back()).getTypes(),
         rows, columns, op.getNumbers()});
    for (StringRef statement : llvm::split(StringRef(decoder).trim(), '\n'))
      line("{0}", statement);
  }

  /// The parts never share the output's memory.
  std::string getDeclaration(Value memref) const override {
    return formatv("{0}{1} *__restrict__ {2}", memref == output ? "" : "const ",
                   getMemoryType(getElement(memref)), getName(memref));
  }

  DecodeOp op;
  Value output;
  int64_t groups, blocks;
};
} // namespace

FailureOr<KernelSource> quipc::emitDecodeKernel(DecodeOp op, Backend backend) {
  DecodeEmitter emitter(op);
  return backend == Backend::Cuda ? emitter.emitForCuda()
                                  : emitter.emitForCpu();
}

KernelOp quipc::findDecode(Operation *command, SymbolTable &symbols) {
  auto launch = dyn_cast<LaunchOp>(command);
  auto kernel = launch
                    ? symbols.lookup<KernelOp>(launch.getKernelAttr().getAttr())
                    : KernelOp();
  return kernel && isa<DecodeOp>(kernel.getBody()->front()) ? kernel
                                                            : KernelOp();
}

std::string quipc::emitChunkDecoder(KernelOp kernel) {
  return DecodeEmitter(cast<DecodeOp>(kernel.getBody()->front()))
      .emitForChunks();
}
