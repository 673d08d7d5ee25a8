//===- CpuEmitter.cpp - Kernels as loops ----------------------------------===//
//
// A block is some columns of a band of rows, as on the GPU.
//
//===----------------------------------------------------------------------===//

#include "KernelPrinter.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::qexec;
using llvm::formatv;

static constexpr int64_t kTileColumns = 2048;

namespace {
class CpuEmitter : KernelPrinter {
public:
  explicit CpuEmitter(KernelOp kernel)
      : KernelPrinter(kernel),
        tileColumns(rowReductions.empty() ? std::min(columns, kTileColumns)
                                          : columns),
        tiles(llvm::divideCeilSigned(columns, tileColumns)) {}

  FailureOr<KernelSource> emit() {
    nest(formatv("extern \"C\" void {0}(void *const *operands, long first, "
                 "long last)",
                 kernel.getName()),
         [&] {
           printIndexTypes();
           for (auto [number, memref] : llvm::enumerate(kernel.getMemrefs()))
             line("{0} = static_cast<{1} *>(operands[{2}]);",
                  getDeclaration(memref), getMemoryType(memref), number);
           nest("for (Index block = first; block < Index(last); ++block)",
                [&] { printBlock(); });
         });
    if (hasFailed)
      return failure();
    return KernelSource{text, rows / chunk * tiles,
                        std::min<int64_t>(chunk * tileColumns, INT32_MAX)};
  }

private:
  /// A long sum, added in order, would lose digits in f32.
  static StringRef getTotalType(ReduceOp op) {
    return op.getType().isF32() && op.getCombiner() == Combiner::Sum
               ? "double"
               : getRegisterType(op.getType());
  }

  void forEachColumn(function_ref<void()> body) {
    nest("for (Index column = begin; column < end; ++column)", body);
  }

  void printBlock() {
    line("const Index band = block / {0}, begin = block % {0} * {1};", tiles,
         tileColumns);
    line("const Index end = Min::of<Index>(begin + {0}, {1});", tileColumns,
         columns);
    for (ReduceOp op : columnReductions) {
      line("{0} {1}Totals[{2}];", getTotalType(op), getName(op), tileColumns);
      forEachColumn([&] {
        line("{0}Totals[column - begin] = {1};", getName(op), getIdentity(op));
      });
    }
    nest(formatv("for (Index row = band * {0}; row < (band + 1) * {0}; ++row)",
                 chunk),
         [&] {
           defineRowLoads();
           for (const Sweep &sweep : sweeps)
             printSweep(sweep);
           printStores(rowStores, "row");
         });
    if (columnStores.empty())
      return;
    forEachColumn([&] {
      for (ReduceOp op : columnReductions)
        defineAs(op, getName(op) + "Totals[column - begin]");
      printStores(columnStores, formatv("band * {0} + column", columns).str());
    });
  }

  void printSweep(const Sweep &sweep) {
    defineRowValues(sweep.needs);
    bool isIndependent = sweep.accumulations.empty();
    for (ReduceOp op : sweep.reductions) {
      if (op.getLevel() != Level::Row)
        continue;
      line("{0} {1}Total = {2};", getTotalType(op), getName(op),
           getIdentity(op));
      isIndependent = false;
    }
    // An output may be an input's memory, which would otherwise stop
    // vectorization.
    if (isIndependent)
      line("#pragma omp simd");
    forEachColumn([&] {
      defineAll(sweep.needs);
      for (ReduceOp op : sweep.reductions)
        line("{0}{1} = {2}::of<{3}>({0}{1}, {4});", getName(op),
             op.getLevel() == Level::Row ? "Total" : "Totals[column - begin]",
             getCombiner(op), getTotalType(op), getName(op.getInput()));
      printStores(sweep.stores, formatv("row * {0} + column", columns).str());
      for (AccumulateOp op : sweep.accumulations)
        line("{0}[{1}] += {2};", getName(op.getMemref()),
             printPosition(getPosition(op)), getName(op.getValue()));
    });
    for (ReduceOp op : sweep.reductions)
      if (op.getLevel() == Level::Row)
        defineAs(op, getName(op) + "Total");
  }

  int64_t tileColumns, tiles;
};
} // namespace

FailureOr<KernelSource> quipc::emitCpuKernel(KernelOp kernel) {
  return CpuEmitter(kernel).emit();
}
