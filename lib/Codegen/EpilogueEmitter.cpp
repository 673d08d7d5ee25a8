//===- EpilogueEmitter.cpp - A kernel as part of a product ----------------===//
//
// A few warps take a tile. Each thread has a vector of columns and whole
// bands of rows, so no two meet. No other warp hides a load's latency, so each
// loads a batch of rows while it works on the one before. If that work is
// short, it also has the cache fetch the one after.
//
//===----------------------------------------------------------------------===//

#include "VectorPrinter.h"
#include "kernels/Arguments.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::qexec;
using namespace quipc::hopper::products;
using llvm::formatv;

/// What a thread may hold of each batch.
static constexpr int64_t kLoadedBytes = 128, kMostLoadedRows = 4;
/// A thread's work on this many ops outlasts a load from memory.
static constexpr int64_t kOpsToHideLoad = 640;

namespace {
class EpilogueEmitter : VectorPrinter {
public:
  EpilogueEmitter(KernelOp kernel, int64_t resultColumns, int64_t pieces)
      : VectorPrinter(kernel), tileWidth(tileColumns / pieces) {
    foldInto(resultColumns / pieces);
    int64_t bandRows = columnReductions.empty() ? 1 : chunk;
    useLanes(std::min(kMostLanes, tileWidth / bandRows));
    width = tileWidth / lanes;
    threadRows = tileRows * width / epilogueThreads;
    if (columnReductions.empty())
      chunk = threadRows;

    int64_t rowBytes = 0;
    for (Value load : findVectorLoads(sweeps.front().needs)) {
      auto op = load.getDefiningOp<LoadOp>();
      bool isFixed = isPlain(op) && !getPosition(op).uses(0);
      (isFixed ? fixedLoads : rowLoads).push_back(load);
      rowBytes += isFixed ? 0 : lanes * getElementBytes(op.getMemref());
    }
    batch = std::min(chunk, kMostLoadedRows);
    while (batch > 1 && batch * rowBytes > kLoadedBytes)
      batch /= 2;
  }

  FailureOr<KernelSource> emit() {
    int64_t tilesInRow = llvm::divideCeilSigned(columns, tileWidth);
    return printFunction(
        formatv("QUIP_FUNCTION void tile_{0}({1}, u32 tile, u32 thread)",
                kernel.getName(), printParameters()),
        {"", tilesInRow * llvm::divideCeilSigned(rows, tileRows),
         epilogueThreads},
        [&] {
          line("const Index x = thread % {0}, y = thread / {0};", width);
          line(
              "const Index first = tile % {0} * {1} + x * {2}, column = first;",
              tilesInRow, tileWidth, lanes);
          // Text that does not name the rows serves other variants too.
          std::string end = formatv("firstRow + {0}", threadRows);
          if (rows % (int64_t{clusterBlocks} * tileRows) != 0)
            end = formatv("Min::of({0}, Index({1}))", end, rows);
          line("const Index firstRow = tile / {0} * {1} + y * {2}, endRow = "
               "{3};",
               tilesInRow, tileRows, threadRows, end);
          line("if (first >= {0} || firstRow >= endRow) return;", columns);
          printBands();
        });
  }

  using VectorPrinter::printParameters;

private:
  /// Whether its position needs nothing but the row and the column.
  static bool isPlain(LoadOp op) {
    return !op.getGuard() &&
           llvm::all_of(op.getIndices(), llvm::IsaPred<BlockArgument>);
  }

  void printBands() {
    for (Value load : fixedLoads) {
      line("{0} {1}Fixed;", getVectorType(load), getName(load));
      printVectorLoad(load, keptLoads[load] = getName(load) + "Fixed");
    }
    for (Value load : rowLoads)
      line("{0} {1}Kept[{2}], {1}Rows[{2}];", getVectorType(load),
           getName(load), batch);
    forEachRow("firstRow", [&] { keepLoads(rowLoads); });
    line("#pragma unroll 1");
    nest(formatv(
             "for (Index band = firstRow / {0}; band * {0} < endRow; ++band)",
             chunk),
         [&] {
           for (ReduceOp op : columnReductions) {
             line("{0} {1}Totals[{2}];", getRegisterType(op.getType()),
                  getName(op), lanes);
             unroll("lane", lanes, [&] {
               line("{0}Totals[lane] = {1};", getName(op), getIdentity(op));
             });
           }
           line("#pragma unroll 1");
           nest(formatv("for (Index pass = 0; pass < {0}; pass += {1})", chunk,
                        batch),
                [&] { printBatch(); });
           printColumnStores("Totals[lane]");
         });
  }

  /// In a batch that is cut short, the rows past the end repeat the last one.
  void forEachRow(const Twine &start, function_ref<void()> body) {
    unroll("step", batch, [&] {
      line("const Index ownRow = {0} + step, row = {1};", start.str(),
           rows % batch == 0 ? "ownRow" : "Min::of(ownRow, endRow - 1)");
      body();
    });
  }

  void lookAhead(int64_t distance, function_ref<void()> body) {
    nest(formatv("if (start + {0} < endRow)", distance),
         [&] { forEachRow("start + " + Twine(distance), body); });
  }

  /// They are dear beside the tensor cores. A lone input is the product, which
  /// is in the cache.
  bool needsPrefetches() const {
    auto memrefs = llvm::map_range(rowLoads, [](Value load) {
      return load.getDefiningOp<LoadOp>().getMemref();
    });
    return !llvm::all_equal(memrefs) &&
           std::ssize(findNeeded(sweeps.front().needs)) * lanes * batch <
               kOpsToHideLoad;
  }

  void printPrefetches() {
    for (Value load : rowLoads)
      if (auto op = load.getDefiningOp<LoadOp>(); isPlain(op))
        line("prefetch({0} + ({1}));", getName(op.getMemref()),
             printPosition(getPosition(op)));
  }

  void printBatch() {
    line("const Index start = band * {0} + pass;", chunk);
    if (rows % chunk != 0)
      line("if (start >= endRow) break;");
    unroll("step", batch, [&] {
      for (Value load : rowLoads)
        line("{0}Rows[step] = {0}Kept[step];", getName(load));
    });
    lookAhead(batch, [&] { keepLoads(rowLoads); });
    for (Value load : rowLoads)
      keptLoads[load] = getName(load) + "Rows[step]";
    if (needsPrefetches())
      lookAhead(2 * batch, [&] { printPrefetches(); });
    line("issueLoads();");
    const Sweep &sweep = sweeps.front();
    forEachRow("start", [&] {
      if (rows % batch != 0)
        line("if (ownRow >= endRow) break;");
      printVectorOps(sweep.needs, getOutputs(sweep.stores), [&] {
        defineAll(sweep.needs);
        for (ReduceOp op : sweep.reductions)
          line("{0}Totals[lane] = {1}::of({0}Totals[lane], {2});", getName(op),
               getCombiner(op), getName(op.getInput()));
      });
    });
  }

  static constexpr int64_t kMostLanes = 8;

  /// `width` threads lie side by side in a tile, and each takes `threadRows`
  /// rows, `batch` at a time.
  int64_t tileWidth, width, threadRows, batch;
  SmallVector<Value> fixedLoads, rowLoads;
};
} // namespace

FailureOr<EpilogueSource> quipc::emitEpilogue(KernelOp kernel, int64_t columns,
                                              int64_t pieces) {
  EpilogueEmitter emitter(kernel, columns, pieces);
  FailureOr<KernelSource> tile = emitter.emit();
  if (failed(tile))
    return failure();
  return EpilogueSource{std::move(tile->text), emitter.printParameters()};
}
