//===- Totals.cpp - Whole-batch values from those of the parts ------------===//

#include "Totals.h"
#include "dialects/Quip/QuantOps.h"
#include "quipc/Analysis/Indexing.h"
#include "quipc/Support/Names.h"
#include "quipc/Support/Stages.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;
using Kind = BatchDependence::Kind;

/// In a type that parts can be combined in.
static Value widenFully(Inserter &b, Value value) {
  return isFloat(value) ? b.widen(value)
                        : b.convert(value, b.builder.getI64Type());
}

/// The op after the one that defines `value`.
static Operation *getOpAfter(Value value) {
  Operation *op = value.getDefiningOp();
  return op ? op->getNextNode() : &value.getParentBlock()->front();
}

//===----------------------------------------------------------------------===//
// Before the parts run
//===----------------------------------------------------------------------===//

Counters::Pass &Counters::getPass(unsigned pass) {
  while (passes.size() < pass) {
    func::FuncOp added = editor.prependFunction(
        first,
        passes.empty() ? "count" : "count" + std::to_string(passes.size() + 1));
    kPerMicroBatch.set(added);
    kMicroBatches.copy(function, added);
    // `quip-split-devices` must meet a state's readers before its writer.
    if (!passes.empty())
      added->moveBefore(passes.back().function);
    passes.push_back({added, {}});
  }
  return passes[pass - 1];
}

StateOp Counters::addState(Value value) {
  std::string name =
      llvm::formatv("count{0} of {1}", states++, function.getName());
  return editor.addState(Role::Internal, name, typeOf(value));
}

StateOp Counters::count(Value value, ReduceKind kind, unsigned pass) {
  Pass &counter = getPass(pass);
  Inserter b = Inserter::atEnd(counter.function);
  Value own = widenFully(b, b.cloneComputation(value, counter.clones));
  StateOp state = addState(own);
  b.write(state, own, kind);
  // The loss function reports these.
  for (CheckIndexOp check : counter.function.getOps<CheckIndexOp>())
    check.replaceAllUsesWith(check.getInput());
  return state;
}

StateOp Counters::getCommonKey() {
  if (!key) {
    Inserter b = Inserter::atEnd(getPass(1).function);
    Value own = editor.buildRandomKey(b);
    key = addState(own);
    b.write(key, own, ReduceKind::Max);
  }
  return key;
}

/// Makes a mean over the part's rows a term of a sum.
Value Totals::weigh(Value value, ReduceKind &kind) {
  if (kind != ReduceKind::Mean)
    return value;
  kind = ReduceKind::Sum;
  Inserter b(getOpAfter(value));
  b.location = value.getLoc();
  return b.div(value, static_cast<double>(division.countRows()) /
                          static_cast<double>(division.partRows));
}

void Totals::countFirst() {
  Counters counters(function, function, editor);
  DenseSet<Operation *> live = findLiveOps(function);
  for (Operation *op :
       llvm::to_vector(llvm::make_pointer_range(function.front()))) {
    if (!live.contains(op))
      continue;
    Value value = op->getResult(0);
    BatchDependence dependence = batch.get(value);
    // A part's own draw is new to the analysis, and so waits for no pass.
    if (isa<DropoutOp>(op) && dependence.isWhole() && dependence.passes > 0)
      cast<DropoutOp>(op).setKeyAttr(
          SymbolRefAttr::get(counters.getCommonKey()));
    std::optional<ReduceKind> kind = batch.getReduction(value);
    if (!kind || dependence.kind != Kind::Count)
      continue;
    Value own = weigh(value, *kind);
    StateOp state = counters.count(own, *kind, dependence.passes);
    Inserter b(op);
    value.replaceAllUsesWith(b.convert(b.read(state), elementOf(value)));
  }
}

//===----------------------------------------------------------------------===//
// Shares
//===----------------------------------------------------------------------===//

/// Looks through what turns a number of hits into a float.
static Value skipWidening(Value value) {
  auto convert = value.getDefiningOp<ConvertOp>();
  return convert && isFloat(value) && !isFloat(convert.getInput())
             ? stripReshapes(convert.getInput())
             : value;
}

