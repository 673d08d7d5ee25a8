//===- AttentionRules.cpp - The derivatives of fused attention ------------===//

#include "Rules.h"
#include "dialects/Quip/Attention.h"

using namespace mlir;
using namespace quipc::quip;

namespace quipc {

/// A term's gradient is split over the batch until it has this many elements,
/// which fill a GPU.
static constexpr int64_t kEnoughElements = 4 << 20;

/// The derivative of `result` by `argument`, in the block that `b` appends to.
static Value buildSlope(TensorBuilder &b, Value result, Value argument) {
  DenseSet<Value> active = {argument};
  SmallVector<VjpOpInterface> steps;
  auto isActive = [&](Value value) { return active.contains(value); };
  for (auto step : argument.getParentBlock()->getOps<VjpOpInterface>()) {
    if (!isFloat(step->getResult(0)) ||
        llvm::none_of(step->getOperands(), isActive))
      continue;
    active.insert(step->getResult(0));
    steps.push_back(step);
  }
  DenseMap<Value, Value> slopes = {{result, b.constantLike(result, 1)}};
  for (VjpOpInterface step : llvm::reverse(steps)) {
    Value slope = slopes.lookup(step->getResult(0));
    if (!slope)
      continue;
    SmallVector<Value> parts(step->getNumOperands());
    step.buildVjp(b, slope, llvm::map_to_vector(step->getOperands(), isActive),
                  parts);
    for (auto [operand, part] : llvm::zip_equal(step->getOperands(), parts))
      if (Value &total = slopes[operand]; part)
        total = total ? b.add(total, part) : part;
  }
  Value slope = slopes.lookup(argument);
  return slope ? b.convert(slope, elementOf(result))
               : b.constantLike(result, 0);
}

/// By the region's argument of that number, of which the score is the first.
static FusedAttentionBackwardOp buildBackward(FusedAttentionOp op,
                                              const Backward &backward,
                                              TypeRange types,
                                              unsigned argument) {
  auto gradients = FusedAttentionBackwardOp::create(
      backward.b.builder, op.getLoc(), types, op.getQuery(), op.getKey(),
      op.getValue(), op.getOutput(), op.getStats(), backward.gradient,
      op.getTerms(), op.getSpans(), op.getSeed(), op.getScale(), op.getCausal(),
      op.getWindowAttr(), op.getDropout(), /*of_term=*/argument > 0);
  if (op.getChange().empty())
    return gradients;
  setScoreChange(gradients, [&](TensorBuilder &b, ValueRange arguments) {
    IRMapping mapping;
    mapping.map(op.getChange().getArguments(), arguments);
    Value changed =
        applyFormula(b, getChangedScore(op.getChange()), {}, mapping);
    return SmallVector{changed, buildSlope(b, changed, arguments[argument])};
  });
  return gradients;
}

static Value buildTermGradient(FusedAttentionOp op, const Backward &backward,
                               unsigned number) {
  TensorBuilder &b = backward.b;
  Value term = op.getTerms()[number];
  Shape parts = AnyAttention(op).getScoreShape();
  int64_t batches = std::exchange(parts[0], shapeOf(term)[0]);
  while (parts[0] < batches &&
         (llvm::product_of(parts) < kEnoughElements || batches % parts[0] != 0))
    ++parts[0];
  Type type = RankedTensorType::get(parts, b.builder.getF32Type());
  return b.convert(
      b.sumTo(buildBackward(op, backward, type, number + 1).getResult(0),
              shapeOf(term)),
      elementOf(term));
}

/// The sink has a weight like any key, and a value of zero.
static Value buildSinkGradient(FusedAttentionOp op, const Backward &backward) {
  TensorBuilder &b = backward.b;
  Value mean = b.reduceRows(ReduceKind::Sum, b.mul(b.widen(op.getOutput()),
                                                   b.widen(backward.gradient)));
  Value weight = b.unary<ExpOp>(b.sub(op.getSink(), op.getStats()));
  return b.unary<NegOp>(
      b.mul(weight, b.reshape(b.swapDims(mean, 1, 2), shapeOf(weight))));
}

template <>
void differentiate(FusedAttentionOp op, const Backward &backward) {
  auto gradients =
      buildBackward(op, backward, op.getOperands().take_front(3).getTypes(), 0);
  for (OpResult gradient : gradients->getResults())
    backward.set(gradient.getResultNumber(), [&] { return gradient; });
  for (OpOperand &sink : op.getSinkMutable())
    backward.set(sink.getOperandNumber(),
                 [&] { return buildSinkGradient(op, backward); });
  for (auto [number, term] : llvm::enumerate(op.getTermsMutable()))
    backward.set(term.getOperandNumber(),
                 [&] { return buildTermGradient(op, backward, number); });
}

void attachAttentionRules(MLIRContext &context) {
  attachRules<FusedAttentionOp>(context);
}

} // namespace quipc
