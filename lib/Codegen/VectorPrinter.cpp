//===- VectorPrinter.cpp - Scalar code for adjacent columns ---------------===//

#include "VectorPrinter.h"
#include "mlir/Dialect/Arith/IR/Arith.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::qexec;
using llvm::formatv;

int64_t VectorPrinter::getElementBytes(Value memref) {
  return (getElement(memref).getIntOrFloatBitWidth() + 7) / 8;
}

void VectorPrinter::useLanes(int64_t count) {
  lanes = count;
  variesByLane.insert(kernel.getColumn());
  for (Operation &op : *kernel.getBody())
    if (op.getNumResults() == 1)
      classify(&op);
}

void VectorPrinter::classify(Operation *op) {
  bool varies = llvm::any_of(op->getOperands(), [&](Value operand) {
    return variesByLane.contains(operand);
  });
  if (auto reduce = dyn_cast<ReduceOp>(op)) {
    varies = reduce.getLevel() == Level::Column;
  } else if (isa<HadamardOp>(op)) {
    varies = false;
  } else if (auto below = dyn_cast<BelowOp>(op)) {
    Stride stride = getStride(below, lanes);
    varies = stride == Stride::Adjacent ? below.getBound() % lanes != 0
                                        : stride != Stride::None;
  } else if (auto load = dyn_cast<LoadOp>(op);
             load && !variesByLane.contains(load.getGuard())) {
    Stride stride = getStride(load, lanes);
    varies = stride != Stride::None;
    // A micro-batch's input starts at a multiple of its own size, and no
    // better.
    // A transformed row has gaps between its vectors.
    if (varies && stride != Stride::Other &&
        (stride == Stride::Adjacent || !getTransform(load)) &&
        load.getMemref().getType().getNumElements() % lanes == 0)
      vectorLoads.insert(load);
  }
  if (varies)
    variesByLane.insert(op->getResult(0));
}

bool VectorPrinter::isStreamed(LoadOp op) const {
  return usesColumn.contains(op) && !getTransform(op) &&
         32 * op.getMemref().getType().getNumElements() > rows * columns;
}

bool VectorPrinter::isPlainStream(LoadOp op) const {
  return vectorLoads.contains(op) && isStreamed(op) &&
         llvm::all_of(op.getIndices(), llvm::IsaPred<BlockArgument>);
}

bool VectorPrinter::isReadInPlace(HadamardOp op) const {
  return llvm::all_of(op->getUsers(), [&](Operation *user) {
    IndexExpr shift =
        getPosition(cast<LoadOp>(user)) - IndexExpr::variable(1, columns);
    return shift.isConstant() && shift.getConstant() % columns == 0;
  });
}

void VectorPrinter::unroll(StringRef variable, int64_t count,
                           function_ref<void()> body) {
  line("#pragma unroll");
  nest(formatv("for (int {0} = 0; {0} < {1}; ++{0})", variable, count), body);
}

std::string VectorPrinter::getVectorType(Type element) const {
  return formatv("Vector<{0}, {1}>", getMemoryType(element), lanes);
}

std::string VectorPrinter::getVectorType(Value load) {
  auto op = load.getDefiningOp<LoadOp>();
  Stride stride = getStride(op, lanes);
  if (stride == Stride::Adjacent)
    return getVectorType(getHeldElement(op.getMemref()));
  return formatv("EveryOther<{0}, {1}, {2}>", getMemoryType(load.getType()),
                 lanes, int{stride == Stride::Odd});
}

SmallVector<Value> VectorPrinter::findVectorLoads(ArrayRef<Value> roots) const {
  SmallVector<Value> loads;
  for (Operation *op : findNeeded(roots))
    if (vectorLoads.contains(op->getResult(0)) &&
        !keptLoads.contains(op->getResult(0)))
      loads.push_back(op->getResult(0));
  return loads;
}

void VectorPrinter::printVectorLoad(Value value, StringRef target) {
  auto op = value.getDefiningOp<LoadOp>();
  std::string load = formatv("load({0}, {1});", target, printAddress(op));
  if (op.getGuard())
    line("if ({0}) {1} else {2} = {{};", getName(op.getGuard()), load, target);
  else
    line("{0}", load);
}

