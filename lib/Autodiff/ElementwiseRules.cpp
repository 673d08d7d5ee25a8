//===- ElementwiseRules.cpp - Derivatives of elementwise ops --------------===//

#include "Rules.h"

#include <numbers>

using namespace mlir;
using namespace quipc::quip;

namespace quipc {

//===----------------------------------------------------------------------===//
// Unary ops: the input's gradient from g, the input x and the result y
//===----------------------------------------------------------------------===//

static Value chain(NegOp, TensorBuilder &b, Value g, Value, Value) {
  return b.unary<NegOp>(g);
}
static Value chain(FloorOp, TensorBuilder &b, Value g, Value, Value) {
  return b.constantLike(g, 0);
}
static Value chain(ExpOp, TensorBuilder &b, Value g, Value, Value y) {
  return b.mul(g, y);
}
static Value chain(Expm1Op, TensorBuilder &b, Value g, Value, Value y) {
  return b.mul(g, b.add(y, 1.0));
}
static Value chain(LogOp, TensorBuilder &b, Value g, Value x, Value) {
  return b.div(g, x);
}
static Value chain(Log1pOp, TensorBuilder &b, Value g, Value x, Value) {
  return b.div(g, b.add(x, 1.0));
}
static Value chain(SqrtOp, TensorBuilder &b, Value g, Value, Value y) {
  return b.div(g, b.mul(y, 2.0));
}
static Value chain(SinOp, TensorBuilder &b, Value g, Value x, Value) {
  return b.mul(g, b.unary<CosOp>(x));
}

static Value chain(CosOp, TensorBuilder &b, Value g, Value x, Value) {
  return b.mul(g, b.unary<NegOp>(b.unary<SinOp>(x)));
}

static Value chain(AbsOp, TensorBuilder &b, Value g, Value x, Value) {
  Value ifNotPositive =
      b.select(b.compare(Comparison::Lt, x, 0.0), b.constantLike(x, -1), 0.0);
  return b.mul(g,
               b.select(b.compare(Comparison::Gt, x, 0.0), 1.0, ifNotPositive));
}

static Value chain(RsqrtOp, TensorBuilder &b, Value g, Value, Value y) {
  return b.mul(g, b.mul(b.mul(b.mul(y, y), y), -0.5));
}

static Value chain(TanhOp, TensorBuilder &b, Value g, Value, Value y) {
  return b.mul(g, b.sub(1.0, b.mul(y, y)));
}
static Value chain(SigmoidOp, TensorBuilder &b, Value g, Value, Value y) {
  return b.mul(g, b.mul(b.sub(1.0, y), y));
}

static Value chain(ErfOp, TensorBuilder &b, Value g, Value x, Value) {
  Value bell = b.unary<ExpOp>(b.unary<NegOp>(b.mul(x, x)));
  return b.mul(g, b.mul(bell, 2 * std::numbers::inv_sqrtpi));
}

/// Like PyTorch's kernels, works in f32 for 16-bit types and rounds once.
template <typename OpT>
void differentiate(OpT op, const Backward &backward) {
  TensorBuilder &b = backward.b;
  Value g = b.widen(backward.gradient), x = b.widen(op.getInput()),
        y = b.widen(op.getResult());
  backward.set(0,
               [&] { return b.convert(chain(op, b, g, x, y), elementOf(op)); });
}

//===----------------------------------------------------------------------===//
// Other ops
//===----------------------------------------------------------------------===//

template <>
void differentiate(ConvertOp op, const Backward &backward) {
  backward.set(0, [&] {
    return backward.b.convert(backward.gradient, elementOf(op.getInput()));
  });
}

template <>
void differentiate(AddOp, const Backward &backward) {
  for (unsigned operand : {0, 1})
    backward.set(operand, [&] { return backward.gradient; });
}

template <>
void differentiate(SubOp, const Backward &backward) {
  backward.set(0, [&] { return backward.gradient; });
  backward.set(1, [&] { return backward.b.unary<NegOp>(backward.gradient); });
}

template <>
void differentiate(MulOp op, const Backward &backward) {
  for (unsigned operand : {0, 1})
    backward.set(operand, [&] {
      return backward.b.mul(backward.gradient, op->getOperand(1 - operand));
    });
}

template <>
void differentiate(DivOp op, const Backward &backward) {
  TensorBuilder &b = backward.b;
  backward.set(0, [&] { return b.div(backward.gradient, op.getRhs()); });
  backward.set(1, [&] {
    Value slope = b.div(op.getResult(), op.getRhs());
    return b.mul(b.unary<NegOp>(backward.gradient), slope);
  });
}

/// As in PyTorch, x^0 does not vary with x, nor 0^y with y where y >= 0.
template <>
void differentiate(PowOp op, const Backward &backward) {
  TensorBuilder &b = backward.b;
  Value base = op.getLhs(), exponent = op.getRhs();
  backward.set(0, [&] {
    Value slope = b.mul(exponent, b.binary<PowOp>(base, b.sub(exponent, 1.0)));
    Value isFlat = b.compare(Comparison::Eq, exponent, 0.0);
    return b.select(isFlat, 0.0, b.mul(backward.gradient, slope));
  });
  backward.set(1, [&] {
    Value slope = b.mul(op.getResult(), b.unary<LogOp>(base));
    Value isZero = b.compare(Comparison::Eq, base, 0.0);
    Value isFlat = b.both(isZero, b.compare(Comparison::Ge, exponent, 0.0));
    return b.mul(backward.gradient, b.select(isFlat, 0.0, slope));
  });
}

/// As in PyTorch, the gradient at the origin is zero.
template <>
void differentiate(Atan2Op op, const Backward &backward) {
  TensorBuilder &b = backward.b;
  Value y = op.getLhs(), x = op.getRhs();
  Value radius2 = b.add(b.mul(y, y), b.mul(x, x));
  Value scale = b.select(b.compare(Comparison::Eq, radius2, 0.0), 0.0,
                         b.div(backward.gradient, radius2));
  backward.set(0, [&] { return b.mul(scale, x); });
  backward.set(1, [&] { return b.mul(scale, b.unary<NegOp>(y)); });
}

static void differentiateExtreme(Operation *op, Comparison loses,
                                 const Backward &backward) {
  TensorBuilder &b = backward.b;
  for (unsigned operand : {0, 1}) {
    backward.set(operand, [&] {
      Value own = op->getOperand(operand), other = op->getOperand(1 - operand);
      Value half = b.mul(backward.gradient, 0.5);
      Value share = b.select(b.compare(Comparison::Eq, own, other), half,
                             backward.gradient);
      return b.select(b.compare(loses, own, other), 0.0, share);
    });
  }
}

template <>
void differentiate(MaxOp op, const Backward &backward) {
  differentiateExtreme(op, Comparison::Lt, backward);
}

template <>
void differentiate(MinOp op, const Backward &backward) {
  differentiateExtreme(op, Comparison::Gt, backward);
}

template <>
void differentiate(SelectOp op, const Backward &backward) {
  backward.set(1, [&] {
    return backward.b.select(op.getCondition(), backward.gradient, 0.0);
  });
  backward.set(2, [&] {
    return backward.b.select(op.getCondition(), 0.0, backward.gradient);
  });
}

void attachElementwiseRules(MLIRContext &context) {
  attachRules<NegOp, AbsOp, FloorOp, ExpOp, Expm1Op, LogOp, Log1pOp, SqrtOp,
              RsqrtOp, SinOp, CosOp, TanhOp, SigmoidOp, ErfOp, ConvertOp, AddOp,
              SubOp, MulOp, DivOp, PowOp, Atan2Op, MaxOp, MinOp, SelectOp>(
      context);
}

} // namespace quipc
