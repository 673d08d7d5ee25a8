//===- DecodeEmitter.cpp - Kernels that decode weights --------------------===//

#include "KernelPrinter.h"
#include "dialects/Quip/Codecs.h"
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
             printDecoder();
             line("store({0} + group * {1}, values);", getName(output),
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
        printDecoder();
        line("for (int lane = 0; lane < {0}; ++lane)", kDecodedGroup);
        line("  pack({0}[group * {1} + lane], {2});", getName(output),
             kDecodedGroup, printRounding("values[lane]", getElement(output)));
      });
    });
  }

private:
  void printDecoder() {
    line("typedef {0} Real;", getRegisterType(getElement(output)));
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
