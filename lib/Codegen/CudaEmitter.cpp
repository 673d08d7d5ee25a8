//===- CudaEmitter.cpp - Kernels as CUDA ----------------------------------===//

#include "CudaTiling.h"
#include "HadamardPlan.h"
#include "VectorPrinter.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::qexec;
using llvm::formatv;

/// Each border between the pieces of a concat copies a kernel's code.
static constexpr size_t kMostBorders = 3;

/// Fewer than this are in the second-level cache anyway.
static constexpr int64_t kManyElements = 1 << 23;

/// A thread has registers for so many vectors that it has computed.
static constexpr int64_t kMostHeldVectors = 8;

namespace {
class CudaEmitter : VectorPrinter {
public:
  explicit CudaEmitter(KernelOp kernel)
      : VectorPrinter(kernel), tiling(getShape()) {
    // A row that is read again for each sweep is worth a few more exponentials.
    if (!tiling.keepsRow && transforms.empty() && foldSoftmaxSums())
      tiling = CudaTiling(getShape());
    useLanes(tiling.lanes);
    toHold = findValuesToHold();
    if (tiling.steps * std::ssize(toHold) > kMostHeldVectors)
      toHold.clear();
  }

  FailureOr<KernelSource> emit() {
    int64_t sharedBytes = 0;
    for (HadamardOp op : transforms)
      sharedBytes += getPlan(op).getSharedBytes();
    return printCudaKernel(
        {"", tiling.blocks, tiling.width * tiling.height, sharedBytes},
        tiling.blocksAtOnce, [&] { printBody(); });
  }

private:
  KernelShape getShape() {
    int64_t elementBytes = sizeof(double), rowBytes = 0, longestTransform = 0;
    for (HadamardOp op : transforms)
      longestTransform =
          std::max(longestTransform, op.getType().getNumElements());
    for (Operation &op : *kernel.getBody()) {
      if (auto load = dyn_cast<LoadOp>(op);
          load && usesColumn.contains(load) && !getTransform(load))
        elementBytes =
            std::min(elementBytes, getElementBytes(load.getMemref()));
      if (auto load = dyn_cast<LoadOp>(op); load && isStreamed(load))
        rowBytes += columns * getElementBytes(load.getMemref());
      if (auto store = dyn_cast<StoreOp>(op);
          store && store.getLevel() != Level::Row)
        elementBytes =
            std::min(elementBytes, getElementBytes(store.getMemref()));
    }
    return {rows,
            columns,
            chunk,
            elementBytes,
            rowBytes,
            !rowReductions.empty(),
            !columnReductions.empty(),
            !accumulations.empty(),
            llvm::any_of(accumulations,
                         [](AccumulateOp op) { return op.getOrdered(); }),
            !transforms.empty(),
            llvm::any_of(transforms, HadamardPlan::usesTensorCores),
            llvm::any_of(transforms,
                         [](HadamardOp op) {
                           return getElement(op).getIntOrFloatBitWidth() > 16;
                         }),
            longestTransform,
            std::ssize(transforms),
            std::ssize(columnReductions),
            maxima.size() == 1 && sweeps.size() <= 2};
  }

  /// One sweep finds a row's maximum, and the next rounds to bytes by it. The
  /// 16-bit values that both need are worth their registers.
  SmallVector<Value> findValuesToHold() {
    if (sweeps.size() < 2 ||
        llvm::none_of(sweeps.back().stores, [](StoreOp op) {
          return op.getValue().getType().getIntOrFloatBitWidth() == 8;
        }))
      return {};
    DenseSet<Operation *> earlier(llvm::from_range,
                                  findNeeded(sweeps.end()[-2].needs));
    DenseSet<Value> needed(llvm::from_range, sweeps.back().needs);
    SmallVector<Value> found;
    SmallVector<Operation *> later = findNeeded(sweeps.back().needs);
    for (Operation *op : llvm::reverse(later)) {
      Value value = op->getResult(0);
      if (!needed.contains(value) || !variesByLane.contains(value) ||
          isa<LoadOp>(op))
        continue;
      if (earlier.contains(op) && value.getType().isFloat(16))
        found.push_back(value);
      else
        needed.insert_range(op->getOperands());
    }
    return found;
  }

  //===--------------------------------------------------------------------===//
  // Loops
  //===--------------------------------------------------------------------===//