SmallVector<VectorPrinter::Output>
VectorPrinter::getOutputs(ArrayRef<StoreOp> stores) const {
  SmallVector<Output> outputs = llvm::map_to_vector(stores, [&](StoreOp op) {
    return Output{
        op.getValue(), op.getValue().getType(),
        formatv("{0} + ({1})", getName(op.getMemref()), printTarget(op))};
  });
  for (size_t next = 1; next < stores.size(); ++next) {
    StoreOp even = stores[next - 1], odd = stores[next];
    outputs[next - 1].interleaves = even.getMemref() == odd.getMemref() &&
                                    getTarget(odd) - getTarget(even) == 1;
  }
  return outputs;
}

/// A vector's store rounds two lanes with one instruction.
static Value getUnrounded(Value value, Type element) {
  auto rounding = value.getDefiningOp<arith::TruncFOp>();
  return rounding && rounding.getType() == element ? rounding.getIn() : value;
}

namespace {
/// A vector's store picks four such bytes with one or two instructions.
struct FloatByte {
  /// Null members unless `value` is what `quip.byte` became.
  explicit FloatByte(Value value) {
    auto narrowing = value.getDefiningOp<arith::TruncIOp>();
    auto shift =
        narrowing ? narrowing.getIn().getDefiningOp<arith::ShRUIOp>() : nullptr;
    auto bits =
        shift ? shift.getLhs().getDefiningOp<arith::BitcastOp>() : nullptr;
    if (!bits)
      return;
    whole = bits.getIn();
    place = shift.getRhs().getDefiningOp<arith::ConstantIntOp>().value() / 8;
  }

  Value whole;
  int64_t place = 0;
};
} // namespace

std::string VectorPrinter::getVectorName(Value load) const {
  return keptLoads.lookup_or(load, getName(load) + "Vector");
}

bool VectorPrinter::isCopy(const Output &output) {
  return vectorLoads.contains(output.value) &&
         output.value.getType() == output.element &&
         getVectorType(output.value) == getVectorType(output.element);
}

void VectorPrinter::printVectorOps(ArrayRef<Value> needs,
                                   ArrayRef<Output> outputs,
                                   function_ref<void()> forLane) {
  define(needs, [&](Value value) { return !variesByLane.contains(value); });
  for (Value load : findVectorLoads(needs)) {
    line("{0} {1}Vector;", getVectorType(load), getName(load));
    printVectorLoad(load, getName(load) + "Vector");
  }
  for (auto [number, output] : llvm::enumerate(outputs))
    if (FloatByte byte(output.value); byte.whole)
      line("ByteOf<{0}> output{1}[{2}];", byte.place, number, lanes);
    else
      line("{0} output{1}[{2}];", getRegisterType(output.element), number,
           lanes);
  unroll("lane", lanes, [&] {
    line("const Index column = first + lane;");
    forLane();
    for (auto [number, output] : llvm::enumerate(outputs))
      if (FloatByte byte(output.value); byte.whole)
        line("output{0}[lane].whole = {1};", number, getName(byte.whole));
      else
        line("output{0}[lane] = {1};", number,
             getName(heldValues.contains(output.value)
                         ? output.value
                         : getUnrounded(output.value, output.element)));
  });
  for (size_t number = 0; number < outputs.size(); ++number) {
    if (!outputs[number].interleaves) {
      line("{0}({1}, {2});", outputs[number].function, outputs[number].address,
           isCopy(outputs[number]) ? getVectorName(outputs[number].value)
                                   : formatv("output{0}", number).str());
      continue;
    }
    line("storeInterleaved({0}, output{1}, output{2});",
         outputs[number].address, number, number + 1);
    ++number;
  }
}

std::string VectorPrinter::printLoad(LoadOp op) {
  if (!vectorLoads.contains(op))
    return KernelPrinter::printLoad(op);
  return roundLoaded(op, getVectorName(op) + "[lane]");
}

void VectorPrinter::keepLoads(ArrayRef<Value> loads) {
  define(loads, [&](Value value) { return !variesByLane.contains(value); });
  for (Value load : loads)
    printVectorLoad(load, getName(load) + "Kept[step]");
}

void VectorPrinter::printLane(const Sweep &sweep) {
  defineAll(sweep.needs);
  for (ReduceOp op : sweep.reductions)
    line("{0}{1} = {2}::of({0}{1}, {3});", getName(op),
         op.isOverRow() ? "Total" : "Totals[step][lane]", getCombiner(op),
         getName(op.getInput()));
}

void VectorPrinter::printColumnStores(StringRef totals) {
  printVectorOps(getValues(columnStores), getOutputs(columnStores), [&] {
    for (ReduceOp op : columnReductions)
      defineAs(op, getName(op) + totals.str());
    defineAll(getValues(columnStores));
  });
}
