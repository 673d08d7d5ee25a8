//===- LowerIndexChecks.cpp - Reports indices that are out of range -------===//

#include "quipc/Analysis/Indexing.h"
#include "quipc/Passes.h"
#include "quipc/Support/Location.h"
#include "quipc/Transforms/StepEditor.h"

namespace quipc {
#define GEN_PASS_DEF_LOWERINDEXCHECKSPASS
#include "quipc/Passes.h.inc"
} // namespace quipc

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

/// If `indices` only rearranges one input, with constants mixed in, gives each
/// element's position in the whole batch of that input.
static Value tracePositions(Value indices, StateOp &input, Inserter &b,
                            StepEditor &editor) {
  Operation *op = indices.getDefiningOp();
  auto trace = [&](Value operand) {
    return tracePositions(operand, input, b, editor);
  };
  if (isa<ConstantOp>(op))
    return b.integer(shapeOf(indices), b.builder.getI64Type(), 0);
  if (StateOp state = editor.getStateRead(indices)) {
    if (state.getRole() != Role::Input || (input && input != state))
      return {};
    input = state;
    Value first = b.mul(editor.readMicroBatchIndex(b),
                        static_cast<double>(sizeOf(indices)));
    return b.add(b.iota(shapeOf(indices)), first);
  }
  if (isa<ConvertOp, CheckIndexOp>(op))
    return trace(op->getOperand(0));
  if (!isView(op) && !isa<ConcatOp, SelectOp>(op))
    return {};

  SmallVector<Value> parts = llvm::map_to_vector(
      op->getOperands().drop_front(isa<SelectOp>(op) ? 1 : 0), trace);
  if (llvm::is_contained(parts, Value()))
    return {};
  if (auto concat = dyn_cast<ConcatOp>(op))
    return b.concat(parts, concat.getDim());
  return isView(op) ? b.applyView(op, parts[0])
                    : b.select(op->getOperand(0), parts[0], parts[1]);
}

namespace {
struct LowerIndexChecksPass
    : quipc::impl::LowerIndexChecksPassBase<LowerIndexChecksPass> {
  void runOnOperation() override {
    StepEditor editor(getOperation());
    SmallVector<func::FuncOp> functions = editor.getLossFunctions();
    SmallVector<DenseSet<StateOp>> written(functions.size());
    for (auto [function, faults] : llvm::zip_equal(functions, written)) {
      LinearValues linear;
      auto checks = llvm::to_vector(function.getOps<CheckIndexOp>());
      for (CheckIndexOp op : checks) {
        if (failed(lower(op, linear, faults, editor)))
          return signalPassFailure();
        op.replaceAllUsesWith(op.getInput());
      }
      for (CheckIndexOp op : checks)
        op.erase();
      eraseDeadOps(function);
    }

    // A run must not report what another program left behind.
    for (auto [function, faults] : llvm::zip_equal(functions, written)) {
      if (kContinues.has(function))
        continue;
      Inserter b = Inserter::atEnd(function);
      for (StateOp fault : editor.getStates(Role::IndexFault))
        if (!faults.contains(fault))
          b.write(fault,
                  b.identity(ReduceKind::Min, {}, b.builder.getI64Type()));
    }
  }

  static LogicalResult lower(CheckIndexOp op, LinearValues &linear,
                             DenseSet<StateOp> &written, StepEditor &editor) {
    if (std::optional<IndexExpr> form = linear.getForm(op.getInput())) {
      int64_t min = form->getMin(), max = form->getMax();
      if (min >= op.getLower() && max < op.getUpper())
        return success();
      if (StringAttr message = getConditionMessage(op.getLoc()))
        return emitError(op.getLoc())
               << "a check fails for every batch: " << message.getValue();
      if (!op.getIgnored())
        return op.emitError() << "index " << (min < op.getLower() ? min : max)
                              << " is out of range: it must be from "
                              << op.getLower() << " to " << op.getUpper() - 1;
    }

    Inserter b(op);
    Value indices = op.getInput();
    Type i64 = elementOf(indices);
    auto compare = [&](Comparison comparison, int64_t bound) {
      return b.compare(comparison, indices,
                       b.integer(shapeOf(indices), i64, bound));
    };
    Value isLow = compare(Comparison::Lt, op.getLower());
    Value isBad = b.either(isLow, compare(Comparison::Ge, op.getUpper()));
    if (std::optional<int64_t> ignored = op.getIgnored())
      isBad = b.both(isBad, compare(Comparison::Ne, *ignored));

    StateOp input;
    Value positions = tracePositions(indices, input, b, editor);
    if (!positions) {
      input = {};
      positions = b.iota(shapeOf(indices));
    }
    Value first = b.reduceAll(
        ReduceKind::Min,
        b.select(isBad, positions,
                 b.identity(ReduceKind::Min, shapeOf(indices), i64)));
    b.write(getFaultState(op, input, written, editor), first, ReduceKind::Min);
    return success();
  }

  /// The same check in another function shares its state.
  static StateOp getFaultState(CheckIndexOp op, StateOp input,
                               DenseSet<StateOp> &written, StepEditor &editor) {
    auto range =
        DenseI64ArrayAttr::get(op.getContext(), {op.getLower(), op.getUpper()});
    FlatSymbolRefAttr inputName = input ? SymbolRefAttr::get(input) : nullptr;
    SmallVector<StateOp> faults = editor.getStates(Role::IndexFault);
    for (StateOp fault : faults)
      if (fault.getLoc() == op.getLoc() && fault.getIndexRangeAttr() == range &&
          fault.getIndexInputAttr() == inputName &&
          written.insert(fault).second)
        return fault;

    StateOp fault = editor.addState(Role::IndexFault,
                                    "check" + std::to_string(faults.size()),
                                    RankedTensorType::get({}, elementOf(op)));
    fault->setLoc(op.getLoc());
    fault.setIndexRangeAttr(range);
    fault.setIndexInputAttr(inputName);
    written.insert(fault);
    return fault;
  }
};
} // namespace
