//===- WeighMicroBatches.cpp - Each part's share of the loss --------------===//
//
// A mean of the parts' losses is not the batch's loss when they hold different
// numbers of labels, or when the loss uses the batch's size. So the unsplit
// batch's function is shrunk to one part, counts are taken over the whole batch
// first, and the loss is rewritten so that the parts' losses, and so their
// gradients, just add up. What cannot be rewritten so is refused.
//
//===----------------------------------------------------------------------===//

#include "OwnLosses.h"
#include "Routes.h"
#include "Totals.h"
#include "mlir/IR/Iterators.h"
#include "quipc/Passes.h"
#include "llvm/ADT/StringExtras.h"

#include <numeric>

namespace quipc {
#define GEN_PASS_DEF_WEIGHMICROBATCHESPASS
#include "quipc/Passes.h.inc"
} // namespace quipc

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;
using Kind = BatchDependence::Kind;

/// An index that only a count uses must still be reported.
static void eraseDeadOpsButChecks(func::FuncOp function) {
  function.walk<WalkOrder::PostOrder, ReverseIterator>([](Operation *op) {
    if (!isa<CheckIndexOp>(op) && op->getNumResults() > 0 && op->use_empty())
      op->erase();
  });
}

static SmallVector<StateOp> findInputsWithRows(func::FuncOp function,
                                               StepEditor &editor) {
  StringRef name = function.getName(),
            variant = name.drop_front(dropVariant(name).size()).substr(1);
  return llvm::filter_to_vector(
      editor.getStates(Role::Input), [&](StateOp input) {
        return input.getVariant() == variant && !input.getShared();
      });
}

namespace {
/// Gives one function the results of the unsplit batch.
class BatchMatcher {
public:
  BatchMatcher(func::FuncOp function, StepEditor &editor)
      : function(function), editor(editor), division(function, editor),
        isUnsplit(kUnsplitRows.has(function)),
        batch(function, countTracedRows(), editor),
        totals(function, batch, division, editor) {}

  LogicalResult run() {
    if (failed(check()))
      return failure();
    if (isUnsplit && failed(split()))
      return failure();
    totals.countFirst();
    for (auto [op, number] : termsOfBackward)
      op->setOperand(number, totals.getShare(op->getOperand(number)));
    for (WriteOp write : llvm::to_vector(function.getOps<WriteOp>())) {
      if (!adding.contains(write)) {
        totals.defer(write);
        continue;
      }
      write.getValueMutable().assign(totals.getShare(write.getValue()));
      write.setCombine(ReduceKind::Sum);
    }
    return success();
  }

private:
  int64_t countTracedRows() {
    if (isUnsplit)
      return division.countRows();
    int64_t rows = 0;
    for (StateOp input : findInputsWithRows(function, editor))
      rows = std::gcd(rows, input.getType().getRank() > 0
                                ? input.getType().getDimSize(0)
                                : 1);
    return std::max<int64_t>(rows, 1);
  }

  LogicalResult check();
  LogicalResult split();
  LogicalResult checkWrite(WriteOp write);
  LogicalResult checkBackward(CustomGradientOp op);
  Operation *findHiddenSize(Value value, bool isCounted);

  LogicalResult refuse(Operation *op, const Twine &cause,
                       StringRef remedy = "") {
    SmallVector<std::string, 2> parts;
    if (division.microBatches > 1)
      parts.push_back(std::to_string(division.microBatches) + " micro-batches");
    if (division.ranks > 1)
      parts.push_back(std::to_string(division.ranks) + " ranks");
    return emitError(op->getLoc())
           << cause << ", so " << llvm::join(parts, " on each of ")
           << " cannot give the unsplit batch's result. "
           << (remedy.empty() ? "Pass" : remedy)
           << " accumulate=\"average\" to average the parts' own losses, as a "
              "hand-written loop or DDP does";
  }

  func::FuncOp function;
  StepEditor &editor;
  Division division;
  bool isUnsplit;
  BatchAnalysis batch;
  Totals totals;
  /// The writes whose values add up over the parts. The others are deferred.
  DenseSet<WriteOp> adding;
  /// The operands that give a backward pass a total, or take one from it.
  SmallVector<std::pair<Operation *, unsigned>> termsOfBackward;
  DenseSet<std::pair<Value, unsigned>> withoutSize;
};
} // namespace

LogicalResult BatchMatcher::check() {
  if (batch.coupling)
    return refuse(batch.coupling,
                  "this lets the rows of a batch affect each other");
  for (CustomGradientOp op : function.getOps<CustomGradientOp>())
    if (failed(checkBackward(op)))
      return failure();
  for (WriteOp write : function.getOps<WriteOp>())
    if (failed(checkWrite(write)))
      return failure();
  return success();
}