  void printBody() {
    declareTransforms();
    int64_t scratch =
        !columnReductions.empty() && tiling.height > 1
            ? tiling.lanes * tiling.height * tiling.width
            : llvm::divideCeilSigned(tiling.height * tiling.width, 32);
    if (!rowReductions.empty() || !columnReductions.empty())
      line("__shared__ u64 scratch[{0}];", scratch);
    line("const Index x = threadIdx.x % {0}, y = threadIdx.x / {0};",
         tiling.width);
    // Text that does not name the size serves a step's other variants too.
    if (tiling.blocks == tiling.tiles)
      line("const Index tile = blockIdx.x, band = 0;");
    else
      line("const Index tile = blockIdx.x % {0}, band = blockIdx.x / {1};",
           tiling.tiles, tiling.tiles * tiling.owners);
    if (Value count = findLiveRows()) {
      defineAll(count);
      line("if (band * {0} >= {1}) return;", tiling.blockRows, getName(count));
    }
    for (ReduceOp op : columnReductions) {
      line("{0} {1}Totals[{2}][{3}];", getRegisterType(op.getType()),
           getName(op), tiling.steps, tiling.lanes);
      unroll("step", tiling.steps, [&] {
        unroll("lane", tiling.lanes, [&] {
          line("{0}Totals[step][lane] = {1};", getName(op), getIdentity(op));
        });
      });
    }

    // Without stores or barriers, several rows' loads can be under way.
    if (sweeps.size() == 1 && sweeps[0].stores.empty() &&
        rowReductions.empty() && !columnReductions.empty())
      line("#pragma unroll {0}", lanes <= 2 ? 16 : 4);
    // Threads without a row still meet the others at barriers.
    nest(formatv("for (Index pass = 0; pass < {0}; pass += {1})",
                 tiling.blockRows, tiling.height),
         [&] {
           line("const Index ownRow = band * {0} + pass + y;",
                tiling.blockRows);
           bool alwaysHasRow = tiling.blockRows % tiling.height == 0 &&
                               rows % tiling.blockRows == 0;
           line("const bool hasRow = {0};",
                alwaysHasRow ? "true"
                             : formatv("pass + y < {0} && ownRow < {1}",
                                       tiling.blockRows, rows)
                                   .str());
           line("const Index row = hasRow ? ownRow : 0;");
           if (sumsPiecesByColumn())
             prefetchNextRow();
           printRow();
         });
    if (!columnReductions.empty())
      printColumnResults();
  }

  /// Such a kernel, as for RoPE's gradient, has registers for every piece's
  /// loads, but few of them under way.
  bool sumsPiecesByColumn() {
    return !columnReductions.empty() && sweeps.size() == 1 &&
           rowReductions.empty() && !sweeps[0].stores.empty() &&
           rows * columns >= kManyElements &&
           llvm::any_of(kernel.getOps<LoadOp>(), [&](LoadOp op) {
             return op.getGuard() && isStreamed(op);
           });
  }

  void prefetchNextRow() {
    SmallVector<Value> loads;
    for (LoadOp op : kernel.getOps<LoadOp>())
      if (isPlainStream(op))
        loads.push_back(op);
    nest(formatv("if (pass + y + {0} < {1})", tiling.height, tiling.blockRows),
         [&] {
           line("const Index row = ownRow + {0};", tiling.height);
           forEachVector("true", [&] {
             define(loads,
                    [&](Value value) { return !variesByLane.contains(value); });
             for (Value load : loads) {
               auto op = load.getDefiningOp<LoadOp>();
               line("if ({0}) prefetch({1});",
                    op.getGuard() ? getName(op.getGuard()) : "true",
                    printAddress(op));
             }
           });
         });
  }

  /// Runs `body` for each of this thread's vectors, with `column` at its start.
  void forEachVector(StringRef condition, function_ref<void()> body,
                     bool backwards = false) {
    line("#pragma unroll{0}", tiling.unrolledSteps
                                  ? formatv(" {0}", tiling.unrolledSteps).str()
                                  : "");
    nest(backwards
             ? formatv("for (int step = {0}; step >= 0; --step)",
                       tiling.steps - 1)
                   .str()
             : formatv("for (int step = 0; step < {0}; ++step)", tiling.steps)
                   .str(),
         [&] {
           line("const Index first = tile * {0} + (step * {1} + x) * {2}, "
                "column = first;",
                tiling.getTileColumns(), tiling.width, tiling.lanes);
           bool isRagged = columns % tiling.getTileColumns() != 0;
           nest(formatv("if ({0}{1})", condition,
                        isRagged ? formatv(" && first < {0}", columns).str()
                                 : ""),
                body);
         });
  }

