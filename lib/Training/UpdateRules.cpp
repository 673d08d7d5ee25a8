//===- UpdateRules.cpp - The arithmetic of SGD and Adam -------------------===//

#include "UpdateRules.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;
using enum Hyperparameter;

Value quipc::getHyperparameter(TensorBuilder &b, Value table, int64_t group,
                               Hyperparameter which) {
  return b.reshape(
      b.slice(b.slice(table, 0, group, 1), 1, static_cast<int64_t>(which), 1),
      {});
}

UpdateRule::UpdateRule(StringRef kind, DictionaryAttr group) {
  auto isSet = [&](StringRef name) {
    auto flag = group.getAs<BoolAttr>(name);
    return flag && flag.getValue();
  };
  auto momentum = group.getAs<FloatAttr>("momentum");
  isAdam = kind != "sgd";
  hasMomentum = momentum && !momentum.getValue().isZero();
  nesterov = isSet("nesterov");
  amsgrad = isSet("amsgrad");
  maximize = isSet("maximize");
  decouplesDecay =
      kind == "adamw" || (isAdam && isSet("decoupled_weight_decay"));
}

SmallVector<Role> UpdateRule::getMoments() const {
  SmallVector<Role> moments;
  if (isAdam || hasMomentum)
    moments.push_back(Role::FirstMoment);
  if (isAdam)
    moments.push_back(Role::SecondMoment);
  if (isAdam && amsgrad)
    moments.push_back(Role::MaxSecondMoment);
  return moments;
}

static Value scale(TensorBuilder &b, Value tensor, Value scalar) {
  return b.mul(tensor, b.convert(scalar, elementOf(tensor)));
}

/// Gives the direction. PyTorch leaves the buffer alone while the momentum is
/// 0.
static Value applyMomentum(TensorBuilder &b, const UpdateRule &rule,
                           UpdateState &state, Value gradient,
                           function_ref<Value(Hyperparameter)> get) {
  Value &buffer = state.moments[Role::FirstMoment];
  Value momentum = get(Momentum),
        isOn = b.compare(Comparison::Ne, momentum, 0.0);
  Value kept = scale(b, buffer, momentum);
  Value blended = b.add(kept, scale(b, gradient, b.sub(1.0, get(Dampening))));
  Value next =
      b.select(b.compare(Comparison::Eq, state.steps, 0.0), gradient, blended);
  buffer = b.select(isOn, next, buffer);
  state.isCounted = isOn;
  return b.select(
      isOn, rule.nesterov ? b.add(gradient, scale(b, next, momentum)) : next,
      gradient);
}

/// Gives the direction.
static Value applyAdam(TensorBuilder &b, const UpdateRule &rule,
                       UpdateState &state, Value gradient,
                       function_ref<Value(Hyperparameter)> get) {
  Value beta1 = get(Beta1), beta2 = get(Beta2);
  Value steps = b.add(state.steps, 1.0);
  auto getCorrection = [&](Value beta) {
    return b.div(1.0, b.sub(1.0, b.binary<PowOp>(beta, steps)));
  };
  Value firstCorrection = getCorrection(beta1),
        secondCorrection = b.unary<SqrtOp>(getCorrection(beta2));

  Value &first = state.moments[Role::FirstMoment],
        &second = state.moments[Role::SecondMoment];
  Value change = b.sub(gradient, first);
  first = b.add(first, scale(b, change, b.sub(1.0, beta1)));
  Value kept = scale(b, second, beta2);
  second = b.add(kept, b.mul(scale(b, gradient, b.sub(1.0, beta2)), gradient));
  Value variance = second;
  if (rule.amsgrad) {
    Value &largest = state.moments[Role::MaxSecondMoment];
    variance = largest = b.binary<MaxOp>(largest, second);
  }
  Value deviation = scale(b, b.unary<SqrtOp>(variance), secondCorrection);
  Value denominator =
      b.add(deviation, b.convert(get(Eps), elementOf(gradient)));
  return scale(b, b.div(first, denominator), firstCorrection);
}

UpdateState quipc::buildUpdate(TensorBuilder &b, const UpdateRule &rule,
                               UpdateState state, Value gradient,
                               function_ref<Value(Hyperparameter)> get) {
  Value lr = get(Lr), decay = get(WeightDecay);
  if (rule.maximize)
    gradient = b.unary<NegOp>(gradient);
  if (rule.decouplesDecay)
    state.weights = scale(b, state.weights, b.sub(1.0, b.mul(lr, decay)));
  else
    gradient = b.add(gradient, scale(b, state.weights, decay));

  Value direction = rule.isAdam ? applyAdam(b, rule, state, gradient, get)
                    : rule.hasMomentum
                        ? applyMomentum(b, rule, state, gradient, get)
                        : gradient;
  state.weights = b.sub(state.weights, scale(b, direction, lr));
  return state;
}
