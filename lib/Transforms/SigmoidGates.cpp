//===- SigmoidGates.cpp - Gates that are spelled with tanh ----------------===//

#include "SigmoidGates.h"
#include "quipc/Analysis/Indexing.h"
#include "quipc/Transforms/StepEditor.h"

using namespace mlir;
using namespace quipc::quip;

static constexpr size_t kTerms = 4;
static constexpr int kMostDepth = 16;

namespace {
/// In one tensor, which a constant does not have.
struct Polynomial {
  Value variable;
  std::array<double, kTerms> coefficients;
};
} // namespace

static Polynomial itself(Value value) { return {value, {0, 1}}; }

/// Its own element type, or that from which it was widened.
static Type findNarrowType(Value value) {
  auto widening = quipc::stripViews(value).getDefiningOp<ConvertOp>();
  return elementOf(widening && !isHalf(elementOf(value)) ? widening.getInput()
                                                         : value);
}

static Polynomial expand(Value value, int depth = 0) {
  if (std::optional<double> number = matchNumber(value))
    return {Value(), {*number}};
  Operation *op = value.getDefiningOp();
  if (isa_and_nonnull<ConvertOp>(op) && depth < kMostDepth) {
    // Arithmetic on a 16-bit tensor loses its roundings, but no cast is undone.
    Polynomial inner = expand(op->getOperand(0), depth + 1);
    Type narrow =
        elementOf(isHalf(elementOf(value)) ? value : op->getOperand(0));
    return inner.variable && isHalf(narrow) &&
                   findNarrowType(inner.variable) == narrow
               ? inner
               : itself(value);
  }
  if (!isa_and_nonnull<AddOp, MulOp>(op) || depth == kMostDepth)
    return itself(value);

  Polynomial lhs = expand(op->getOperand(0), depth + 1),
             rhs = expand(op->getOperand(1), depth + 1);
  if (lhs.variable && rhs.variable && lhs.variable != rhs.variable)
    return itself(value);
  Polynomial result{lhs.variable ? lhs.variable : rhs.variable, {}};
  for (auto [power, left] : llvm::enumerate(lhs.coefficients)) {
    if (isa<AddOp>(op)) {
      result.coefficients[power] = left + rhs.coefficients[power];
      continue;
    }
    for (auto [more, right] : llvm::enumerate(rhs.coefficients))
      if (power + more < kTerms)
        result.coefficients[power + more] += left * right;
      else if (left * right != 0)
        return itself(value);
  }
  return result;
}

/// Twice `value`, in `element`. As ax + bx³ with a and b of one sign its terms
/// cannot cancel, so it can take the shortest form.
static Value buildDoubled(TensorBuilder &b, Value value, Type element) {
  Polynomial polynomial = expand(value);
  auto [constant, linear, square, cubic] = polynomial.coefficients;
  if (!polynomial.variable || constant != 0 || square != 0 ||
      !(linear * cubic >= 0))
    return b.mul(b.convert(value, element), 2.0);
  Value x = b.convert(polynomial.variable, element);
  if (cubic == 0)
    return b.mul(x, 2 * linear);
  return b.mul(x, b.add(b.mul(b.mul(x, x), 2 * cubic), 2 * linear));
}

/// The q of 1 + tanh q, if nothing else needs those.
static Value matchGate(Value value) {
  auto sum = value.getDefiningOp<AddOp>();
  if (!sum || !sum->hasOneUse())
    return {};
  for (unsigned side : {0, 1})
    if (auto tanh = sum->getOperand(side).getDefiningOp<TanhOp>();
        tanh && tanh->hasOneUse() &&
        matchNumber(sum->getOperand(1 - side)) == 1.0)
      return tanh->getOperand(0);
  return {};
}

static void gateWithSigmoid(MulOp op) {
  for (unsigned side : {0, 1}) {
    Value argument = matchGate(op->getOperand(side));
    if (!argument)
      continue;
    quipc::Inserter b(op);
    Type element = elementOf(op),
         wide = isHalf(element) ? b.builder.getF32Type() : element;
    Value factor = buildDoubled(b, op->getOperand(1 - side), wide),
          gate = b.unary<SigmoidOp>(buildDoubled(b, argument, wide));
    op.getResult().replaceAllUsesWith(b.convert(b.mul(factor, gate), element));
    return;
  }
}

void quipc::gateWithSigmoids(func::FuncOp function) {
  for (MulOp op : function.getOps<MulOp>())
    gateWithSigmoid(op);
  eraseDeadOps(function);
}