/// The operands in which `op` is linear. None if it is not.
SmallVector<unsigned, 2> Totals::findTerms(Operation *op) const {
  auto isWhole = [&](unsigned operand) {
    return batch.get(op->getOperand(operand)).isWhole();
  };
  auto reduce = dyn_cast<ReduceOp>(op);
  bool adds = reduce && (reduce.getKind() == ReduceKind::Sum ||
                         reduce.getKind() == ReduceKind::Mean);
  if (adds || isView(op) ||
      isa<AddOp, SubOp, NegOp, ConvertOp, ConcatOp, StopGradientOp, CumsumOp,
          HadamardOp>(op))
    return llvm::to_vector<2>(llvm::seq(op->getNumOperands()));
  if (auto custom = dyn_cast<CustomGradientOp>(op))
    return llvm::filter_to_vector<2>(
        llvm::seq<unsigned>(1 + custom.getInputs().size()),
        [&](unsigned operand) {
          return batch.get(op->getOperand(operand)).kind == Kind::Total;
        });
  if (isa<SelectOp>(op) && isWhole(0))
    return {1, 2};
  if (isa<ScatterAddOp>(op) && isWhole(1))
    return {0, 2};
  if (isa<DivOp, GatherOp>(op) && isWhole(1))
    return {0};
  if (!op->hasTrait<Bilinear>() || (!isWhole(0) && !isWhole(1)))
    return {};
  SmallVector<unsigned, 2> terms = {isWhole(0) ? 1U : 0U};
  if (op->getNumOperands() == 3)
    terms.push_back(2);
  return terms;
}

Operation *Totals::findNonlinear(Value value) {
  Operation *op = value.getDefiningOp();
  if (!op || batch.get(value).isWhole() || linear.contains(value))
    return nullptr;
  if (std::optional<ReduceKind> kind = batch.getReduction(skipWidening(value)))
    return kind == ReduceKind::Sum || kind == ReduceKind::Mean ? nullptr : op;
  SmallVector<unsigned, 2> terms = findTerms(op);
  if (terms.empty() || batch.get(value).kind != Kind::Total)
    return op;
  for (unsigned term : terms) {
    Value operand = op->getOperand(term);
    if (Operation *found = findNonlinear(operand))
      return found;
    if (!isFloat(operand))
      return op;
  }
  linear.insert(value);
  return nullptr;
}

Value Totals::getShare(Value value) {
  if (Value known = shares.lookup(value))
    return known;
  Value share = buildShare(value);
  shares[value] = share;
  return share;
}

Value Totals::buildShare(Value value) {
  Inserter b(getOpAfter(value));
  b.location = value.getLoc();
  if (batch.get(value).isWhole())
    return b.div(value, static_cast<double>(division.countParts()));
  // A backward pass is given shares.
  if (isa<BlockArgument>(value))
    return value;
  if (std::optional<ReduceKind> kind = batch.getReduction(skipWidening(value)))
    return weigh(value, *kind);
  Operation *op = value.getDefiningOp(), *share = b.builder.clone(*op);
  for (unsigned term : findTerms(op))
    share->setOperand(term, getShare(op->getOperand(term)));
  return share->getResult(0);
}

//===----------------------------------------------------------------------===//
// After the parts have run
//===----------------------------------------------------------------------===//

Value Totals::buildDeferred(Value value, WriteOp write, IRMapping &clones) {
  if (Value known = clones.lookupOrNull(value))
    return known;
  Operation *op = value.getDefiningOp();
  if (auto custom = dyn_cast<CustomGradientOp>(op)) {
    Value plain = buildDeferred(custom.getValue(), write, clones);
    clones.map(value, plain);
    return plain;
  }
  std::optional<ReduceKind> kind = batch.getReduction(value);
  Inserter after = Inserter::atEnd(finish);
  if (batch.get(value).isWhole() ? isa<ConstantOp, BroadcastOp>(op) : !kind) {
    for (Value operand : op->getOperands())
      buildDeferred(operand, write, clones);
    return after.cloneComputation(value, clones);
  }

  // Whole values pass through a state too, as the weights that they come from
  // may lie on another device. They come last, as a buffer's first write
  // chooses its stage.
  Inserter during(kind ? write : function.front().getTerminator());
  during.location = value.getLoc();
  Value own = kind ? widenFully(during, weigh(value, *kind)) : value;
  std::string name =
      llvm::formatv("total{0} of {1}", states++, function.getName());
  StateOp state = editor.addState(Role::Internal, name, typeOf(own));
  state.setCopyOfAttr(editor.getState(write).getCopyOfAttr());
  during.write(state, own, kind);
  clones.map(value, after.convert(after.read(state), elementOf(value)));
  return clones.lookup(value);
}

void Totals::defer(WriteOp write) {
  if (!finish)
    finish = editor.followFunction(function, "finish");
  StateOp state = editor.getState(write);
  IRMapping clones;
  Value value = buildDeferred(write.getValue(), write, clones);
  Inserter::atEnd(finish).write(state, value);
  if (state.getRole() == Role::Metric) // This write gives it a device.
    write.getValueMutable().assign(Inserter(write).constantLike(value, 0));
  else
    write.erase();
}
