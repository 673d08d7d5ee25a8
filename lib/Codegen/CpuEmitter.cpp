//===- CpuEmitter.cpp - Kernels as loops ----------------------------------===//
//
// A block is some columns of a band of rows, as on the GPU.
//
//===----------------------------------------------------------------------===//

#include "HadamardPlan.h"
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
        tileColumns(rowReductions.empty() && transforms.empty()
                        ? std::min(columns, kTileColumns)
                        : columns),
        tiles(llvm::divideCeilSigned(columns, tileColumns)) {}

  FailureOr<KernelSource> emit() {
    return printCpuKernel(rows / chunk * tiles, chunk * tileColumns,
                          [&] { printBlock(); });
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
    if (Value count = findLiveRows()) {
      defineAll(count);
      line("if (band * {0} >= {1}) continue;", chunk, getName(count));
    }
    for (HadamardOp op : transforms) {
      line("static const u32 {0}Signs[] = {1};", getName(op),
           HadamardPlan(op).printSigns());
      line("{0} {1}[{2}];", getRegisterType(getElement(op)), getName(op),
           2 * op.getType().getNumElements());
    }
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
           printStores(rowStores);
         });
    if (columnStores.empty())
      return;
    forEachColumn([&] {
      for (ReduceOp op : columnReductions)
        defineAs(op, getName(op) + "Totals[column - begin]");
      printStores(columnStores);
    });
  }

  void printSweep(const Sweep &sweep) {
    defineRowValues(sweep.needs);
    bool isIndependent = sweep.accumulations.empty();
    for (ReduceOp op : sweep.listRowReductions()) {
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
             op.isOverRow() ? "Total" : "Totals[column - begin]",
             getCombiner(op), getTotalType(op), getName(op.getInput()));
      for (HadamardOp op : sweep.transforms)
        for (auto [number, piece] : llvm::enumerate(op.getPieces()))
          line("{0}[{1} + column] = {2};", getName(op),
               (op.getPieces().size() + number) * columns, getName(piece));
      printStores(sweep.stores);
      for (AccumulateOp op : sweep.accumulations)
        line("{0}[{1}] += {2};", getName(op.getMemref()),
             printPosition(getPosition(op)), getName(op.getValue()));
    });
    for (HadamardOp op : sweep.transforms)
      line("transformRow<{0}, {1}, {2}>({3}, {3}Signs, {4:e17});",
           op.getType().getNumElements(), HadamardPlan(op).pieces,
           getRegisterType(getElement(op)), getName(op),
           1 / std::sqrt(op.getType().getNumElements()));
    for (ReduceOp op : sweep.listRowReductions())
      defineAs(op, getName(op) + "Total");
  }

  int64_t tileColumns, tiles;
};
} // namespace

FailureOr<KernelSource> quipc::emitCpuKernel(KernelOp kernel) {
  return CpuEmitter(kernel).emit();
}
