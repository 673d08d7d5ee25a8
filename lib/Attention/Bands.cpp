//===- Bands.cpp - Causal masks and windows -------------------------------===//

#include "Masks.h"
#include "quipc/Analysis/Indexing.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

namespace {
/// Reads masks as conjunctions of conditions.
class BandFinder {
public:
  void add(Value mask) {
    scores = getVariables(shapeOf(mask));
    visit(mask, scores, true);
  }

  Band band;
  /// Whether the band is all that they ask for.
  bool isExact = true;

private:
  void visit(Value value, const Index &index, bool expected) {
    Operation *op = value.getDefiningOp();
    if (matchInteger(value) == static_cast<int64_t>(expected))
      return;
    if (isView(op))
      return visit(op->getOperand(0), getOperandIndex(op, 0, index), expected);
    if (isa_and_nonnull<XorOp>(op) && matchInteger(op->getOperand(1)) == 1)
      return visit(op->getOperand(0), index, !expected);
    bool isMasking =
        isa_and_nonnull<SelectOp>(op) && matchInteger(op->getOperand(2)) == 0;
    if (expected ? isa_and_nonnull<AndOp>(op) || isMasking
                 : isa_and_nonnull<OrOp>(op)) {
      visit(op->getOperand(0), index, expected);
      return visit(op->getOperand(1), index, expected);
    }
    auto compare = dyn_cast_or_null<CompareOp>(op);
    isExact &= compare && narrow(compare, index, expected);
  }

  bool narrow(CompareOp op, const Index &index, bool expected) {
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
    if (!expected)
      excess = IndexExpr(1) - excess;
    IndexExpr distance = scores[3] - scores[2];
    if ((excess - distance).isConstant())
      band = band.intersect({.highest = -excess.getConstant()});
    else if ((excess + distance).isConstant())
      band = band.intersect({.lowest = excess.getConstant()});
    else
      return false;
    return true;
  }

  Index scores;
  LinearValues linear;
};
} // namespace

/// The factor with which a closed gate's penalty is sure to reach `value`.
static double findReach(Value value, Value gate) {
  Operation *step = value.getDefiningOp();
  if (value == gate || !step)
    return value == gate;
  auto reach = [&](unsigned operand) {
    Value input = step->getOperand(operand);
    return matchNumber(input).value_or(0) <= kHidingPenalty
               ? 1
               : findReach(input, gate);
  };
  if (isa<AddOp>(step))
    return std::max(findReach(step->getOperand(0), gate),
                    findReach(step->getOperand(1), gate));
  if (isa<ConvertOp, SubOp>(step))
    return findReach(step->getOperand(0), gate);
  if (isa<SelectOp, MaxOp>(step))
    return std::min(reach(step->getNumOperands() - 2),
                    reach(step->getNumOperands() - 1));
  double number = isa<MulOp, DivOp>(step)
                      ? matchNumber(step->getOperand(1)).value_or(0)
                      : 0;
  return number > 0 ? reach(0) * (isa<MulOp>(step) ? number : 1 / number) : 0;
}

/// Of the gates that are sure to hide what they close.
static BandFinder findBand(AttentionOp op, Masks &masks) {
  BandFinder finder;
  finder.band = AnyAttention(op).getBand();
  for (Gate gate : masks.gates) {
    if (gate.select &&
        gate.getPenalty() *
                findReach(getChangedScore(op.getChange()), gate.value) <=
            kHidingPenalty)
      finder.add(masks.buildOpen(gate));
    else
      finder.isExact = false;
  }
  return finder;
}

Band quipc::estimateBand(AttentionOp op) {
  Masks masks(op);
  return findBand(op, masks).band;
}

void quipc::takeBand(AttentionOp op) {
  Masks masks(op);
  BandFinder found = findBand(op, masks);
  // A query whose keys all have a penalty still sees them. So each must be left
  // a key that no bias can hide.
  Shape scores = AnyAttention(op).getScoreShape();
  auto [lowest, highest] = found.band;
  if (masks.gates.empty() || !found.isExact || masks.hasBias ||
      lowest > highest || highest < 0 || scores[2] - 1 + lowest >= scores[3])
    return;
  setBand(op, found.band);
  setScoreChange(op, [&](TensorBuilder &b, ValueRange arguments) {
    return SmallVector{masks.buildChange(
        b, arguments, b.integer({}, b.builder.getI1Type(), 1))};
  });
}
