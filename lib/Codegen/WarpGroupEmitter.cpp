//===- WarpGroupEmitter.cpp - Long transforms on sm_90 --------------------===//
//
// Between two transforms with a large dense factor, the tensor cores and shared
// memory would take longer than the memory traffic. WarpGroupPrelude.inc keeps
// such rows in registers. A block then fills its multiprocessor, so it hides
// its own loads: they wait in the memory of a transform that is idle.
//
//===----------------------------------------------------------------------===//

#include "HadamardPlan.h"
#include "VectorPrinter.h"
#include "quipc/Target/Cards.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::qexec;
using llvm::divideCeilSigned;
using llvm::formatv;

static constexpr int64_t kLanes = 8, kSteps = 4, kGroupThreads = 128,
                         kPanelColumns = 64, kGroupRows = 64,
                         kGroupBytes = kGroupRows * kPanelColumns * 2;
/// One transform has two pieces, and the other has one.
static constexpr int64_t kPanels = 3;
/// A fourth group would leave each thread too few registers.
static constexpr int64_t kMostGroups = 3;
/// A thread may hold this many from row to row.
static constexpr int64_t kLastingRegisters = 64;

namespace {
class WarpGroupEmitter : VectorPrinter {
public:
  explicit WarpGroupEmitter(KernelOp kernel)
      : VectorPrinter(kernel), order(columns / kPanelColumns),
        groups(divideCeilSigned(order, kGroupRows)) {}

  bool fits() {
    if (transforms.size() != 2 || groups < 2 || groups > kMostGroups ||
        !accumulations.empty())
      return false;
    earlier = transforms[0], later = transforms[1];
    if (sweepsNeeded.lookup(later) <= sweepsNeeded.lookup(earlier) ||
        earlier.getPieces().size() + later.getPieces().size() != kPanels ||
        getElement(earlier) != getElement(later))
      return false;
    useLanes(kLanes);
    return canHold(earlier) && canHold(later) &&
           llvm::none_of(kernel.getOps<LoadOp>(),
                         [](LoadOp op) { return op.getGuard(); });
  }

  FailureOr<KernelSource> emit(int64_t multiprocessors) {
    blockRows = columnReductions.empty()
                    ? divideCeilSigned(rows, multiprocessors)
                    : chunk;
    planStaging();
    return printCudaKernel({"", divideCeilSigned(rows, blockRows),
                            groups * kGroupThreads,
                            (1 + kPanels * groups) * kGroupBytes,
                            /*usesWarpGroups=*/true},
                           1, [&] { nest("", [&] { printBody(); }); });
  }

private:
  bool canHold(HadamardOp op) const {
    return quip::isHalf(getElement(op)) &&
           HadamardPlan(op).piece >=
               kPanelColumns * std::ssize(op.getPieces()) &&
           isReadInPlace(op);
  }

  /// Runs `body` for each of this thread's vectors, if it has any.
  void forEachVector(function_ref<void()> body) {
    nest("if (isInRow)", [&] { forEachStep(body); });
  }

  void forEachStep(function_ref<void()> body) {
    unroll("step", kSteps, [&] {
      line("const Index first = start + step * 32, column = first;");
      body();
    });
  }

  void inNextRow(function_ref<void()> body) {
    nest("if (ownRow + 1 < endRow)", [&] {
      line("const Index row = ownRow + 1;");
      body();
    });
  }

