//===- Folders.cpp - Constants and local identities -----------------------===//

#include "dialects/Quip/QuipOps.h"
#include "llvm/ADT/APSInt.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

bool quip::isExactConversion(Type from, Type to) {
  unsigned fromBits = from.getIntOrFloatBitWidth();
  if (from == to || fromBits == 1)
    return true;
  bool isWider = to.getIntOrFloatBitWidth() > fromBits;
  return isWider && (isa<FloatType>(to) || isa<IntegerType>(from));
}

DenseElementsAttr quip::getSplat(ShapedType type, double number) {
  Type element = type.getElementType();
  if (isa<FloatType>(element))
    return DenseElementsAttr::get(type, FloatAttr::get(element, number));
  if (element.isInteger(1))
    return DenseElementsAttr::get(type, number != 0);
  llvm::APSInt integer(64, /*isUnsigned=*/false);
  bool isExact = false;
  APFloat(number).convertToInteger(integer, APFloat::rmTowardZero, &isExact);
  return getIntegerSplat(type, integer.getSExtValue());
}

DenseElementsAttr quip::getIntegerSplat(ShapedType type, int64_t number) {
  Type element = type.getElementType();
  if (isa<FloatType>(element) || element.isInteger(1))
    return getSplat(type, static_cast<double>(number));
  return DenseElementsAttr::get(type,
                                APInt(64, number, /*isSigned=*/true)
                                    .trunc(element.getIntOrFloatBitWidth()));
}

static std::optional<int64_t> getInteger(Attribute attribute) {
  auto splat = dyn_cast_or_null<SplatElementsAttr>(attribute);
  if (!splat || !isa<IntegerType>(splat.getElementType()))
    return std::nullopt;
  auto value = splat.getSplatValue<APInt>();
  return isUnsigned(splat.getElementType())
             ? static_cast<int64_t>(value.getZExtValue())
             : value.getSExtValue();
}

static std::optional<double> getNumber(Attribute attribute) {
  if (std::optional<int64_t> integer = getInteger(attribute))
    return static_cast<double>(*integer);
  if (auto splat = dyn_cast_or_null<SplatElementsAttr>(attribute))
    return splat.getSplatValue<APFloat>().convertToDouble();
  return std::nullopt;
}

static Attribute getConstant(Value value) {
  auto constant = value.getDefiningOp<ConstantOp>();
  return constant ? constant.getValue() : Attribute();
}

std::optional<double> quip::matchNumber(Value value) {
  return getNumber(getConstant(value));
}
std::optional<int64_t> quip::matchInteger(Value value) {
  return getInteger(getConstant(value));
}

static OpFoldResult resizeSplat(Attribute attribute, ShapedType type) {
  if (auto splat = dyn_cast_or_null<SplatElementsAttr>(attribute))
    return splat.resizeSplat(type);
  return {};
}

/// Makes `op` read what its producer of the same kind reads.
template <typename OpT>
static OpFoldResult foldChain(OpT op, Attribute input) {
  if (op.getInput().getType() == op.getType())
    return op.getInput();
  auto producer = op.getInput().template getDefiningOp<OpT>();
  if (!producer)
    return resizeSplat(input, op.getType());
  if (producer.getInput().getType() == op.getType())
    return producer.getInput();
  op.getInputMutable().assign(producer.getInput());
  return op.getResult();
}

OpFoldResult ConstantOp::fold(FoldAdaptor) { return getValue(); }
OpFoldResult ReshapeOp::fold(FoldAdaptor adaptor) {
  return foldChain(*this, adaptor.getInput());
}
OpFoldResult BroadcastOp::fold(FoldAdaptor adaptor) {
  return foldChain(*this, adaptor.getInput());
}

OpFoldResult TransposeOp::fold(FoldAdaptor adaptor) {
  if (llvm::is_sorted(getPermutation()))
    return getInput();
  auto producer = getInput().getDefiningOp<TransposeOp>();
  if (!producer)
    return resizeSplat(adaptor.getInput(), getType());
  Shape composed = llvm::map_to_vector<4>(getPermutation(), [&](int64_t dim) {
    return producer.getPermutation()[dim];
  });
  if (llvm::is_sorted(composed))
    return producer.getInput();
  setPermutation(composed);
  getInputMutable().assign(producer.getInput());
  return getResult();
}

OpFoldResult SliceOp::fold(FoldAdaptor adaptor) {
  if (getInput().getType() == getType())
    return getInput();
  return resizeSplat(adaptor.getInput(), getType());
}

