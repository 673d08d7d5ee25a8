//===- GroupedOps.cpp - Products of rows that fall into groups ------------===//

#include "dialects/Quip/GroupedOps.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

#define GET_OP_CLASSES
#include "dialects/Quip/GroupedOps.cpp.inc"

//===----------------------------------------------------------------------===//
// SortRowsOp
//===----------------------------------------------------------------------===//

static int64_t getTableSize(int64_t rows, int64_t groups) {
  return groups + 1 + 2 * rows;
}

void SortRowsOp::build(OpBuilder &builder, OperationState &state, Value choices,
                       int64_t groups) {
  build(builder, state,
        RankedTensorType::get({getTableSize(sizeOf(choices), groups)},
                              builder.getI32Type()),
        choices, groups);
}

LogicalResult SortRowsOp::verify() {
  int64_t size = getTableSize(sizeOf(getChoices()), getGroups());
  if (getGroups() < 1 || !llvm::isInt<32>(size) ||
      shapeOf(*this) != ArrayRef(size))
    return emitOpError("must give a start for each group, an end, and two "
                       "numbers for each row, at positions of 32 bits");
  return success();
}

DimensionRule SortRowsOp::getDimensionRule() { return {}; }
bool SortRowsOp::acceptLayout(unsigned, StridedLayout &layout) {
  return layout.isDense();
}
Arithmetic SortRowsOp::getArithmetic() {
  return {0, Float32Type::get(getContext())};
}
double SortRowsOp::getBackwardCost(ArrayRef<bool>) { return 0; }
int64_t SortRowsOp::getWorkspaceBytes() { return 0; }

//===----------------------------------------------------------------------===//
// What both products share
//===----------------------------------------------------------------------===//

/// On an H200, about 550 TFLOP/s for routed rows against a GEMM's 700.
static constexpr double kRoutedEfficiency = 550.0 / 700;

static int64_t countRows(Value rows) {
  return sizeOf(rows) / shapeOf(rows).back();
}

template <typename OpT>
static LogicalResult verifyRoute(OpT op) {
  Value lhs = op.getLhs(), route = op.getRoute();
  if ((rankOf(lhs) != 2 && rankOf(lhs) != 3) ||
      rankOf(op.getRhs()) != rankOf(lhs) || rankOf(op) != rankOf(lhs))
    return op.emitOpError("needs tensors that all have rank 2, or all rank 3");
  bool isTable = elementOf(route).isInteger(32);
  bool fits = op.isCounted() ? !isTable && sizeOf(route) == 1
              : isTable ? sizeOf(route) ==
                              getTableSize(countRows(lhs), op.countGroups())
                        : shapeOf(route) == shapeOf(lhs).drop_back();
  if (!fits)
    return op.emitOpError("needs a count for a matrix, and otherwise a choice "
                          "for each row or a table of them");
  return success();
}

/// A row's numbers are adjacent.
static bool acceptMatrices(StridedLayout &layout) {
  if (layout.isDense())
    layout.strides = StridedLayout::dense(layout.shape).strides;
  return layout.strides.back() == 1 &&
         layout.strides[layout.shape.size() - 2] >= layout.shape.back();
}

/// A token's picks are evenly spaced rows, or all the same one.
static bool acceptRows(StridedLayout &layout) {
  auto &[shape, strides, offset] = layout;
  if (shape.size() == 2 || layout.isDense())
    return acceptMatrices(layout);
  if (shape[1] == 1)
    strides[1] = 0;
  return strides[2] == 1 &&
         (strides[1] == 0 || strides[0] == shape[1] * strides[1]);
}

template <typename OpT>
static Arithmetic getProductArithmetic(OpT op) {
  return {2 * static_cast<double>(sizeOf(op.getLhs())) *
              static_cast<double>(shapeOf(op).back()),
          elementOf(op.getLhs()), op.isCounted() ? 1 : kRoutedEfficiency};
}

/// Tokens can be taken apart until they are sorted.
template <typename OpT>
static bool hasChoices(OpT op) {
  return !op.isCounted() && elementOf(op.getRoute()).isInteger(64);
}

//===----------------------------------------------------------------------===//
// GroupedMatmulOp
//===----------------------------------------------------------------------===//

static RankedTensorType getProductType(Value lhs, Value rhs, bool transposed) {
  Shape shape(shapeOf(lhs));
  shape.back() = shapeOf(rhs).take_back(2)[!transposed];
  return typeOf(lhs).clone(shape);
}