  void printBody() {
    // Constants then fold into the addresses, which saves registers.
    line("typedef u64 Index;");
    declareTransforms();
    if (!rowReductions.empty())
      line("__shared__ u64 scratch[{0}];", groups * kGroupThreads / 32);
    line("const Index start = threadIdx.x / 4 * 128 + threadIdx.x % 4 * 8, "
         "band = blockIdx.x;");
    line("const u32 endRow = Min::of<u32>((band + 1) * {0}, {1});", blockRows,
         rows);
    line("const bool isInRow = start < {0};", columns);
    for (ReduceOp op : columnReductions) {
      line("{0} {1}Totals[{2}][{3}];", getRegisterType(op.getType()),
           getName(op), kSteps, lanes);
      unroll("at", kSteps * lanes, [&] {
        line("{0}Totals[at / {1}][at % {1}] = {2};", getName(op), lanes,
             getIdentity(op));
      });
    }
    keepVectors();
    nest("", [&] {
      line("const Index row = band * {0};", blockRows);
      startCopies(earlier);
      if (startsEarly(later))
        startCopies(later);
    });
    line("sharePanels();");
    line("#pragma unroll 1");
    nest(formatv("for (u32 ownRow = band * {0}; ownRow < endRow; ++ownRow)",
                 blockRows),
         [&] { printRow(); });
    if (!columnReductions.empty())
      forEachVector([&] { printColumnStores("Totals[step][lane]"); });
  }

  void declareTransforms() {
    StringRef element = getMemoryType(getElement(earlier));
    line("char *const panels = findPanels();");
    line("storeSylvester<{0}>(panels, {1});", element, groups * kGroupThreads);
    int64_t offset = kGroupBytes;
    for (HadamardOp op : transforms) {
      line("alignas(16) static const u32 {0}Signs[] = {1};", getName(op),
           printGroupSigns(op, groups * kGroupThreads));
      line("GroupHadamard<{0}, {1}, {2}> {3}(panels + {4}, panels);", element,
           order, op.getPieces().size(), getName(op), offset);
      offset += std::ssize(op.getPieces()) * groups * kGroupBytes;
    }
  }

  /// What all rows share stays in the registers that totals leave.
  void keepVectors() {
    int64_t spare =
        kLastingRegisters - std::ssize(columnReductions) * kSteps * lanes;
    SmallVector<Value> kept;
    for (LoadOp op : kernel.getOps<LoadOp>()) {
      int64_t registers = kSteps * lanes * getElementBytes(op.getMemref()) / 4;
      if (getTransform(op) || !vectorLoads.contains(op) || registers > spare ||
          !llvm::equal(op.getIndices(), ValueRange(kernel.getColumn())))
        continue;
      spare -= registers;
      kept.push_back(op);
      line("{0} {1}Kept[{2}];", getVectorType(op.getResult()), getName(op),
           kSteps);
    }
    forEachVector([&] { keepLoads(kept); });
    for (Value load : kept)
      keptLoads[load] = getName(load) + "Kept[step]";
  }

  void printRow() {
    line("const Index row = ownRow;");
    defineRowLoads();
    inNextRow([&] {
      forEachVector([&] {
        for (LoadOp op : kernel.getOps<LoadOp>())
          if (isPlainStream(op) && !llvm::is_contained(staged[earlier], op) &&
              !llvm::is_contained(staged[later], op))
            line("prefetch({0});", printAddress(op));
      });
    });
    for (const Sweep &sweep : sweeps) {
      defineRowValues(sweep.needs);
      for (ReduceOp op : sweep.listRowReductions())
        line("{0} {1}Total = {2};", getRegisterType(op.getType()), getName(op),
             getIdentity(op));
      if (sweep.transforms.empty())
        forEachVector([&] { printSweep(sweep, {}); });
      else
        printTransform(sweep, sweep.transforms.front());
      for (ReduceOp op : sweep.listRowReductions())
        defineAs(op,
                 formatv("reduceRow<{0}, {1}>({2}Total, scratch)",
                         getCombiner(op), groups * kGroupThreads, getName(op))
                     .str());
    }
    if (startsEarly(later))
      copyEarly(later);
    if (!rowStores.empty())
      nest("if (threadIdx.x == 0)", [&] { printStores(rowStores); });
  }

