//===- Example.cpp - The op's answers -------------------------------------===//

#include "Example.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;
using example::DistanceOp;

#include "test/Extension/ExampleDialect.cpp.inc"

#define GET_OP_CLASSES
#include "test/Extension/Example.cpp.inc"

void example::ExampleDialect::initialize() {
  addOperations<DistanceOp, SilentOp>();
}

DimensionRule DistanceOp::getDimensionRule() {
  return DimensionRule()
      .keep({0, kWhole}, 0)
      .keep({kWhole, 0}, 1)
      .reduce({1, 1});
}

/// Rows may lie anywhere, but a row's numbers are adjacent.
bool DistanceOp::acceptLayout(unsigned, StridedLayout &layout) {
  return layout.strides.back() == 1;
}

Arithmetic DistanceOp::getArithmetic() {
  return {3.0 * static_cast<double>(sizeOf(*this) * shapeOf(getPoints())[1]),
          elementOf(*this)};
}

double DistanceOp::getBackwardCost(ArrayRef<bool> wanted) {
  return wanted[0] + wanted[1];
}

/// For the centres' squared lengths.
int64_t DistanceOp::getWorkspaceBytes() {
  return shapeOf(getCentres())[0] * sizeof(float);
}

void DistanceOp::buildVjp(TensorBuilder &b, Value gradient,
                          ArrayRef<bool> wanted,
                          MutableArrayRef<Value> gradients) {
  auto pull = [&](Value own, Value other, Value weights) {
    Value held = b.mul(own, b.reduceRows(ReduceKind::Sum, weights));
    return b.mul(b.sub(held, b.matmul(weights, other)), 2.0);
  };
  if (wanted[0])
    gradients[0] = pull(getPoints(), getCentres(), gradient);
  if (wanted[1])
    gradients[1] = pull(getCentres(), getPoints(), b.transposeMatrix(gradient));
}
