//===- ScalarOps.cpp - Elementwise quip ops as arith and math -------------===//

#include "quipc/Codegen/ScalarOps.h"
#include "dialects/Exec/GroupedOps.h"
#include "dialects/Quip/FixedPointOps.h"
#include "dialects/Quip/GroupedOps.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

Type ScalarBuilder::getScalarType(Type element) {
  return element.isUnsignedInteger()
             ? IntegerType::get(element.getContext(),
                                element.getIntOrFloatBitWidth())
             : element;
}

Type ScalarBuilder::getWideType(Type element) {
  if (isa<IntegerType>(element))
    return getI64Type();
  return element.isF64() ? element : getF32Type();
}

Value ScalarBuilder::buildNumber(Type type, int64_t number) {
  return arith::ConstantOp::create(
      *this, getIntegerSplat(RankedTensorType::get({}, type), number)
                 .getSplatValue<TypedAttr>());
}

Value ScalarBuilder::buildConstant(ConstantOp op) {
  if (std::optional<int64_t> integer = matchInteger(op))
    return buildNumber(getScalarType(elementOf(op)), *integer);
  return arith::ConstantOp::create(
      *this, cast<SplatElementsAttr>(op.getValue()).getSplatValue<TypedAttr>());
}

Value ScalarBuilder::buildNot(Value condition) {
  return arith::XOrIOp::create(*this, condition, buildNumber(getI1Type(), 1));
}

Value ScalarBuilder::buildConversion(Value value, Type from, Type to) {
  if (from == to)
    return value;
  Type wideFrom = getWideType(from), wideTo = getWideType(to);
  if (from != wideFrom) {
    Value wide =
        isa<FloatType>(from)
            ? arith::ExtFOp::create(*this, wideFrom, value).getResult()
        : isUnsigned(from)
            ? arith::ExtUIOp::create(*this, wideFrom, value).getResult()
            : arith::ExtSIOp::create(*this, wideFrom, value).getResult();
    return buildConversion(wide, wideFrom, to);
  }
  if (to.isInteger(1))
    return buildComparison(Comparison::Ne, value, buildNumber(from, 0));
  if (to != wideTo) {
    value = buildConversion(value, from, wideTo);
    if (isa<FloatType>(to))
      return arith::TruncFOp::create(*this, to, value);
    return arith::TruncIOp::create(*this, getScalarType(to), value);
  }
  if (isa<IntegerType>(from))
    return arith::SIToFPOp::create(*this, to, value);
  if (isa<IntegerType>(to))
    return arith::FPToSIOp::create(*this, to, value);
  if (to.isF64())
    return arith::ExtFOp::create(*this, to, value);
  return arith::TruncFOp::create(*this, to, value);
}

Value ScalarBuilder::buildComparison(Comparison comparison, Value lhs,
                                     Value rhs) {
  using F = arith::CmpFPredicate;
  using I = arith::CmpIPredicate;
  constexpr std::array kFloat = {F::OEQ, F::UNE, F::OLT,
                                 F::OLE, F::OGT, F::OGE};
  constexpr std::array kInteger = {I::eq,  I::ne,  I::slt,
                                   I::sle, I::sgt, I::sge};
  if (isa<FloatType>(lhs.getType()))
    return arith::CmpFOp::create(*this, kFloat[static_cast<size_t>(comparison)],
                                 lhs, rhs);
  return arith::CmpIOp::create(*this, kInteger[static_cast<size_t>(comparison)],
                               lhs, rhs);
}

template <typename From, typename To>
struct Becomes {
  static Value build(ImplicitLocOpBuilder &builder, Operation *op, Value x,
                     Value y) {
    if (!isa<From>(op))
      return {};
    if constexpr (From::template hasTrait<OpTrait::OneOperand>())
      return To::create(builder, x);
    else
      return To::create(builder, x, y);
  }
};

/// Builds the op that the table `Rules` gives for `op`.
template <typename... Rules>
static Value translate(ImplicitLocOpBuilder &builder, Operation *op, Value x,
                       Value y) {
  Value result;
  (void)((result = Rules::build(builder, op, x, y)) || ...);
  return result;
}

