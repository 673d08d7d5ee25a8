//===- Fp8Ops.cpp - Products of 8-bit floats ------------------------------===//
//
// These ops appear once a step has been differentiated and taken apart, so
// their dimension rules and backward costs are empty.
//
//===----------------------------------------------------------------------===//

#include "dialects/Quip/Fp8Ops.h"
#include "kernels/Fp8Arguments.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

#define GET_OP_CLASSES
#include "dialects/Quip/Fp8Ops.cpp.inc"

static_assert(kFp8Multiple == fp8::vectorBytes);

/// Rows are gathered, and tiles are not full.
static constexpr double kRoutedEfficiency = 0.7;

static bool hasWholeVectors(Value bytes) {
  return rankOf(bytes) >= 2 && shapeOf(bytes).back() % kFp8Multiple == 0;
}

bool quip::acceptDenseVectors(Value operand, StridedLayout &layout) {
  if (!layout.isDense())
    return false;
  layout.strides = StridedLayout::dense(layout.shape).strides;
  return sizeOf(operand) == 1 || layout.offset % kFp8Multiple == 0;
}

static Arithmetic multiply(int64_t sums, int64_t depth, Value operand,
                           double efficiency = 1) {
  return {2 * static_cast<double>(sums) * static_cast<double>(depth),
          elementOf(operand), efficiency};
}

static std::string describeProduct(StringRef kind, Value lhs, Value rhs) {
  return kind.str() + " " + describeShapes({lhs, rhs}, " x ") + "'";
}

#define QUIP_FP8_OP(OpT)                                                       \
  DimensionRule OpT::getDimensionRule() { return {}; }                         \
  double OpT::getBackwardCost(ArrayRef<bool>) { return 0; }

/// For an op whose kernels take dense operands, and need no workspace.
#define QUIP_DENSE_FP8_OP(OpT)                                                 \
  QUIP_FP8_OP(OpT)                                                             \
  int64_t OpT::getWorkspaceBytes() { return 0; }                               \
  bool OpT::acceptLayout(unsigned operand, StridedLayout &layout) {            \
    return acceptDenseVectors((*this)->getOperand(operand), layout);           \
  }

//===----------------------------------------------------------------------===//
// ScaledMatmulOp
//===----------------------------------------------------------------------===//

QUIP_FP8_OP(ScaledMatmulOp)

LogicalResult ScaledMatmulOp::verify() {
  ArrayRef<int64_t> lhs = shapeOf(getLhs()), rhs = shapeOf(getRhs());
  if (lhs.size() != 2 || rhs.size() != 2 || lhs[1] != rhs[1] ||
      shapeOf(*this) != ArrayRef{lhs[0], rhs[0]} ||
      (getAddend() && getAddend().getType() != getType()))
    return emitOpError("has matrices, an addend and a result that do not fit");
  if (!hasWholeVectors(getLhs()) || !hasWholeVectors(*this))
    return emitOpError() << "needs a depth and columns in multiples of "
                         << kFp8Multiple;
  if (sizeOf(getRhsScale()) != 1 ||
      (scalesRows() &&
       (sizeOf(getLhsScales()) != lhs[0] || !elementOf(*this).isBF16())))
    return emitOpError("needs one scale for each operand, or for each row of "
                       "the lhs if the result is bf16");
  return success();
}

bool ScaledMatmulOp::acceptLayout(unsigned operand, StridedLayout &layout) {
  OpOperand &own = (*this)->getOpOperand(operand);
  bool isBias = &own == getInPlaceOperand() && scalesRows() &&
                layout.strides[0] == 0 && layout.strides[1] == 1 &&
                layout.offset % kFp8Multiple == 0;
  return isBias || acceptDenseVectors(own.get(), layout);
}

Arithmetic ScaledMatmulOp::getArithmetic() {
  return multiply(sizeOf(*this), shapeOf(getLhs()).back(), getLhs());
}
int64_t ScaledMatmulOp::getWorkspaceBytes() {
  return scalesRows() ? 0
                      : target::getProductWorkspaceBytes(
                            sizeOf(*this), shapeOf(getLhs()).back());
}
OpOperand *ScaledMatmulOp::getInPlaceOperand() {
  return getAddend() ? &getAddendMutable()[0] : nullptr;
}
StringRef ScaledMatmulOp::getProfileKind() { return "matmul"; }
std::string ScaledMatmulOp::describe() {
  return describeProduct("fp8", getLhs(), getRhs());
}

//===----------------------------------------------------------------------===//
// ScaledGroupedMatmulOp
//===----------------------------------------------------------------------===//

QUIP_DENSE_FP8_OP(ScaledGroupedMatmulOp)

LogicalResult ScaledGroupedMatmulOp::verify() {
  ArrayRef<int64_t> lhs = shapeOf(getLhs()), rhs = shapeOf(getRhs()),
                    result = shapeOf(*this);
  if (lhs.size() != 3 || rhs.size() != 3 || result.size() != 3 ||
      lhs[0] != result[0] || (lhs[1] != 1 && lhs[1] != result[1]) ||
      lhs[2] != rhs[2] || rhs[1] != result[2] || !hasWholeVectors(getLhs()) ||
      !hasWholeVectors(*this) || !elementOf(*this).isBF16() ||
      countRoutedRows(getRoute(), rhs[0]) != result[0] * result[1] ||
      sizeOf(getLhsScales()) != lhs[0] * lhs[1] || sizeOf(getRhsScale()) != 1)
    return emitOpError(
        "has rows, matrices, scales and a result that do not fit");
  return success();
}

