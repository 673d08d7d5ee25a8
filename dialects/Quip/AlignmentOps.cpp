//===- AlignmentOps.cpp - The table of a CTC loss -------------------------===//

#include "dialects/Quip/AlignmentOps.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

#define GET_OP_CLASSES
#include "dialects/Quip/AlignmentOps.cpp.inc"

LogicalResult SumAlignmentsOp::verify() {
  ArrayRef<int64_t> shape = shapeOf(*this);
  if (shape.size() != 3 ||
      shapeOf(getMaySkip()) != ArrayRef{shape[0], shape[2]})
    return emitOpError("needs scores of rank 3, and a flag for each place");
  return success();
}

DimensionRule SumAlignmentsOp::getDimensionRule() {
  return DimensionRule().keep({0, 0}, 0);
}
bool SumAlignmentsOp::acceptLayout(unsigned, StridedLayout &layout) {
  return layout.isDense();
}
Arithmetic SumAlignmentsOp::getArithmetic() {
  return {0, Float32Type::get(getContext())};
}
double SumAlignmentsOp::getBackwardCost(ArrayRef<bool>) { return 0; }
int64_t SumAlignmentsOp::getWorkspaceBytes() { return 0; }