Value ScalarBuilder::buildFloatOp(Operation *op, Value x, Value y) {
  if (isa<SigmoidOp>(op)) {
    Value one = buildNumber(x.getType(), 1),
          falling = math::ExpOp::create(*this, arith::NegFOp::create(*this, x));
    return arith::DivFOp::create(*this, one,
                                 arith::AddFOp::create(*this, one, falling),
                                 arith::FastMathFlags::arcp);
  }
  return translate<
      Becomes<NegOp, arith::NegFOp>, Becomes<AddOp, arith::AddFOp>,
      Becomes<SubOp, arith::SubFOp>, Becomes<MulOp, arith::MulFOp>,
      Becomes<DivOp, arith::DivFOp>, Becomes<MaxOp, arith::MaximumFOp>,
      Becomes<MinOp, arith::MinimumFOp>, Becomes<AbsOp, math::AbsFOp>,
      Becomes<FloorOp, math::FloorOp>, Becomes<ExpOp, math::ExpOp>,
      Becomes<Expm1Op, math::ExpM1Op>, Becomes<LogOp, math::LogOp>,
      Becomes<Log1pOp, math::Log1pOp>, Becomes<SqrtOp, math::SqrtOp>,
      Becomes<RsqrtOp, math::RsqrtOp>, Becomes<SinOp, math::SinOp>,
      Becomes<CosOp, math::CosOp>, Becomes<TanhOp, math::TanhOp>,
      Becomes<ErfOp, math::ErfOp>, Becomes<PowOp, math::PowFOp>,
      Becomes<Atan2Op, math::Atan2Op>>(*this, op, x, y);
}

Value ScalarBuilder::buildIntegerOp(Operation *op, Value x, Value y) {
  if (isa<NegOp>(op))
    return arith::SubIOp::create(*this, buildNumber(x.getType(), 0), x);
  return translate<
      Becomes<AddOp, arith::AddIOp>, Becomes<SubOp, arith::SubIOp>,
      Becomes<MulOp, arith::MulIOp>, Becomes<DivOp, arith::DivSIOp>,
      Becomes<MaxOp, arith::MaxSIOp>, Becomes<MinOp, arith::MinSIOp>,
      Becomes<AndOp, arith::AndIOp>, Becomes<OrOp, arith::OrIOp>,
      Becomes<XorOp, arith::XOrIOp>, Becomes<AbsOp, math::AbsIOp>>(*this, op, x,
                                                                   y);
}

Value ScalarBuilder::buildElementwise(Operation *op, ArrayRef<Value> operands) {
  Type element = elementOf(op->getOperand(0));
  if (isa<CopyOp>(op))
    return operands[0];
  if (auto live = dyn_cast<LiveRowsOp>(op))
    return qexec::LiveRowsOp::create(*this, operands[0].getType(), operands[0],
                                     operands[1], shapeOf(live)[0]);
  if (auto byte = dyn_cast<ByteOp>(op)) {
    Value bits = arith::BitcastOp::create(*this, getI32Type(), operands[0]),
          shift = buildNumber(getI32Type(),
                              8 * static_cast<int64_t>(byte.getPlace()));
    return arith::TruncIOp::create(*this, getI8Type(),
                                   arith::ShRUIOp::create(*this, bits, shift));
  }
  if (isa<SelectOp>(op))
    return arith::SelectOp::create(*this, operands[0], operands[1],
                                   operands[2]);
  if (isa<ConvertOp>(op))
    return buildConversion(operands[0], element, elementOf(op->getResult(0)));

  Type wide = isa<AndOp, OrOp, XorOp>(op) ? element : getWideType(element);
  Value x = buildConversion(operands[0], element, wide);
  Value y = operands.size() > 1 ? buildConversion(operands[1], element, wide)
                                : Value();
  if (auto compare = dyn_cast<CompareOp>(op))
    return buildComparison(compare.getComparison(), x, y);
  Value result =
      isa<FloatType>(wide) ? buildFloatOp(op, x, y) : buildIntegerOp(op, x, y);
  return result ? buildConversion(result, wide, element) : Value();
}

Value ScalarBuilder::buildRandomBits(Value key, int64_t first, Value position) {
  auto number = [&](uint64_t bits) {
    return buildNumber(getI64Type(), static_cast<int64_t>(bits));
  };
  auto multiply = [&](Value x, uint64_t factor) -> Value {
    return arith::MulIOp::create(*this, x, number(factor));
  };
  auto fold = [&](Value x, uint64_t shift) -> Value {
    return arith::XOrIOp::create(
        *this, x, arith::ShRUIOp::create(*this, x, number(shift)));
  };
  Value count = arith::AddIOp::create(*this, position, number(first + 1));
  Value state =
      arith::AddIOp::create(*this, key, multiply(count, 0x9e3779b97f4a7c15));
  return fold(multiply(fold(multiply(fold(state, 30), 0xbf58476d1ce4e5b9), 27),
                       0x94d049bb133111eb),
              31);
}