  void printRow() {
    defineRowLoads();
    keepRow();
    if (tiling.prefetchesEarly)
      prefetchNextRow();
    for (auto [number, sweep] : llvm::enumerate(sweeps)) {
      defineRowValues(sweep.needs);
      for (ReduceOp op : sweep.listRowReductions())
        line("{0} {1}Total = {2};", getRegisterType(op.getType()), getName(op),
             getIdentity(op));
      for (ReduceOp op : sweep.runningSums)
        line("RunningSum {0}Total;", getName(op));
      prepareHeldValues(number);
      // Turning round at the row's end finds more of it still in the cache.
      forEachVector(
          "hasRow", [&] { printEachPiece(sweep); },
          /*backwards=*/tiling.unrolledSteps != 0 && number % 2 != 0);
      if (tiling.prefetches && number + 2 == sweeps.size())
        prefetchNextRow();
      for (HadamardOp op : sweep.transforms)
        line("{0}.run({0}Signs, {1:e17});", getName(op),
             1 / std::sqrt(op.getType().getNumElements()));
      for (ReduceOp op : sweep.listRowReductions())
        defineAs(op, formatv("reduceRow<{0}, {1}>({2}Total, scratch)",
                             getCombiner(op), tiling.width, getName(op))
                         .str());
      for (ReduceOp op : sweep.runningSums)
        defineAs(
            op,
            formatv("reduceRow<Sum, {0}>({1}Total.relativeTo({2}), scratch)",
                    tiling.width, getName(op), getName(maxima.lookup(op)))
                .str());
    }
    keptLoads.clear();
    heldValues.clear();
    // The next row must not replace what another thread has yet to read.
    if (tiling.blockRows > 1 && !llvm::all_of(transforms, [&](HadamardOp op) {
          return isReadInPlace(op);
        }))
      line("__syncthreads();");
    if (rowStores.empty())
      return;
    // A guard can delay a row's load until after the last reduction, and a
    // store may overwrite what it reads.
    if (llvm::any_of(kernel.getOps<LoadOp>(), [&](LoadOp op) {
          return op.getGuard() &&
                 !llvm::is_contained(op.getIndices(), kernel.getColumn());
        }))
      line("__syncthreads();");
    nest("if (hasRow && x == 0)", [&] { printStores(rowStores); });
  }

  /// Starts all of a row's loads at once, and keeps them for every sweep.
  void keepRow() {
    if (sweeps.size() < 2 || !tiling.keepsRow)
      return;
    SmallVector<Value> needs, kept;
    for (const Sweep &sweep : sweeps)
      needs.append(sweep.needs);
    for (Value load : findVectorLoads(needs)) {
      // What all rows share is in the cache, and a long row needs the
      // registers.
      if (sweepsNeeded.lookup(load) != 0 ||
          (tiling.blocksAtOnce != 0 &&
           !llvm::is_contained(load.getDefiningOp<LoadOp>().getIndices(),
                               kernel.getRow())))
        continue;
      kept.push_back(load);
      line("{0} {1}Kept[{2}];", getVectorType(load), getName(load),
           tiling.steps);
    }
    forEachVector("hasRow", [&] { keepLoads(kept); });
    for (Value load : kept)
      keptLoads[load] = getName(load) + "Kept[step]";
  }

  void prepareHeldValues(size_t sweep) {
    for (Value value : toHold) {
      if (sweep + 2 == sweeps.size())
        line("{0} {1}Held[{2}];", getVectorType(value.getType()),
             getName(value), tiling.steps);
      if (sweep + 1 == sweeps.size())
        heldValues[value] = getName(value) + "Held[step][lane]";
    }
  }

  /// A concat's pieces are all computed, and one is selected. Where whole warps
  /// agree on which, each piece gets a copy of the sweep, and that only its own
  /// work.
  void printEachPiece(const Sweep &sweep) {
    SmallVector<Value> borders;
    int64_t warpColumns = 32 * tiling.lanes;
    for (Operation *op : findNeeded(sweep.needs))
      if (auto below = dyn_cast<BelowOp>(op);
          below && columns % warpColumns == 0 &&
          below.getBound() % warpColumns == 0 &&
          !variesByLane.contains(below) &&
          getStride(below, warpColumns) == Stride::Adjacent)
        borders.push_back(below);
    if (borders.empty() || borders.size() > kMostBorders)
      return printSweep(sweep);
    defineAll(borders);
    for (Value border : borders)
      nest(formatv("{0}if ({1})", border == borders.front() ? "" : "else ",
                   getName(border)),
           [&] { printSweep(sweep); });
    nest("else", [&] { printSweep(sweep); });
  }

