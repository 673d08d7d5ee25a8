//===- SortOps.cpp - Sorting by keys --------------------------------------===//

#include "dialects/Quip/SortOps.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

#define GET_OP_CLASSES
#include "dialects/Quip/SortOps.cpp.inc"

void ArgsortOp::build(OpBuilder &builder, OperationState &state, Value keys,
                      bool descending) {
  build(builder, state, typeOf(keys).clone(builder.getI64Type()), keys,
        descending);
}

LogicalResult ArgsortOp::verify() {
  if (rankOf(*this) == 0)
    return emitOpError("needs a dimension to sort");
  return success();
}

DimensionRule ArgsortOp::getDimensionRule() {
  return DimensionRule::aligned(*this, rankOf(*this) - 1);
}
bool ArgsortOp::acceptLayout(unsigned, StridedLayout &layout) {
  return layout.isDense();
}
Arithmetic ArgsortOp::getArithmetic() {
  return {0, Float32Type::get(getContext())};
}
double ArgsortOp::getBackwardCost(ArrayRef<bool>) { return 0; }
/// Merging goes back and forth between this and the result.
int64_t ArgsortOp::getWorkspaceBytes() { return bytesOf(getResult()); }
