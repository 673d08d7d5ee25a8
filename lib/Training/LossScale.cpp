//===- LossScale.cpp - Keeps fp16 gradients in range ----------------------===//

#include "LossScale.h"
#include "quipc/Passes.h"
#include "quipc/Support/Names.h"

namespace quipc {
#define GEN_PASS_DEF_SCALELOSSPASS
#include "quipc/Passes.h.inc"
} // namespace quipc

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

/// As PyTorch's GradScaler has them.
static constexpr double kFirstScale = 0x1p16, kStepsPerDoubling = 2000;
/// A run of bad batches must not take the scale to 0, nor one of zero gradients
/// to infinity.
static constexpr double kLeastScale = 0x1p-24, kMostScale = 0x1p100;

static StateOp findScale(StepEditor &editor) {
  SmallVector<StateOp> states = editor.getStates(Role::LossScale);
  return states.empty() ? StateOp() : states.front();
}

Value quipc::buildUnscaling(StepEditor &editor, Inserter &b) {
  StateOp state = findScale(editor);
  return state ? b.div(1.0, b.reshape(b.slice(b.read(state), 0, 0, 1), {}))
               : Value();
}

void quipc::unscaleReportedGradients(StepEditor &editor,
                                     ArrayRef<StateOp> gradients) {
  if (!findScale(editor))
    return;
  for (StringRef program : {kGradientsProgram, kVerificationProgram}) {
    Inserter b = Inserter::atEnd(editor.appendFunction(program, "unscale"));
    Value factor = buildUnscaling(editor, b);
    for (StateOp gradient : gradients)
      b.write(gradient,
              b.mul(b.read(gradient),
                    b.convert(factor, gradient.getType().getElementType())));
  }
}

void quipc::adaptLossScale(StepEditor &editor, Inserter &b, Value overflows,
                           Value applies) {
  StateOp state = findScale(editor);
  if (!state)
    return;
  Value before = b.read(state), scale = b.slice(before, 0, 0, 1);
  Value steps =
      b.add(b.slice(before, 0, 1, 1), b.convert(applies, elementOf(before)));
  Value grows = b.compare(Comparison::Ge, steps, kStepsPerDoubling);
  Value smaller = b.binary<MaxOp>(b.mul(scale, 0.5), kLeastScale),
        larger = b.binary<MinOp>(b.mul(scale, 2.0), kMostScale);
  Value next = b.select(overflows, smaller, b.select(grows, larger, scale));
  b.write(
      state,
      b.concat({next, b.select(b.either(overflows, grows), 0.0, steps)}, 0));
}

namespace {
struct ScaleLossPass : quipc::impl::ScaleLossPassBase<ScaleLossPass> {
  void runOnOperation() override {
    PrecisionAttr precision = kPrecision.get(getOperation());
    if (!precision || precision.getValue() != Precision::Fp16)
      return;
    StepEditor editor(getOperation());
    StateOp state = editor.getSingleState(Role::LossScale, {2},
                                          Float64Type::get(&getContext()));
    Inserter b = Inserter::atEnd(
        editor.appendFunction(kRefreshProgram, "start_loss_scale"));
    Value before = b.read(state);
    Value isUnset = b.both(b.compare(Comparison::Eq, before, 0.0),
                           b.compare(Comparison::Eq, b.iota({2}), 0.0));
    b.write(state, b.select(isUnset, kFirstScale, before));
  }
};
} // namespace
