//===- FixedPointOps.cpp - Products of whole numbers ----------------------===//

#include "dialects/Quip/FixedPointOps.h"
#include "dialects/Quip/Fp8Ops.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

#define GET_OP_CLASSES
#include "dialects/Quip/FixedPointOps.cpp.inc"

LogicalResult FixedMatmulOp::verify() {
  ArrayRef<int64_t> lhs = shapeOf(getHigh()), rhs = shapeOf(getRhs());
  if (lhs.size() != 2 || rhs.size() != 2 || lhs[1] != rhs[1] ||
      shapeOf(getLow()) != lhs || shapeOf(*this) != ArrayRef{lhs[0], rhs[0]} ||
      sizeOf(getColumnOffsets()) != rhs[0] ||
      sizeOf(getRowScales()) != lhs[0] || sizeOf(getRowOffsets()) != lhs[0])
    return emitOpError("has matrices, vectors and a result that do not fit");
  if (rhs[0] % kFp8Multiple != 0 || rhs[1] % kFp8Multiple != 0)
    return emitOpError() << "needs a depth and columns in multiples of "
                         << kFp8Multiple;
  return success();
}

// It appears once a step has been differentiated and taken apart.
DimensionRule FixedMatmulOp::getDimensionRule() { return {}; }
double FixedMatmulOp::getBackwardCost(ArrayRef<bool>) { return 0; }

bool FixedMatmulOp::acceptLayout(unsigned operand, StridedLayout &layout) {
  return acceptDenseVectors((*this)->getOperand(operand), layout);
}

/// Two passes at twice the rate take as many cycles as one in 16 bits.
Arithmetic FixedMatmulOp::getArithmetic() {
  return {2 * static_cast<double>(sizeOf(*this)) *
              static_cast<double>(shapeOf(getRhs()).back()),
          elementOf(*this)};
}

int64_t FixedMatmulOp::getWorkspaceBytes() { return 0; }
StringRef FixedMatmulOp::getProfileKind() { return "matmul"; }
std::string FixedMatmulOp::describe() {
  return "fixed-point " + describeShapes({getHigh(), getRhs()}, " x ") + "'";
}
