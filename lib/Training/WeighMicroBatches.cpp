//===- WeighMicroBatches.cpp - Each micro-batch's share of the loss -------===//
//
// A mean of the micro-batches' losses is not the batch's loss when they hold
// different numbers of labels. So counts are taken over the whole batch first,
// and each loss is rewritten so that the losses, and so their gradients, just
// add up.
//
//===----------------------------------------------------------------------===//

#include "BatchAnalysis.h"
#include "quipc/Analysis/Indexing.h"
#include "quipc/Passes.h"
#include "quipc/Support/Manifest.h"

#include <cmath>

namespace quipc {
#define GEN_PASS_DEF_WEIGHMICROBATCHESPASS
#include "quipc/Passes.h.inc"
} // namespace quipc

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;
using Kind = BatchDependence::Kind;

/// Another rank's micro-batches count as this one's do.
static int64_t countShares(func::FuncOp function, StepEditor &editor) {
  return StepEditor::getMicroBatches(function) * editor.getRanks();
}

/// Looks through what turns a number of hits into a float.
static Operation *skipWidening(Value value) {
  auto convert = value.getDefiningOp<ConvertOp>();
  bool isOfIntegers = convert && isFloat(value) && !isFloat(convert.getInput());
  return (isOfIntegers ? stripReshapes(convert.getInput()) : value)
      .getDefiningOp();
}

namespace {
class LossWeigher {
public:
  LossWeigher(func::FuncOp function, WriteOp write, StepEditor &editor)
      : function(function), write(write), editor(editor),
        batch(write.getValue(), editor),
        microBatches(static_cast<double>(countShares(function, editor))) {
    for (Operation *op : batch.ops) {
      Value value = op->getResult(0);
      if (!batch.get(value).usesCount)
        wholeBatch.map(value, value);
      else if (batch.get(value).kind == Kind::Count && batch.reducesRows(op))
        wholeBatch.map(value, countWholeBatch(cast<ReduceOp>(op)));
    }
  }

  void matchWholeBatch() {
    if (batch.coupling)
      warnOfAverage(batch.coupling,
                    "this lets the rows of a batch affect each other");
    Inserter b(write);
    write.getValueMutable().assign(buildShare(b, write.getValue(), {}));
  }

  /// A micro-batch with nothing to count adds 0 instead of 0 / 0, unless all
  /// are so.
  void excuseEmptyMicroBatches() {
    for (Operation *op : batch.ops) {
      auto ratio = dyn_cast<DivOp>(op);
      if (!ratio || batch.get(ratio.getRhs()).kind != Kind::Count)
        continue;
      Inserter b(op);
      Value count = ratio.getRhs(),
            isEmpty = b.compare(Comparison::Eq, count, 0.0);
      ratio.getRhsMutable().assign(
          b.select(isEmpty, b.cloneComputation(count, wholeBatch), count));
    }
  }

private:
  /// What a term is multiplied by on its way to the loss.
  struct Scaling {
    bool byCount = false;
    bool byBatchSize = false;
  };

  Value countWholeBatch(ReduceOp count) {
    if (!counter) {
      counter = editor.prependFunction(function, "count");
      counter->setAttr(kPerMicroBatchAttr,
                       UnitAttr::get(function.getContext()));
    }
    std::string name =
        llvm::formatv("count{0} of {1}", counts++, function.getName());
    StateOp state = editor.addState(Role::Internal, name, count.getType());
    bool isMean = count.getKind() == ReduceKind::Mean;
    Inserter inCounter = Inserter::atEnd(counter);
    inCounter.write(state, inCounter.cloneComputation(count, counterValues),
                    isMean ? ReduceKind::Sum : count.getKind());
    Inserter b(count);
    return isMean ? b.div(b.read(state), microBatches) : b.read(state);
  }

  /// Builds a value whose sum over the micro-batches is `value` of the whole
  /// batch.
  Value buildShare(Inserter &b, Value value, Scaling scaling) {
    Operation *op = value.getDefiningOp();
    b.location = op->getLoc();
    if (batch.get(value).kind <= Kind::Count)
      return b.div(b.cloneComputation(value, wholeBatch), microBatches);
    if (Operation *source = skipWidening(value); batch.reducesRows(source))
      return buildShareOfRows(b, value, cast<ReduceOp>(source), scaling);

    SmallVector<unsigned, 2> terms = findTerms(op, scaling);
    if (terms.empty() || batch.get(value).kind != Kind::Total) {
      warnOfAverage(op,
                    "the " + describeReport() +
                        " is not a sum of means or of ratios to counts here");
      return b.div(value, microBatches);
    }
    SmallVector<Value> operands;
    for (OpOperand &operand : op->getOpOperands())
      operands.push_back(llvm::is_contained(terms, operand.getOperandNumber())
                             ? buildShare(b, operand.get(), scaling)
                             : b.cloneComputation(operand.get(), wholeBatch));
    Operation *share = b.builder.clone(*op);
    share->setOperands(operands);
    return share->getResult(0);
  }

