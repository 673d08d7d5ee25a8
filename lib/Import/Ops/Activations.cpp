//===- Activations.cpp - Activation functions -----------------------------===//
//
// Each formula has PyTorch's gradient at its kinks, and passes NaN on. The side
// of a select that is not taken never overflows, since its zero gradient would
// turn into NaN.
//
//===----------------------------------------------------------------------===//

#include "Ops/Formulas.h"

#include <numbers>

namespace quipc::importer {

static Value hardTanh(TensorBuilder &b, Value x, double lower, double upper) {
  Value capped = b.select(b.compare(Comparison::Ge, x, upper), upper, x);
  return b.select(b.compare(Comparison::Le, x, lower), lower, capped);
}

static Value hardSigmoid(TensorBuilder &b, Value x) {
  return b.div(b.add(hardTanh(b, x, -3, 3), 3.0), 6.0);
}

static Value leakyRelu(TensorBuilder &b, Value x,
                       TensorBuilder::Operand slope) {
  return b.select(b.compare(Comparison::Gt, x, 0.0), x, b.mul(x, slope));
}

static Value softplus(TensorBuilder &b, Value x, double beta,
                      double threshold) {
  Value scaled = b.mul(x, beta);
  Value isLinear = b.compare(Comparison::Gt, scaled, threshold);
  Value growth = b.unary<ExpOp>(b.select(isLinear, 0.0, scaled));
  return b.select(isLinear, x, b.div(b.unary<Log1pOp>(growth), beta));
}

static LogicalResult giveElu(Call &call, double alpha, double scale,
                             double inputScale) {
  TensorBuilder &b = call.b;
  Value x = call.wideOperand("self");
  Value isPositive = b.compare(Comparison::Gt, x, 0.0);
  Value decay =
      b.unary<Expm1Op>(b.mul(b.select(isPositive, 0.0, x), inputScale));
  return call.giveRounded(
      b.select(isPositive, b.mul(x, scale), b.mul(decay, alpha * scale)));
}

static LogicalResult importGelu(Call &call) {
  using namespace std::numbers;
  TensorBuilder &b = call.b;
  Value x = call.wideOperand("self"), step;
  if (call.text("approximate") == "none") {
    step = b.unary<ErfOp>(b.mul(x, sqrt2 / 2));
  } else if (call.text("approximate") == "tanh") {
    Value cubic = b.add(x, b.mul(power(b, x, 3), 0.044715));
    step = b.unary<TanhOp>(b.mul(cubic, sqrt2 * inv_sqrtpi));
  } else {
    return call.error("approximate must be 'none' or 'tanh'");
  }
  return call.giveRounded(b.mul(b.mul(x, 0.5), b.add(step, 1.0)));
}

static LogicalResult importGlu(Call &call) {
  TensorBuilder &b = call.b;
  Value x = b.widen(call.value("self"));
  int64_t dim = call.integer("dim"), size = shapeOf(x)[dim];
  if (size % 2 != 0)
    return call.error("it cannot halve a size of " + Twine(size));
  Value gate = b.unary<SigmoidOp>(b.slice(x, dim, size / 2, size / 2));
  return call.give(b.convert(b.mul(b.slice(x, dim, 0, size / 2), gate),
                             call.tensor("self")->element));
}

static LogicalResult importPrelu(Call &call) {
  TensorBuilder &b = call.b;
  Value x = call.wideOperand("self");
  Value slopes = b.widen(call.operand("weight"));
  Shape shape(rankOf(x), 1);
  if (sizeOf(slopes) != 1) {
    if (rankOf(x) < 2 || shapeOf(x)[1] != sizeOf(slopes))
      return call.error("it needs one weight, or one for each channel");
    shape[1] = sizeOf(slopes);
  }
  return call.giveRounded(leakyRelu(b, x, b.reshape(slopes, shape)));
}

void addActivations(OpTable &table) {
  table.add("tanh", "FloatOperand self", importUnary<TanhOp>);
  table.add("sigmoid special_expit", "FloatOperand self",
            importUnary<SigmoidOp>);
  table.add("relu", "Operand self", [](Call &call) {
    Value x = call.operand("self");
    return call.give(
        call.b.select(call.b.compare(Comparison::Le, x, 0.0), 0.0, x));
  });
  table.add("threshold", "Operand self, Number threshold, Number value",
            [](Call &call) {
              Value x = call.operand("self");
              Value isLow =
                  call.b.compare(Comparison::Le, x, call.operand("threshold"));
              return call.give(call.b.select(isLow, call.operand("value"), x));
            });
  table.add("hardtanh",
            "FloatOperand self, Number min_val=-1, Number max_val=1",
            [](Call &call) {
              return call.giveRounded(hardTanh(call.b, call.wideOperand("self"),
                                               call.number("min_val"),
                                               call.number("max_val")));
            });
  table.add("relu6", "FloatOperand self", [](Call &call) {
    return call.giveRounded(hardTanh(call.b, call.wideOperand("self"), 0, 6));
  });
  table.add("hardsigmoid", "FloatOperand self", [](Call &call) {
    return call.giveRounded(hardSigmoid(call.b, call.wideOperand("self")));
  });
  table.add("hardswish", "FloatOperand self", [](Call &call) {
    Value x = call.wideOperand("self");
    return call.giveRounded(call.b.mul(x, hardSigmoid(call.b, x)));
  });
  table.add("leaky_relu", "FloatOperand self, Number negative_slope=0.01",
            [](Call &call) {
              return call.giveRounded(leakyRelu(call.b,
                                                call.wideOperand("self"),
                                                call.number("negative_slope")));
            });
  table.add("prelu", "FloatOperand self, FloatTensor weight", importPrelu,
            Autocast::Lower);
  table.add(
      "elu",
      "FloatOperand self, Number alpha=1, Number scale=1, Number input_scale=1",
      [](Call &call) {
        return giveElu(call, call.number("alpha"), call.number("scale"),
                       call.number("input_scale"));
      });
  table.add("celu", "FloatOperand self, Number alpha=1", [](Call &call) {
    return giveElu(call, call.number("alpha"), 1, 1 / call.number("alpha"));
  });
  table.add("selu", "FloatOperand self", [](Call &call) {
    return giveElu(call, 1.6732632423543772, 1.0507009873554805, 1);
  });
  table.add(
      "softplus", "FloatOperand self, Number beta=1, Number threshold=20",
      [](Call &call) {
        return call.giveRounded(softplus(call.b, call.wideOperand("self"),
                                         call.number("beta"),
                                         call.number("threshold")));
      },
      Autocast::Fp32);
  table.add("mish", "FloatOperand self", [](Call &call) {
    TensorBuilder &b = call.b;
    Value x = call.wideOperand("self");
    return call.giveRounded(b.mul(x, b.unary<TanhOp>(softplus(b, x, 1, 20))));
  });
  table.add("silu", "FloatOperand self", [](Call &call) {
    Value x = call.wideOperand("self");
    return call.giveRounded(call.b.mul(x, call.b.unary<SigmoidOp>(x)));
  });
  table.add("log_sigmoid", "FloatOperand self", [](Call &call) {
    return call.giveRounded(logSigmoid(call.b, call.wideOperand("self")));
  });
  table.add("gelu", "FloatOperand self, String approximate=none", importGelu);
  table.add("glu", "FloatTensor self, Dim dim=-1", importGlu);
}

} // namespace quipc::importer