OpFoldResult ConcatOp::fold(FoldAdaptor adaptor) {
  return getInputs().size() == 1 ? getInputs().front() : OpFoldResult();
}

OpFoldResult GatherOp::fold(FoldAdaptor adaptor) {
  return resizeSplat(adaptor.getInput(), getType());
}

/// `apply` works on both uint64_t, which wraps, and double.
template <typename OpT, typename Function>
static OpFoldResult foldArithmetic(OpT op, typename OpT::FoldAdaptor adaptor,
                                   double rightIdentity, Function apply) {
  std::optional<double> lhs = getNumber(adaptor.getLhs()),
                        rhs = getNumber(adaptor.getRhs());
  if (rhs == rightIdentity)
    return op.getLhs();
  if (lhs == rightIdentity && op->template hasTrait<OpTrait::IsCommutative>())
    return op.getRhs();
  if (!lhs || !rhs)
    return {};
  std::optional<int64_t> left = getInteger(adaptor.getLhs()),
                         right = getInteger(adaptor.getRhs());
  if (!left || !right)
    return getSplat(op.getType(), apply(*lhs, *rhs));
  if (isa<DivOp>(op))
    return {};
  return getIntegerSplat(
      op.getType(), static_cast<int64_t>(apply(static_cast<uint64_t>(*left),
                                               static_cast<uint64_t>(*right))));
}

OpFoldResult AddOp::fold(FoldAdaptor adaptor) {
  return foldArithmetic(*this, adaptor, 0, std::plus());
}
OpFoldResult SubOp::fold(FoldAdaptor adaptor) {
  return foldArithmetic(*this, adaptor, 0, std::minus());
}
OpFoldResult MulOp::fold(FoldAdaptor adaptor) {
  return foldArithmetic(*this, adaptor, 1, std::multiplies());
}
OpFoldResult DivOp::fold(FoldAdaptor adaptor) {
  return foldArithmetic(*this, adaptor, 1, std::divides());
}

template <typename OpT>
static OpFoldResult foldLogic(OpT op, int64_t identity) {
  if (!elementOf(op).isInteger(1))
    return {};
  for (auto [side, other] :
       {std::pair(op.getLhs(), op.getRhs()), {op.getRhs(), op.getLhs()}})
    if (std::optional<int64_t> constant = matchInteger(side))
      return *constant == identity ? other : side;
  return {};
}

OpFoldResult AndOp::fold(FoldAdaptor) { return foldLogic(*this, 1); }
OpFoldResult OrOp::fold(FoldAdaptor) { return foldLogic(*this, 0); }

/// `quip-simplify` compares integers, by their ranges.
OpFoldResult CompareOp::fold(FoldAdaptor adaptor) {
  std::optional<double> lhs = getNumber(adaptor.getLhs()),
                        rhs = getNumber(adaptor.getRhs());
  if (!lhs || !rhs || !isFloat(getLhs()))
    return {};
  std::array results = {*lhs == *rhs, *lhs != *rhs,
                        *lhs<*rhs, *lhs <= *rhs, *lhs> * rhs, *lhs >= *rhs};
  return getIntegerSplat(getType(),
                         results[static_cast<size_t>(getComparison())]);
}

OpFoldResult SelectOp::fold(FoldAdaptor adaptor) {
  if (std::optional<int64_t> condition = getInteger(adaptor.getCondition()))
    return *condition ? getOnTrue() : getOnFalse();
  return getOnTrue() == getOnFalse() ? getOnTrue() : OpFoldResult();
}

OpFoldResult ConvertOp::fold(FoldAdaptor adaptor) {
  if (getInput().getType() == getType())
    return getInput();
  if (std::optional<int64_t> integer = getInteger(adaptor.getInput()))
    return getIntegerSplat(getType(), *integer);
  if (std::optional<double> number = getNumber(adaptor.getInput()))
    return getSplat(getType(), *number);
  auto producer = getInput().getDefiningOp<ConvertOp>();
  if (producer &&
      isExactConversion(elementOf(producer.getInput()), elementOf(producer)))
    return foldChain(*this, {});
  return {};
}

OpFoldResult ReduceOp::fold(FoldAdaptor adaptor) {
  // One over a single element stays: it may be over the rows of a micro-batch.
  if (getKind() == ReduceKind::Sum)
    return {};
  return resizeSplat(adaptor.getInput(), getType());
}

OpFoldResult CumsumOp::fold(FoldAdaptor adaptor) {
  if (shapeOf(getInput()).back() == 1 || getNumber(adaptor.getInput()) == 0.0)
    return getInput();
  return {};
}
