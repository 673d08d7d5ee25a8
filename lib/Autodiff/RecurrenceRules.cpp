//===- RecurrenceRules.cpp - The derivatives of a recurrence --------------===//

#include "Rules.h"
#include "dialects/Quip/RecurrenceOps.h"

using namespace mlir;
using namespace quipc::quip;

namespace quipc {

/// Adds up the heads that share one of `like`.
static Value sumGroups(TensorBuilder &b, Value gradient, Value like) {
  ArrayRef<int64_t> shape = shapeOf(like);
  int64_t sharing = sizeOf(gradient) / sizeOf(like);
  if (sharing == 1)
    return gradient;
  Value grouped =
      b.reshape(gradient, {shape[0], shape[1], shape[2], sharing, shape[3]});
  return b.reshape(b.reduce(ReduceKind::Sum, grouped, {3}), shape);
}

template <>
void differentiate(RecurrenceOp op, const Backward &backward) {
  SmallVector<Type> types(op.getOperandTypes());
  types[0] = types[1] = op.getNamedOperands().getTypeOfKeysByHead();
  SmallVector<Value> operands = {backward.gradient};
  llvm::append_range(operands, op.getOperands());
  auto gradients = RecurrenceBackwardOp::create(backward.b.builder, op.getLoc(),
                                                types, operands);
  for (OpResult gradient : gradients->getResults())
    backward.set(gradient.getResultNumber(), [&] {
      return sumGroups(backward.b, gradient,
                       op.getOperand(gradient.getResultNumber()));
    });
}

void attachRecurrenceRules(MLIRContext &context) {
  attachRules<RecurrenceOp>(context);
}

} // namespace quipc