LogicalResult BatchMatcher::checkBackward(CustomGradientOp op) {
  SmallVector<OpOperand *> terms;
  for (OpOperand &saved : op.getSavedMutable())
    if (batch.get(saved.get()).kind == Kind::Total)
      terms.push_back(&saved);
  for (auto [input, gradient] : llvm::zip_equal(
           op.getInputs(), op.getBody()->getTerminator()->getOpOperands()))
    if (batch.get(input).isWhole() &&
        batch.get(gradient.get()).kind != Kind::Rows)
      terms.push_back(&gradient);
  for (OpOperand *term : terms) {
    if (Operation *nonlinear = totals.findNonlinear(term->get()))
      return refuse(nonlinear, "this backward pass is not linear in what it "
                               "gets from all the rows of a batch");
    termsOfBackward.emplace_back(term->getOwner(), term->getOperandNumber());
  }
  return success();
}

LogicalResult BatchMatcher::checkWrite(WriteOp write) {
  Value value = write.getValue();
  StateOp state = editor.getState(write);
  bool isLoss = state.getRole() == Role::Loss,
       isReport = isLoss || state.getRole() == Role::Metric;
  if (!isReport && batch.get(value).kind == Kind::Rows)
    return refuse(value.getDefiningOp(),
                  "this keeps the rows of a batch in a buffer");
  Operation *nonlinear = totals.findNonlinear(value);
  if (nonlinear && (isLoss || batch.get(value).kind == Kind::Rows))
    return refuse(nonlinear, "here the loss is not a weighted sum over the "
                             "rows of a batch");
  if (Operation *suspect = isUnsplit ? nullptr : findHiddenSize(value, false))
    return refuse(suspect,
                  "the archive holds only one part's graph, which does not "
                  "tell whether this is divided by the batch's size",
                  "Export it again with quipc.export, pass accumulate=\"sum\" "
                  "to add the parts' own losses, or pass");
  if (isReport && !nonlinear)
    adding.insert(write);
  return success();
}

/// In the graph of one part, `len(x)` is a number like any other. Finds a sum
/// over the rows that no count divides, or a term that is divided by that
/// number.
Operation *BatchMatcher::findHiddenSize(Value value, bool isCounted) {
  Operation *op = value.getDefiningOp();
  if (!withoutSize.insert({value, isCounted}).second)
    return nullptr;
  BatchDependence dependence = batch.get(value);
  if (std::optional<ReduceKind> kind = batch.getReduction(value))
    return kind == ReduceKind::Sum && dependence.kind == Kind::Total &&
                   dependence.passes == 0 && !isCounted
               ? op
               : nullptr;
  if (dependence.isWhole() && isa<DivOp>(op) && batch.rows > 1 &&
      matchNumber(op->getOperand(1)) == static_cast<double>(batch.rows))
    return op;
  if (isa<MulOp, DivOp>(op))
    isCounted |= llvm::any_of(op->getOperands(), [&](Value operand) {
      return batch.get(operand).kind == Kind::Count;
    });
  for (Value operand : op->getOperands())
    if (batch.get(operand).kind != Kind::Rows)
      if (Operation *suspect = findHiddenSize(operand, isCounted))
        return suspect;
  return nullptr;
}

LogicalResult BatchMatcher::split() {
  SmallVector<AttentionOp> drawing = llvm::filter_to_vector(
      function.getOps<AttentionOp>(), [&](AttentionOp op) {
        return !op.getDropout().isZero() && batch.get(op).isWhole();
      });
  splitRows(function, batch, division, editor);
  DenseSet<Operation *> live = findLiveOps(function);
  for (AttentionOp op : drawing)
    if (live.contains(op))
      return refuse(op, "this attention has dropout that all the rows of a "
                        "batch share");
  return success();
}

/// Only a step's writes reach the module.
static void dropUncommittedWrites(func::FuncOp function, StepEditor &editor) {
  for (WriteOp write : llvm::make_early_inc_range(function.getOps<WriteOp>()))
    if (StateOp state = editor.getState(write);
        state.getRole() == Role::Internal && !state.getCommitsTo())
      write.erase();
  eraseDeadOps(function);
}

namespace {
struct WeighMicroBatchesPass
    : quipc::impl::WeighMicroBatchesPassBase<WeighMicroBatchesPass> {
  void runOnOperation() override {
    StepEditor editor(getOperation());
    AccumulationAttr accumulate = kAccumulate.get(getOperation());
    if (failed(checkDimensionRules(getOperation())))
      return signalPassFailure();
    // Functions share their inputs, so those shrink last.
    DenseMap<StateOp, RankedTensorType> partsOfInputs;
    for (func::FuncOp function : editor.getLossFunctions()) {
      Division division(function, editor);
      if (accumulate) {
        if (!kContinues.has(function))
          combineOwnLosses(
              function, accumulate.getValue() == Accumulation::Average, editor);
      } else if (division.countParts() > 1) {
        dropUncommittedWrites(function, editor);
        if (failed(BatchMatcher(function, editor).run()))
          return signalPassFailure();
      }
      if (kUnsplitRows.remove(function))
        for (StateOp input : findInputsWithRows(function, editor))
          partsOfInputs[input] = getPartOfInput(input, division);
      eraseDeadOpsButChecks(function);
      reportRoutes(function, editor);
    }
    for (auto [input, type] : partsOfInputs)
      input.setType(type);
  }
};
} // namespace
