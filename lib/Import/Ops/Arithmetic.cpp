//===- Arithmetic.cpp - Elementwise arithmetic, logic and selection -------===//

#include "Ops/Formulas.h"

#include <cmath>

namespace quipc::importer {

static LogicalResult refuseBools(Call &call) {
  return call.error("it is not defined for bools");
}

/// One op on two tensors rounds once as it is. With a number, it is widened so
/// that the number is not rounded to 16 bits.
static std::pair<Value, Value> operandPair(Call &call) {
  if (call.isNumber("self") || call.isNumber("other"))
    return {call.wideOperand("self"), call.wideOperand("other")};
  return {call.operand("self"), call.operand("other")};
}

/// `OpT` on numbers, and `BoolOpT` on bools.
template <typename OpT, typename BoolOpT>
static LogicalResult importBinary(Call &call) {
  auto [lhs, rhs] = operandPair(call);
  return call.giveRounded(isBoolType(call.commonType)
                              ? call.b.binary<BoolOpT>(lhs, rhs)
                              : call.b.binary<OpT>(lhs, rhs));
}

static LogicalResult importAdd(Call &call) {
  if (call.number("alpha") == 1)
    return importBinary<AddOp, OrOp>(call);
  if (isBoolType(call.commonType))
    return refuseBools(call);
  Value scaled =
      call.b.mul(call.wideOperand("other"), call.wideOperand("alpha"));
  return call.giveRounded(call.b.add(call.wideOperand("self"), scaled));
}

template <bool Reversed>
static LogicalResult importSub(Call &call) {
  TensorBuilder &b = call.b;
  if (isBoolType(call.commonType))
    return refuseBools(call);
  auto [lhs, rhs] = operandPair(call);
  if (Reversed)
    std::swap(lhs, rhs);
  if (call.number("alpha") == 1)
    return call.giveRounded(b.sub(lhs, rhs));
  return call.giveRounded(
      b.sub(b.widen(lhs), b.mul(b.widen(rhs), call.wideOperand("alpha"))));
}

//===----------------------------------------------------------------------===//
// Division and rounding
//===----------------------------------------------------------------------===//

static Value isNegative(TensorBuilder &b, Value x) {
  return b.compare(Comparison::Lt, x, 0.0);
}

static Value roundUp(TensorBuilder &b, Value x) {
  return b.unary<NegOp>(b.unary<FloorOp>(b.unary<NegOp>(x)));
}

static Value roundDown(TensorBuilder &b, Value x) {
  return b.unary<FloorOp>(x);
}

static Value roundTowardsZero(TensorBuilder &b, Value x) {
  return b.select(isNegative(b, x), roundUp(b, x), roundDown(b, x));
}

static Value roundToEven(TensorBuilder &b, Value x) {
  Value below = roundDown(b, x), fraction = b.sub(x, below);
  Value half = b.mul(below, 0.5);
  Value isOdd = b.compare(Comparison::Ne, half, roundDown(b, half));
  Value goesUp =
      b.either(b.compare(Comparison::Gt, fraction, 0.5),
               b.both(b.compare(Comparison::Eq, fraction, 0.5), isOdd));
  return b.add(below, b.convert(goesUp, elementOf(x)));
}

template <Value (*Round)(TensorBuilder &, Value)>
static LogicalResult importRounding(Call &call) {
  Value x = call.wideOperand("self");
  return call.giveRounded(isFloat(x) ? Round(call.b, x) : x);
}

enum class Quotient : uint8_t { Floor, Truncated };

static Value wholeQuotient(TensorBuilder &b, Value lhs, Value rhs,
                           Quotient kind) {
  Value quotient = b.div(lhs, rhs);
  if (isFloat(lhs))
    return kind == Quotient::Floor ? roundDown(b, quotient)
                                   : roundTowardsZero(b, quotient);
  if (kind == Quotient::Truncated)
    return quotient;
  Value rest = b.sub(lhs, b.mul(quotient, rhs));
  Value roundedUp =
      b.both(toBool(b, rest),
             b.binary<XorOp>(isNegative(b, rest), isNegative(b, rhs)));
  return b.sub(quotient, b.convert(roundedUp, elementOf(lhs)));
}

/// PyTorch goes through an exact fmod. In f64, narrower floats get the same.
template <Quotient Kind, bool WantsRemainder>
static LogicalResult importWholeDivision(Call &call) {
  TensorBuilder &b = call.b;
  if (isBoolType(call.commonType))
    return refuseBools(call);
  Value lhs = call.wideOperand("self"), rhs = call.wideOperand("other");
  if (isFloat(lhs)) {
    lhs = b.convert(lhs, b.builder.getF64Type());
    rhs = b.convert(rhs, b.builder.getF64Type());
  }
  Value quotient = wholeQuotient(b, lhs, rhs, Kind);
  return call.giveRounded(WantsRemainder ? b.sub(lhs, b.mul(quotient, rhs))
                                         : quotient);
}

static LogicalResult importRoundedDiv(Call &call) {
  StringRef mode = call.text("rounding_mode");
  if (mode == "floor")
    return importWholeDivision<Quotient::Floor, false>(call);
  if (mode != "trunc")
    return call.error("rounding_mode must be 'floor' or 'trunc'");
  if (isBoolType(call.commonType))
    return refuseBools(call);
  return call.giveRounded(wholeQuotient(call.b, call.wideOperand("self"),
                                        call.wideOperand("other"),
                                        Quotient::Truncated));
}

/// F.kl_div's "batchmean" is exported as a sum divided by the batch size. As a
/// mean, it tells micro-batching that the divisor grows with the batch.
static Value matchBatchMean(Call &call) {
  if (!StringRef(call.node.torchFunction).ends_with(".kl_div") ||
      call.isNumber("self") || !call.isNumber("other"))
    return {};
  Value total = call.value("self");
  if (auto reshape = total.getDefiningOp<ReshapeOp>())
    total = reshape.getInput();
  auto sum = total.getDefiningOp<ReduceOp>();
  if (!sum || sum.getKind() != ReduceKind::Sum || sizeOf(total) != 1)
    return {};
  Value terms = sum.getInput();
  if (rankOf(terms) == 0 || shapeOf(terms).front() != call.integer("other"))
    return {};
  Value rows =
      call.b.reduce(ReduceKind::Sum, terms, dimRange(1, rankOf(terms)));
  return call.b.reshape(call.b.reduce(ReduceKind::Mean, rows, {0}),
                        call.commonShape);
}

static LogicalResult importDiv(Call &call) {
  if (call.has("rounding_mode"))
    return importRoundedDiv(call);
  if (!isFloatType(call.commonType))
    call.commonType = call.defaultFloatType();
  if (Value mean = matchBatchMean(call))
    return call.giveRounded(mean);
  auto [lhs, rhs] = operandPair(call);
  return call.giveRounded(call.b.div(lhs, rhs));
}

static LogicalResult importPow(Call &call) {
  bool isInteger = !isFloatType(call.commonType);
  if (isBoolType(call.commonType))
    return refuseBools(call);
  if (isInteger && (!call.isNumber("exponent") || call.integer("exponent") < 0))
    return call.error("for integers the exponent must be a Python number, 0 or "
                      "more; convert them to floats first");
  Value base = call.wideOperand("self");
  if (call.isNumber("exponent"))
    return call.giveRounded(power(call.b, base, call.number("exponent")));
  return call.giveRounded(
      call.b.binary<PowOp>(base, call.wideOperand("exponent")));
}

static void addAlgebra(OpTable &table) {
  StringRef binary = "Operand self, Operand other";
  table.add("add", binary + ", Number alpha=1", importAdd);
  table.add("sub subtract", binary + ", Number alpha=1", importSub<false>);
  table.add("rsub", binary + ", Number alpha=1", importSub<true>);
  table.add("mul multiply", binary, importBinary<MulOp, AndOp>);
  table.add("maximum max.other", binary, importBinary<MaxOp, OrOp>);
  table.add("minimum min.other", binary, importBinary<MinOp, AndOp>);
  table.add("div divide true_divide", binary + ", String? rounding_mode",
            importDiv);
  table.add("floor_divide", binary,
            importWholeDivision<Quotient::Floor, false>);
  table.add("remainder", binary, importWholeDivision<Quotient::Floor, true>);
  table.add("fmod", binary, importWholeDivision<Quotient::Truncated, true>);
  table.add("floor", "Operand self", importRounding<roundDown>);
  table.add("ceil", "Operand self", importRounding<roundUp>);
  table.add("trunc", "Operand self", importRounding<roundTowardsZero>);
  table.add("round", "Operand self", importRounding<roundToEven>);
  table.add("pow", "Operand self, Operand exponent", importPow, Autocast::Fp32);
  table.add(
      "square", "Operand self",
      [](Call &call) {
        Value x = call.operand("self");
        return isBoolType(call.commonType) ? refuseBools(call)
                                           : call.give(call.b.mul(x, x));
      },
      Autocast::Fp32);
  table.add("neg negative", "Operand self", [](Call &call) {
    return isBoolType(call.commonType)
               ? refuseBools(call)
               : call.give(call.b.unary<NegOp>(call.operand("self")));
  });
  table.add("abs absolute", "Operand self", [](Call &call) {
    return isBoolType(call.commonType)
               ? refuseBools(call)
               : call.give(call.b.unary<AbsOp>(call.operand("self")));
  });
  table.add("sign sgn", "Operand self", [](Call &call) {
    TensorBuilder &b = call.b;
    Value x = call.operand("self");
    Value step = b.convert(b.compare(Comparison::Gt, x, 0.0), elementOf(x));
    return call.give(isBoolType(call.commonType)
                         ? x
                         : b.select(isNegative(b, x), -1.0, step));
  });

  StringRef ternary = "FloatOperand self, FloatOperand tensor1, FloatOperand "
                      "tensor2, Number value=1";
  table.add(
      "addcmul", ternary,
      [](Call &call) {
        TensorBuilder &b = call.b;
        Value term =
            b.mul(call.wideOperand("tensor1"), call.wideOperand("tensor2"));
        return call.giveRounded(
            b.add(call.wideOperand("self"), b.mul(term, call.number("value"))));
      },
      Autocast::Widest);
  table.add(
      "addcdiv", ternary,
      [](Call &call) {
        TensorBuilder &b = call.b;
        Value term =
            b.div(call.wideOperand("tensor1"), call.wideOperand("tensor2"));
        return call.giveRounded(
            b.add(call.wideOperand("self"), b.mul(term, call.number("value"))));
      },
      Autocast::Widest);
  table.add("lerp", "FloatOperand self, FloatOperand end, FloatOperand weight",
            [](Call &call) {
              TensorBuilder &b = call.b;
              Value start = call.wideOperand("self");
              Value span = b.sub(call.wideOperand("end"), start);
              return call.giveRounded(
                  b.add(start, b.mul(call.wideOperand("weight"), span)));
            });
}

//===----------------------------------------------------------------------===//
// Transcendental functions
//===----------------------------------------------------------------------===//

template <int Base>
static LogicalResult importLogInBase(Call &call) {
  Value natural = call.b.unary<LogOp>(call.wideOperand("self"));
  return call.giveRounded(call.b.div(natural, std::log(Base)));
}

static LogicalResult importSinh(Call &call) {
  TensorBuilder &b = call.b;
  Value x = call.wideOperand("self");
  // expm1 keeps the precision near 0.
  return call.giveRounded(b.mul(
      b.sub(b.unary<Expm1Op>(x), b.unary<Expm1Op>(b.unary<NegOp>(x))), 0.5));
}

static LogicalResult importCosh(Call &call) {
  TensorBuilder &b = call.b;
  Value x = call.wideOperand("self");
  return call.giveRounded(
      b.mul(b.add(b.unary<ExpOp>(x), b.unary<ExpOp>(b.unary<NegOp>(x))), 0.5));
}

static LogicalResult importTan(Call &call) {
  TensorBuilder &b = call.b;
  Value x = call.wideOperand("self");
  return call.giveRounded(b.div(b.unary<SinOp>(x), b.unary<CosOp>(x)));
}

static LogicalResult importLogAddExp(Call &call) {
  TensorBuilder &b = call.b;
  Value lhs = call.wideOperand("self"), rhs = call.wideOperand("other");
  Value larger = b.binary<MaxOp>(lhs, rhs);
  // Equal infinities have no difference.
  Value gap = b.select(b.compare(Comparison::Eq, lhs, rhs), 0.0,
                       b.sub(b.binary<MinOp>(lhs, rhs), larger));
  return call.giveRounded(b.add(larger, b.unary<Log1pOp>(b.unary<ExpOp>(gap))));
}

static void addTranscendentals(OpTable &table) {
  StringRef unary = "FloatOperand self";
  table.add("exp", unary, importUnary<ExpOp>, Autocast::Fp32);
  table.add("expm1", unary, importUnary<Expm1Op>, Autocast::Fp32);
  table.add("log", unary, importUnary<LogOp>, Autocast::Fp32);
  table.add("log1p", unary, importUnary<Log1pOp>, Autocast::Fp32);
  table.add("log2", unary, importLogInBase<2>, Autocast::Fp32);
  table.add("log10", unary, importLogInBase<10>, Autocast::Fp32);
  table.add("rsqrt", unary, importUnary<RsqrtOp>, Autocast::Fp32);
  table.add("sinh", unary, importSinh, Autocast::Fp32);
  table.add("cosh", unary, importCosh, Autocast::Fp32);
  table.add("tan", unary, importTan, Autocast::Fp32);
  table.add("sqrt", unary, importUnary<SqrtOp>);
  table.add("sin", unary, importUnary<SinOp>);
  table.add("cos", unary, importUnary<CosOp>);
  table.add("erf", unary, importUnary<ErfOp>);
  table.add("exp2", unary, [](Call &call) {
    return call.giveRounded(
        call.b.binary<PowOp>(2.0, call.wideOperand("self")));
  });
  table.add(
      "reciprocal", unary,
      [](Call &call) {
        return call.give(call.b.div(1.0, call.operand("self")));
      },
      Autocast::Fp32);
  table.add("logaddexp", unary + ", FloatOperand other", importLogAddExp);
  table.add("xlogy", unary + ", FloatOperand other", [](Call &call) {
    return call.giveRounded(
        xLogY(call.b, call.wideOperand("self"), call.wideOperand("other")));
  });
}

//===----------------------------------------------------------------------===//
// Comparisons, logic and selection
//===----------------------------------------------------------------------===//

template <Comparison Kind>
static LogicalResult importComparison(Call &call) {
  return call.give(
      call.b.compare(Kind, call.operand("self"), call.operand("other")));
}

template <typename OpT>
static LogicalResult importBitwise(Call &call) {
  if (isFloatType(call.commonType))
    return call.error("it is not defined for floats");
  return call.give(
      call.b.binary<OpT>(call.operand("self"), call.operand("other")));
}

template <typename OpT>
static LogicalResult importLogical(Call &call) {
  Type boolType = call.b.builder.getI1Type();
  return call.give(call.b.binary<OpT>(call.as("self", boolType),
                                      call.as("other", boolType)));
}

static LogicalResult importBitwiseNot(Call &call) {
  TensorBuilder &b = call.b;
  if (isFloatType(call.commonType))
    return call.error("it is not defined for floats");
  Value ones =
      b.convert(b.integer({}, b.builder.getI64Type(), -1), call.commonType);
  return call.give(b.binary<XorOp>(call.operand("self"), ones));
}

/// At a bound, the input keeps the whole gradient.
static LogicalResult importClamp(Call &call) {
  TensorBuilder &b = call.b;
  Value x = call.operand("self");
  for (auto [name, beyond] :
       {std::pair("min", Comparison::Lt), std::pair("max", Comparison::Gt)}) {
    if (!call.has(name))
      continue;
    Value bound = call.operand(name);
    Value takesBound = b.compare(beyond, x, bound);
    if (isFloat(x) && (!call.isNumber(name) || std::isnan(call.number(name))))
      takesBound = b.either(takesBound, isNan(b, bound));
    x = b.select(takesBound, bound, x);
  }
  return call.give(x);
}

static LogicalResult importNanToNum(Call &call) {
  TensorBuilder &b = call.b;
  Value x = call.operand("self");
  auto type = llvm::dyn_cast<mlir::FloatType>(call.commonType);
  if (!type)
    return call.give(x);
  double largest =
      llvm::APFloat::getLargest(type.getFloatSemantics()).convertToDouble();
  double above = call.has("posinf") ? call.number("posinf") : largest;
  double below = call.has("neginf") ? call.number("neginf") : -largest;
  Value result = b.select(isNan(b, x), call.number("nan"), x);
  result = b.select(b.compare(Comparison::Eq, x, kInfinity), above, result);
  return call.give(
      b.select(b.compare(Comparison::Eq, x, -kInfinity), below, result));
}

static void addLogic(OpTable &table) {
  StringRef binary = "Operand self, Operand other";
  table.add("eq", binary, importComparison<Comparison::Eq>);
  table.add("ne not_equal", binary, importComparison<Comparison::Ne>);
  table.add("lt less", binary, importComparison<Comparison::Lt>);
  table.add("le less_equal", binary, importComparison<Comparison::Le>);
  table.add("gt greater", binary, importComparison<Comparison::Gt>);
  table.add("ge greater_equal", binary, importComparison<Comparison::Ge>);
  table.add("bitwise_and __and__", binary, importBitwise<AndOp>);
  table.add("bitwise_or __or__", binary, importBitwise<OrOp>);
  table.add("bitwise_xor __xor__", binary, importBitwise<XorOp>);
  table.add("bitwise_not", "Operand self", importBitwiseNot);
  table.add("logical_and", binary, importLogical<AndOp>);
  table.add("logical_or", binary, importLogical<OrOp>);
  table.add("logical_xor", binary, importLogical<XorOp>);
  table.add("logical_not", "Tensor self", [](Call &call) {
    return call.give(call.b.logicalNot(toBool(call.b, call.value("self"))));
  });
  table.add("isnan", "FloatOperand self", [](Call &call) {
    return call.give(isNan(call.b, call.operand("self")));
  });
  table.add("isinf", "FloatOperand self", [](Call &call) {
    return call.give(isInfinite(call.b, call.operand("self")));
  });
  table.add("isfinite", "FloatOperand self", [](Call &call) {
    Value magnitude = call.b.unary<AbsOp>(call.operand("self"));
    return call.give(call.b.compare(Comparison::Lt, magnitude, kInfinity));
  });

  table.add("where", "Mask condition, " + binary, [](Call &call) {
    return call.give(call.b.select(
        call.value("condition"), call.operand("self"), call.operand("other")));
  });
  table.add(
      "masked_fill", "Operand self, Mask mask, Filler value", [](Call &call) {
        return call.give(call.b.select(
            call.value("mask"), call.operand("value"), call.operand("self")));
      });
  table.add("clamp clip clamp_min clamp_max",
            "Operand self, Operand? min, Operand? max", importClamp);
  table.add("nan_to_num",
            "Operand self, Number nan=0, Number? posinf, Number? neginf",
            importNanToNum);
}

void addArithmetic(OpTable &table) {
  addAlgebra(table);
  addTranscendentals(table);
  addLogic(table);
}

} // namespace quipc::importer