  void printTransform(const Sweep &sweep, HadamardOp op) {
    std::string name = getName(op);
    SmallVector<Output> inputs;
    for (auto [number, piece] : llvm::enumerate(op.getPieces()))
      inputs.push_back({piece, getElement(op), formatv("step, {0}", number),
                        false, name + ".put"});
    forEachStep([&] {
      if (!staged[op].empty())
        line("awaitCopies({0} - step);",
             (op == earlier && startsEarly(later) ? 2 : 1) * kSteps - 1);
      readsSlotsOf = op;
      line("{0}.beginStep(step);", name);
      nest("if (isInRow)", [&] { printSweep(sweep, inputs); });
      readsSlotsOf = {};
      line("{0}.endStep(step);", name);
      if (op == later && startsEarly(earlier))
        nest("if (step == 0)", [&] { copyEarly(earlier); });
    });
    // Past this, no warp reads the other transform's memory.
    line("sharePanels();");
    if (op == earlier && !startsEarly(later))
      startCopies(later);
    if (op == later && !startsEarly(earlier))
      inNextRow([&] { startCopies(earlier); });
    line("{0}.mixRows({0}Signs, {1:e17});", name,
         1 / std::sqrt(op.getType().getNumElements()));
  }

  void printSweep(const Sweep &sweep, ArrayRef<Output> inputs) {
    SmallVector<Output> outputs = getOutputs(sweep.stores);
    // The first-level cache is left to what all rows share.
    for (Output &output : outputs)
      output.function = "storeOnly";
    llvm::append_range(outputs, inputs);
    printVectorOps(sweep.needs, outputs, [&] { printLane(sweep); });
  }

  /// A transform's memory has room for a vector for each of its inputs'.
  void planStaging() {
    for (const Sweep &sweep : sweeps) {
      for (HadamardOp op : sweep.transforms) {
        SmallVector<LoadOp, 2> &loads = staged[op];
        for (Value value : findVectorLoads(sweep.needs))
          if (auto load = value.getDefiningOp<LoadOp>();
              isPlainStream(load) && loads.size() < op.getPieces().size() &&
              getVectorType(value) == getVectorType(getElement(op)))
            loads.push_back(load);
      }
    }
  }

  /// Two loads take so long that they are worth a barrier of their own, as soon
  /// as the transform has ended.
  bool startsEarly(HadamardOp op) { return staged[op].size() == 2; }

  void copyEarly(HadamardOp op) {
    line("__syncthreads();");
    inNextRow([&] { startCopies(op); });
  }

  std::string findSlot(HadamardOp op, size_t number) const {
    return formatv("{0}.findSlot(step, {1})", getName(op), number);
  }

  void startCopies(HadamardOp op) {
    forEachVector([&] {
      for (auto [number, load] : llvm::enumerate(staged[op]))
        line("startCopy({0}, {1});", findSlot(op, number), printAddress(load));
      line("endCopies();");
    });
  }

  Type getHeldElement(Value memref) const override {
    return getElement(memref);
  }

  std::string printAddress(LoadOp op) const override {
    if (getTransform(op))
      return formatv("{0}.results[step][{1}]", getName(op.getMemref()),
                     getPosition(op).getConstant() / columns);
    for (auto [number, load] : llvm::enumerate(staged.lookup(readsSlotsOf)))
      if (load == op)
        return findSlot(readsSlotsOf, number);
    return KernelPrinter::printAddress(op);
  }

  /// The rows of a transform's matrix, and the warp groups that share them.
  int64_t order, groups, blockRows = 1;
  DenseMap<Operation *, SmallVector<LoadOp, 2>> staged;
  HadamardOp earlier, later, readsSlotsOf;
};
} // namespace

std::optional<FailureOr<KernelSource>>
quipc::emitWarpGroupKernel(KernelOp kernel) {
  if (kernel.getOps<HadamardOp>().empty())
    return std::nullopt;
  target::Card card = quip::TargetAttr::of(kernel).findCard();
  WarpGroupEmitter emitter(kernel);
  if (card.capability != 90 || !emitter.fits())
    return std::nullopt;
  return emitter.emit(card.limits.multiprocessors);
}
