//===- Optimizers.cpp - The rules that update weights ---------------------===//
//
// Each follows torch.optim. As there, scalars are combined in f64.
//
//===----------------------------------------------------------------------===//

#include "quipc/Optimizers/Optimizers.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

static constexpr StringLiteral kFirst = "first_moment",
                               kSecond = "second_moment",
                               kLargestSecond = "max_second_moment";

static Value scale(TensorBuilder &b, Value tensor, Value scalar) {
  return b.mul(tensor, b.convert(scalar, elementOf(tensor)));
}

/// Decays the weights, and moves them against what `getDirection` gives.
static void descend(Update &update, bool decouplesDecay,
                    Value (*getDirection)(Update &)) {
  TensorBuilder &b = update.b;
  Value lr = update.get("lr"), decay = update.get("weight_decay");
  if (update.group.isSet("maximize"))
    update.gradient = b.unary<NegOp>(update.gradient);
  if (decouplesDecay)
    update.weights = scale(b, update.weights, b.sub(1.0, b.mul(lr, decay)));
  else
    update.gradient = b.add(update.gradient, scale(b, update.weights, decay));
  update.weights = b.sub(update.weights, scale(b, getDirection(update), lr));
}

//===----------------------------------------------------------------------===//
// SGD
//===----------------------------------------------------------------------===//

static SmallVector<StringRef> getSgdSlots(GroupAttr group) {
  if (group.getNumber("momentum") == 0)
    return {};
  return {kFirst};
}

/// PyTorch leaves the buffer alone while the momentum is 0.
static Value getSgdDirection(Update &update) {
  if (update.state.empty())
    return update.gradient;
  TensorBuilder &b = update.b;
  Value gradient = update.gradient, &buffer = update.state[kFirst];
  Value momentum = update.get("momentum"),
        isOn = b.compare(Comparison::Ne, momentum, 0.0);
  Value kept = scale(b, buffer, momentum);
  Value blended =
      b.add(kept, scale(b, gradient, b.sub(1.0, update.get("dampening"))));
  Value next =
      b.select(b.compare(Comparison::Eq, update.steps, 0.0), gradient, blended);
  buffer = b.select(isOn, next, buffer);
  update.isCounted = isOn;
  return b.select(isOn,
                  update.group.isSet("nesterov")
                      ? b.add(gradient, scale(b, next, momentum))
                      : next,
                  gradient);
}

static void updateBySgd(Update &update) {
  descend(update, /*decouplesDecay=*/false, getSgdDirection);
}

//===----------------------------------------------------------------------===//
// Adam and AdamW
//===----------------------------------------------------------------------===//

static SmallVector<StringRef> getAdamSlots(GroupAttr group) {
  if (group.isSet("amsgrad"))
    return {kFirst, kSecond, kLargestSecond};
  return {kFirst, kSecond};
}

static Value getAdamDirection(Update &update) {
  TensorBuilder &b = update.b;
  Value gradient = update.gradient;
  Value beta1 = update.get("beta1"), beta2 = update.get("beta2");
  Value steps = b.add(update.steps, 1.0);
  auto getCorrection = [&](Value beta) {
    return b.div(1.0, b.sub(1.0, b.binary<PowOp>(beta, steps)));
  };
  Value firstCorrection = getCorrection(beta1),
        secondCorrection = b.unary<SqrtOp>(getCorrection(beta2));

  Value &first = update.state[kFirst], &second = update.state[kSecond];
  Value change = b.sub(gradient, first);
  first = b.add(first, scale(b, change, b.sub(1.0, beta1)));
  Value kept = scale(b, second, beta2);
  second = b.add(kept, b.mul(scale(b, gradient, b.sub(1.0, beta2)), gradient));
  Value variance = second;
  if (update.group.isSet("amsgrad")) {
    Value &largest = update.state[kLargestSecond];
    variance = largest = b.binary<MaxOp>(largest, second);
  }
  Value deviation = scale(b, b.unary<SqrtOp>(variance), secondCorrection);
  Value denominator =
      b.add(deviation, b.convert(update.get("eps"), elementOf(gradient)));
  return scale(b, b.div(first, denominator), firstCorrection);
}

static void updateByAdam(Update &update) {
  descend(update, update.group.isSet("decoupled_weight_decay"),
          getAdamDirection);
}

static void updateByAdamW(Update &update) {
  descend(update, /*decouplesDecay=*/true, getAdamDirection);
}

//===----------------------------------------------------------------------===//
// The table
//===----------------------------------------------------------------------===//

ArrayRef<Optimizer> quipc::listOptimizers() {
  auto getAdamNumbers = [](double decay) {
    return SmallVector<Optimizer::Hyperparameter>{{"lr", 1e-3},
                                                  {"weight_decay", decay},
                                                  {"beta1", 0.9},
                                                  {"beta2", 0.999},
                                                  {"eps", 1e-8}};
  };
  static const Optimizer optimizers[] = {
      {"sgd",
       {{"lr", 1e-3}, {"weight_decay", 0}, {"momentum", 0}, {"dampening", 0}},
       {"maximize", "nesterov"},
       getSgdSlots,
       updateBySgd},
      {"adam",
       getAdamNumbers(0),
       {"maximize", "amsgrad", "decoupled_weight_decay"},
       getAdamSlots,
       updateByAdam},
      {"adamw",
       getAdamNumbers(0.01),
       {"maximize", "amsgrad"},
       getAdamSlots,
       updateByAdamW}};
  return optimizers;
}

const Optimizer *quipc::findOptimizer(StringRef kind) {
  for (const Optimizer &optimizer : listOptimizers())
    if (optimizer.kind == kind)
      return &optimizer;
  return nullptr;
}

bool Optimizer::hasHyperparameter(StringRef name) const {
  return llvm::any_of(hyperparameters, [&](const Hyperparameter &own) {
    return own.name == name;
  });
}

bool quipc::isHyperparameter(StringRef name) {
  return llvm::any_of(listOptimizers(), [&](const Optimizer &optimizer) {
    return optimizer.hasHyperparameter(name);
  });
}

bool quipc::isSwitch(StringRef name) {
  return llvm::any_of(listOptimizers(), [&](const Optimizer &optimizer) {
    return llvm::is_contained(optimizer.switches, name);
  });
}