  /// The operands in which `op` is linear, if the others need no model to
  /// compute.
  SmallVector<unsigned, 2> findTerms(Operation *op, Scaling &scaling) const {
    auto reduce = dyn_cast<ReduceOp>(op);
    bool adds = reduce && (reduce.getKind() == ReduceKind::Sum ||
                           reduce.getKind() == ReduceKind::Mean);
    if (adds || isView(op) ||
        isa<AddOp, SubOp, NegOp, ConvertOp, ConcatOp, StopGradientOp>(op))
      return llvm::all_of(op->getOperands(), isFloat)
                 ? llvm::to_vector<2>(llvm::seq(op->getNumOperands()))
                 : SmallVector<unsigned, 2>();
    if (isa<SelectOp>(op) && batch.get(op->getOperand(0)).kind <= Kind::Count)
      return {1, 2};
    if (!isa<MulOp, DivOp>(op))
      return {};

    unsigned term =
        isa<MulOp>(op) && batch.get(op->getOperand(0)).kind <= Kind::Count ? 1
                                                                           : 0;
    Value factor = op->getOperand(1 - term);
    if (batch.get(factor).kind > Kind::Count)
      return {};
    scaling.byCount |= batch.get(factor).usesCount;
    if (std::optional<double> number = matchNumber(factor)) {
      double perRow = std::abs(isa<DivOp>(op) ? *number : 1 / *number) /
                      static_cast<double>(batch.rows);
      scaling.byBatchSize |=
          perRow > 0.5 && std::abs(perRow - std::round(perRow)) < 1e-5 * perRow;
    }
    return {term};
  }

  /// `result` is that of `op`, as a float.
  Value buildShareOfRows(Inserter &b, Value result, ReduceOp op,
                         Scaling scaling) {
    ReduceKind kind = op.getKind();
    if (kind == ReduceKind::Max || kind == ReduceKind::Min) {
      warnOfAverage(op, "this takes an extreme over the rows of a batch");
      return b.div(result, microBatches);
    }
    // Rows that affect each other keep their own micro-batch's counts.
    bool usesCount = batch.get(op).usesCount;
    if (batch.coupling && usesCount)
      return b.div(result, microBatches);

    Value value = b.cloneComputation(result, wholeBatch);
    if (kind == ReduceKind::Mean)
      return b.div(value, microBatches);
    if (scaling.byCount || usesCount)
      return value;
    // An export bakes in `x.shape[0]`, so it looks like any other number.
    warn(op, llvm::formatv("this sum over the rows is divided by no count, so "
                           "it is taken to be {0} over the "
                           "micro-batches. Write .mean() for a mean, or pass "
                           "accumulate=\"sum\" for a sum",
                           scaling.byBatchSize
                               ? "divided by the batch size, and is averaged"
                               : "a plain sum, and is added"));
    return scaling.byBatchSize ? b.div(value, microBatches) : value;
  }

  std::string describeReport() {
    StateOp state = editor.getState(write);
    return state.getRole() == Role::Metric
               ? ("metric " + state.getDisplayName()).str()
               : "loss";
  }

  void warnOfAverage(Operation *op, const Twine &cause) {
    warn(op, cause + ", so it is computed per micro-batch and averaged, which "
                     "differs from the unsplit batch");
  }

  void warn(Operation *op, const Twine &message) {
    // The other functions would repeat it.
    if (function.getName() == kTrainFunction)
      emitWarning(op->getLoc(), message);
  }

  func::FuncOp function, counter;
  WriteOp write;
  StepEditor &editor;
  BatchAnalysis batch;
  double microBatches;
  unsigned counts = 0;
  /// From values to the same with whole-batch counts, and to their clones in
  /// `counter`.
  IRMapping wholeBatch, counterValues;
};

struct WeighMicroBatchesPass
    : quipc::impl::WeighMicroBatchesPassBase<WeighMicroBatchesPass> {
  using Base::Base;

  void runOnOperation() override {
    StepEditor editor(getOperation());
    for (func::FuncOp function : editor.getLossFunctions()) {
      if (countShares(function, editor) == 1)
        continue;
      for (WriteOp write : editor.getReportWrites(function)) {
        write.setCombine(ReduceKind::Sum);
        LossWeigher weigher(function, write, editor);
        if (sum)
          weigher.excuseEmptyMicroBatches();
        else
          weigher.matchWholeBatch();
      }
      eraseDeadOps(function);
    }
  }
};
} // namespace
