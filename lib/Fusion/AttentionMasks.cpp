//===- AttentionMasks.cpp - Reads the masks that exports spell out --------===//

#include "AttentionMasks.h"
#include "quipc/Analysis/Indexing.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

std::optional<TwoLevels> TwoLevels::match(Inserter &b, Value floats) {
  SmallVector<Operation *> steps;
  while (isView(floats.getDefiningOp()) || floats.getDefiningOp<ConvertOp>()) {
    steps.push_back(floats.getDefiningOp());
    floats = steps.back()->getOperand(0);
    if (!isFloat(floats))
      return std::nullopt;
  }
  auto select = floats.getDefiningOp<SelectOp>();
  if (!select)
    return std::nullopt;
  std::optional<double> onTrue = matchNumber(select.getOnTrue()),
                        onFalse = matchNumber(select.getOnFalse());
  if (!onTrue || !onFalse || (onTrue != 0.0 && onFalse != 0.0))
    return std::nullopt;
  Value visible = onTrue == 0.0 ? Value(select.getCondition())
                                : b.logicalNot(select.getCondition());
  for (Operation *step : llvm::reverse(steps))
    if (isView(step))
      visible = b.applyView(step, visible);
  return TwoLevels{visible, *onTrue + *onFalse};
}

namespace {
struct ConditionFinder : MaskConditions {
  explicit ConditionFinder(Value mask) : scores(getVariables(shapeOf(mask))) {
    visit(mask, scores, true);
  }

  void visit(Value value, const Index &index, bool expected) {
    Operation *op = value.getDefiningOp();
    if (matchInteger(value) == static_cast<int64_t>(expected))
      return;
    if (isView(op))
      return visit(op->getOperand(0), getOperandIndex(op, 0, index), expected);
    if (isa<XorOp>(op) && matchInteger(op->getOperand(1)) == 1)
      return visit(op->getOperand(0), index, !expected);
    bool isMasking = isa<SelectOp>(op) && matchInteger(op->getOperand(2)) == 0;
    if (expected ? isa<AndOp>(op) || isMasking : isa<OrOp>(op)) {
      visit(op->getOperand(0), index, expected);
      return visit(op->getOperand(1), index, expected);
    }
    auto compare = dyn_cast<CompareOp>(op);
    (compare && isCausal(compare, index, expected) ? hasCausal : hasOthers) =
        true;
  }

  bool isCausal(CompareOp op, const Index &index, bool expected) {
    std::optional<IndexExpr> lhs = linear.evaluate(op.getLhs(), index),
                             rhs = linear.evaluate(op.getRhs(), index);
    Comparison comparison = op.getComparison();
    if (!lhs || !rhs || comparison == Comparison::Eq ||
        comparison == Comparison::Ne)
      return false;
    // As `excess <= 0`.
    IndexExpr excess =
        comparison == Comparison::Lt || comparison == Comparison::Le
            ? *lhs - *rhs
            : *rhs - *lhs;
    if (comparison == Comparison::Lt || comparison == Comparison::Gt)
      excess = excess + 1;
    return (expected ? excess : IndexExpr(1) - excess) == scores[3] - scores[2];
  }

  Index scores;
  LinearValues linear;
};
} // namespace

MaskConditions MaskConditions::of(Value mask) { return ConditionFinder(mask); }
