//===- GroupedRules.cpp - Derivatives of grouped products -----------------===//

#include "Rules.h"
#include "dialects/Quip/GroupedOps.h"

using namespace mlir;
using namespace quipc::quip;

namespace quipc {

template <>
void differentiate(GroupedMatmulOp op, const Backward &backward) {
  TensorBuilder &b = backward.b;
  backward.set(1, [&] {
    Value lhs = op.getLhs(), rhs = backward.gradient;
    if (op.getTransposed())
      std::swap(lhs, rhs);
    return b.create<GroupedOuterOp>(op.getRhs().getType(), lhs, rhs,
                                    op.getRoute(), Value());
  });
  backward.set(0, [&] {
    return b.create<GroupedMatmulOp>(backward.gradient, op.getRhs(),
                                     op.getRoute(), !op.getTransposed());
  });
}

template <>
void differentiate(LiveRowsOp, const Backward &backward) {
  backward.set(0, [&] { return backward.gradient; });
}

void attachGroupedRules(MLIRContext &context) {
  attachRules<GroupedMatmulOp, LiveRowsOp>(context);
}

} // namespace quipc