Arithmetic ScaledGroupedMatmulOp::getArithmetic() {
  return multiply(sizeOf(*this), shapeOf(getLhs()).back(), getLhs(),
                  kRoutedEfficiency);
}
StringRef ScaledGroupedMatmulOp::getProfileKind() { return "matmul"; }
std::string ScaledGroupedMatmulOp::describe() {
  return describeProduct("routed fp8", getLhs(), getRhs());
}

//===----------------------------------------------------------------------===//
// ScaledGroupedOuterOp
//===----------------------------------------------------------------------===//

QUIP_DENSE_FP8_OP(ScaledGroupedOuterOp)

static int64_t countPlaces(Value table, int64_t groups) {
  return (countRoutedRows(table, groups) / fp8::tileRows + groups) *
         fp8::tileRows;
}

LogicalResult ScaledGroupedOuterOp::verify() {
  ArrayRef<int64_t> result = shapeOf(*this);
  int64_t places = result.size() == 3 ? countPlaces(getRoute(), result[0]) : 0;
  if (places == 0 || shapeOf(getLhs()) != ArrayRef{result[1], places} ||
      shapeOf(getRhs()) != ArrayRef{result[2], places} ||
      !hasWholeVectors(*this) || sizeOf(getScale()) != 1 ||
      (getAddend() && getAddend().getType() != getType()))
    return emitOpError(
        "has rows, a scale, an addend and a result that do not fit");
  return success();
}

Arithmetic ScaledGroupedOuterOp::getArithmetic() {
  int64_t groups = shapeOf(*this)[0];
  return multiply(sizeOf(*this) / groups, countRoutedRows(getRoute(), groups),
                  getLhs(), kRoutedEfficiency);
}
OpOperand *ScaledGroupedOuterOp::getInPlaceOperand() {
  return getAddend() ? &getAddendMutable()[0] : nullptr;
}
StringRef ScaledGroupedOuterOp::getProfileKind() { return "matmul"; }
std::string ScaledGroupedOuterOp::describe() {
  return describeProduct("routed fp8", getLhs(), getRhs());
}

//===----------------------------------------------------------------------===//
// Transposed copies
//===----------------------------------------------------------------------===//

QUIP_DENSE_FP8_OP(TransposeFp8Op)
QUIP_DENSE_FP8_OP(TransposeRoutedOp)

static RankedTensorType getTransposedType(Value input) {
  Shape shape(shapeOf(input));
  int64_t &rows = shape[shape.size() - 2];
  rows = llvm::alignTo(rows, kFp8Multiple);
  std::swap(rows, shape.back());
  return typeOf(input).clone(shape);
}

void TransposeFp8Op::build(OpBuilder &builder, OperationState &state,
                           Value input, Value factors) {
  build(builder, state, getTransposedType(input), input, factors);
}

LogicalResult TransposeFp8Op::verify() {
  if (!hasWholeVectors(getInput()) ||
      getType() != getTransposedType(getInput()) ||
      (getFactors() &&
       sizeOf(getFactors()) != shapeOf(getInput()).take_back(2)[0]))
    return emitOpError("has an input, factors and a result that do not fit");
  return success();
}

Arithmetic TransposeFp8Op::getArithmetic() { return {0, elementOf(*this)}; }

static RankedTensorType getRoutedType(Value input, Value table,
                                      int64_t groups) {
  return typeOf(input).clone(
      {shapeOf(input).back(), countPlaces(table, groups)});
}

void TransposeRoutedOp::build(OpBuilder &builder, OperationState &state,
                              Value input, Value route, Value factors,
                              int64_t groups) {
  build(builder, state, getRoutedType(input, route, groups), input, route,
        factors, groups);
}

LogicalResult TransposeRoutedOp::verify() {
  int64_t rows = countRoutedRows(getRoute(), getGroups());
  ArrayRef<int64_t> input = shapeOf(getInput());
  if (input.size() != 3 || !hasWholeVectors(getInput()) || rows < 1 ||
      (input[1] == 1 ? rows % input[0] != 0 : rows != input[0] * input[1]) ||
      getType() != getRoutedType(getInput(), getRoute(), getGroups()) ||
      (getFactors() && sizeOf(getFactors()) != rows))
    return emitOpError("has rows, factors and a result that do not fit");
  return success();
}

Arithmetic TransposeRoutedOp::getArithmetic() { return {0, elementOf(*this)}; }

//===----------------------------------------------------------------------===//
// DecodeFp8Op
//===----------------------------------------------------------------------===//

QUIP_DENSE_FP8_OP(DecodeFp8Op)

Encoding DecodeFp8Op::getEncoding() {
  return {getCodec(), getParts().getTypes(), sizeOf(*this) / getColumns(),
          getColumns(), getNumbers()};
}

LogicalResult DecodeFp8Op::verify() {
  if (!hasWholeVectors(*this) ||
      shapeOf(*this).take_back(2)[0] % kFp8Multiple != 0 ||
      sizeOf(getScale()) != 1)
    return emitOpError() << "needs one scale, and matrices in multiples of "
                         << kFp8Multiple;
  if (std::optional<std::string> defect = findDefect(getEncoding()))
    return emitOpError() << "cannot decode: " << *defect;
  return success();
}

Arithmetic DecodeFp8Op::getArithmetic() { return {0, elementOf(*this)}; }
