//===- Decision.cpp - Whether a step is applied ---------------------------===//

#include "Decision.h"
#include "LossScale.h"
#include "quipc/Support/Names.h"
#include "quipc/Support/Stages.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

namespace {
/// What a device knows of the step, as f64 scalars that add up over devices.
struct Votes {
  Value squares, lossSize, faults;
};
} // namespace

static Value addSquares(Inserter &b, Value total, ArrayRef<StateOp> gradients) {
  for (StateOp state : gradients) {
    // In f32 the square of a finite gradient can overflow.
    Value gradient = b.convert(b.read(state), elementOf(total));
    total =
        b.add(total, b.reduceAll(ReduceKind::Sum, b.mul(gradient, gradient)));
  }
  return total;
}

static Votes castVotes(StepEditor &editor, Inserter &b,
                       ArrayRef<StateOp> gradients, ArrayRef<StateOp> shards,
                       bool skipNonfinite) {
  Type f64 = b.builder.getF64Type();
  Value zero = b.constant({}, f64, 0);
  Votes votes = {zero, zero, zero};
  if (!shards.empty())
    votes.squares =
        b.create<AllReduceOp>(ReduceKind::Sum, addSquares(b, zero, shards));
  votes.squares = addSquares(b, votes.squares, gradients);
  for (StateOp loss : editor.getStates(Role::Loss))
    if (skipNonfinite)
      votes.lossSize = b.unary<AbsOp>(b.read(loss));
  for (StateOp fault : editor.getStates(Role::IndexFault)) {
    Value none = b.identity(ReduceKind::Min, {}, b.builder.getI64Type());
    votes.faults =
        b.add(votes.faults,
              b.convert(b.compare(Comparison::Ne, b.read(fault), none), f64));
  }
  return votes;
}

static Votes agreeOn(Inserter &b, Votes own) {
  Value all = b.unary<AgreeOp>(
      b.concat({b.reshape(own.squares, {1}), b.reshape(own.lossSize, {1}),
                b.reshape(own.faults, {1})},
               0));
  auto get = [&](int64_t vote) {
    return b.reshape(b.slice(all, 0, vote, 1), {});
  };
  return {get(0), get(1), get(2)};
}

Decision quipc::decideStep(StepEditor &editor, ArrayRef<StateOp> gradients,
                           ArrayRef<StateOp> shards, bool skipNonfinite) {
  bool isAlone =
      editor.getRanks() == 1 && getStageDevices(editor.module).size() == 1;
  Decision decision = {
      editor.appendFunction(kStepProgram, "update"), {}, {}, {}};
  Inserter b = Inserter::atEnd(decision.update);
  Votes votes = castVotes(editor, b, gradients, shards, skipNonfinite);
  if (!isAlone)
    votes = agreeOn(b, votes);

  decision.unscaling = buildUnscaling(editor, b);
  decision.norm = b.unary<SqrtOp>(votes.squares);
  if (decision.unscaling)
    decision.norm = b.mul(decision.norm, decision.unscaling);
  auto isFinite = [&](Value size) {
    return b.compare(Comparison::Lt, size,
                     std::numeric_limits<double>::infinity());
  };
  // An aborted run has NaN votes. A batch with no valid label has a NaN loss,
  // but gradients of zero, so the loss counts too.
  Value isSound = matchNumber(votes.faults)
                      ? b.integer({}, b.builder.getI1Type(), 1)
                      : b.compare(Comparison::Eq, votes.faults, 0.0);
  decision.applies =
      skipNonfinite
          ? b.both(isSound, isFinite(b.add(votes.lossSize, decision.norm)))
          : isSound;
  if (decision.unscaling)
    adaptLossScale(editor, b,
                   b.both(isSound, b.logicalNot(isFinite(decision.norm))),
                   decision.applies);

  if (!editor.getStates(Role::Loss).empty()) {
    b.write(editor.getSingleState(Role::GradNorm, {}, b.builder.getF64Type()),
            decision.norm);
    b.write(editor.getSingleState(Role::Skipped, {}, b.builder.getI1Type()),
            b.logicalNot(decision.applies));
  }
  StateOp random =
      editor.getSingleState(Role::RandomState, {2}, b.builder.getI64Type());
  Value advance = isAlone ? b.iota({2})
                          : b.select(isFinite(votes.faults), b.iota({2}), 0.0);
  b.write(random, b.add(b.read(random), advance));
  return decision;
}