void GroupedMatmulOp::build(OpBuilder &builder, OperationState &state,
                            Value lhs, Value rhs, Value route,
                            bool transposed) {
  build(builder, state, getProductType(lhs, rhs, transposed), lhs, rhs, route,
        transposed);
}

int64_t GroupedMatmulOp::countGroups() {
  return isCounted() ? 1 : shapeOf(getRhs())[0];
}

LogicalResult GroupedMatmulOp::verify() {
  if (failed(verifyRoute(*this)))
    return failure();
  if (shapeOf(getLhs()).back() !=
          shapeOf(getRhs()).take_back(2)[getTransposed()] ||
      getType() != getProductType(getLhs(), getRhs(), getTransposed()))
    return emitOpError("has rows, matrices and a result that do not fit");
  return success();
}

DimensionRule GroupedMatmulOp::getDimensionRule() {
  DimensionRule rule;
  if (hasChoices(*this))
    rule.keep({0, kWhole, 0}, 0);
  return rule;
}

bool GroupedMatmulOp::acceptLayout(unsigned operand, StridedLayout &layout) {
  return operand == 0   ? acceptRows(layout)
         : operand == 1 ? acceptMatrices(layout)
                        : layout.isDense();
}

Arithmetic GroupedMatmulOp::getArithmetic() {
  return getProductArithmetic(*this);
}
double GroupedMatmulOp::getBackwardCost(ArrayRef<bool> wanted) {
  return wanted[0] + wanted[1];
}
int64_t GroupedMatmulOp::getWorkspaceBytes() { return 0; }
bool GroupedMatmulOp::sharesOperands() { return true; }
StringRef GroupedMatmulOp::getProfileKind() { return "matmul"; }
std::string GroupedMatmulOp::describe() {
  return (isCounted() ? "counted " : "routed ") +
         describeShapes({getLhs(), getRhs()}, " x ") +
         (getTransposed() ? "'" : "");
}

//===----------------------------------------------------------------------===//
// GroupedOuterOp
//===----------------------------------------------------------------------===//

int64_t GroupedOuterOp::countGroups() {
  return isCounted() ? 1 : shapeOf(*this)[0];
}

LogicalResult GroupedOuterOp::verify() {
  if (failed(verifyRoute(*this)))
    return failure();
  ArrayRef<int64_t> lhs = shapeOf(getLhs()), rhs = shapeOf(getRhs());
  Type own = elementOf(getLhs());
  if (lhs.drop_back() != rhs.drop_back() ||
      shapeOf(*this).take_back(2) != ArrayRef{lhs.back(), rhs.back()} ||
      (elementOf(*this) != own && !(isHalf(own) && elementOf(*this).isF32())) ||
      (getAddend() && getAddend().getType() != getType()))
    return emitOpError("has rows, an addend and a result that do not fit");
  return success();
}

DimensionRule GroupedOuterOp::getDimensionRule() {
  DimensionRule rule;
  if (hasChoices(*this) && !getAddend())
    rule.reduce({0, 0, 0});
  return rule;
}

bool GroupedOuterOp::acceptLayout(unsigned operand, StridedLayout &layout) {
  return operand < 2 ? acceptRows(layout) : layout.isDense();
}

Arithmetic GroupedOuterOp::getArithmetic() {
  return getProductArithmetic(*this);
}
/// Nothing differentiates a backward pass.
double GroupedOuterOp::getBackwardCost(ArrayRef<bool>) { return 0; }
int64_t GroupedOuterOp::getWorkspaceBytes() { return 0; }
OpOperand *GroupedOuterOp::getInPlaceOperand() {
  return getAddend() ? &getAddendMutable()[0] : nullptr;
}
bool GroupedOuterOp::sharesOperands() { return true; }
StringRef GroupedOuterOp::getProfileKind() { return "matmul"; }
std::string GroupedOuterOp::describe() {
  return (isCounted() ? "counted " : "routed ") +
         describeShapes({getLhs(), getRhs()}, "' x ");
}

//===----------------------------------------------------------------------===//
// LiveRowsOp
//===----------------------------------------------------------------------===//

LogicalResult LiveRowsOp::verify() {
  if (rankOf(*this) != 2)
    return emitOpError("needs a matrix");
  return success();
}