  void printSweep(const Sweep &sweep) {
    SmallVector<Output> outputs = getOutputs(sweep.stores);
    if (&sweep + 1 == &sweeps.back())
      for (Value value : toHold)
        outputs.push_back(
            {value, value.getType(), getName(value) + "Held + step"});
    for (HadamardOp op : sweep.transforms)
      for (auto [number, piece] : llvm::enumerate(op.getPieces()))
        outputs.push_back({piece, getPlan(op).element,
                           formatv("first + {0}", number * columns), false,
                           getName(op) + ".put"});
    for (ReduceOp op : sweep.runningSums)
      line("float {0}Lanes[{1}];", getName(op), tiling.lanes);
    printVectorOps(sweep.needs, outputs, [&] {
      printLane(sweep);
      for (ReduceOp op : sweep.runningSums)
        line("{0}Lanes[lane] = {1};", getName(op),
             getName(maxima.lookup(op).getInput()));
      for (AccumulateOp op : sweep.accumulations)
        printAccumulation(op);
    });
    for (ReduceOp op : sweep.runningSums)
      line("{0}Total.add({0}Lanes, {1}Total);", getName(op),
           getName(maxima.lookup(op)));
  }

  void printAccumulation(AccumulateOp op) {
    line("const Index target = {0};", printPosition(getPosition(op)));
    if (op.getOrdered())
      line("if (target / {0} % {1} == blockIdx.x / {2} % {1}) {3}[target] += "
           "{4};",
           columns, tiling.owners, tiling.tiles, getName(op.getMemref()),
           getName(op.getValue()));
    else
      line("atomicAdd({0} + target, {1});", getName(op.getMemref()),
           getName(op.getValue()));
  }

  void printColumnResults() {
    unroll("step", tiling.steps, [&] {
      for (ReduceOp op : columnReductions)
        line("reduceColumns<{0}, {1}, {2}>({3}Totals[step], scratch);",
             getCombiner(op), tiling.width, tiling.height, getName(op));
    });
    forEachVector("y == 0", [&] { printColumnStores("Totals[step][lane]"); });
  }

  //===--------------------------------------------------------------------===//
  // Hadamard transforms
  //===--------------------------------------------------------------------===//

  HadamardPlan getPlan(HadamardOp op) const {
    return {op, tiling.width, tiling.spareRegisters};
  }

  void declareTransforms() {
    int64_t offset = 0;
    for (HadamardOp op : transforms) {
      HadamardPlan plan = getPlan(op);
      int64_t length = op.getType().getNumElements();
      line("alignas(8) static const u32 {0}Signs[] = {1};", getName(op),
           plan.printSigns());
      line("const {0} {1}(sharedMemory + {2});",
           plan.tall
               ? formatv("TiledHadamard<{0}, {1}, {2}, {3}, {4}, {5}, {6}>",
                         getMemoryType(plan.element), length, plan.piece,
                         tiling.width, plan.tall, plan.wide, plan.isSparse)
                     .str()
               : formatv("PlainHadamard<{0}, {1}, {2}, {3}>",
                         getMemoryType(plan.element), length, plan.pieces,
                         tiling.width)
                     .str(),
           getName(op), offset);
      offset += plan.getSharedBytes();
    }
  }

  Type getHeldElement(Value memref) const override {
    auto op = memref.getDefiningOp<HadamardOp>();
    return op ? getPlan(op).element : getElement(memref);
  }

  std::string printAddress(LoadOp op) const override {
    return getTransform(op) ? formatv("{0}.find({1})", getName(op.getMemref()),
                                      printPosition(getPosition(op)))
                                  .str()
                            : KernelPrinter::printAddress(op);
  }

  SmallVector<Value> toHold;
  CudaTiling tiling;
};
} // namespace

FailureOr<KernelSource> quipc::emitCudaKernel(KernelOp kernel) {
  return CudaEmitter(kernel).emit();
}
