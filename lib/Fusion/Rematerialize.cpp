//===- Rematerialize.cpp - Computes roots again instead of keeping them ---===//

#include "Grouping.h"
#include "Recomputation.h"
#include "Roots.h"
#include "dialects/Quip/ShardOps.h"
#include "mlir/IR/Threading.h"
#include "quipc/Analysis/CostModel.h"
#include "quipc/Analysis/Indexing.h"
#include "quipc/Passes.h"
#include "quipc/Support/Names.h"

#include <atomic>

namespace quipc {
#define GEN_PASS_DEF_REMATERIALIZEPASS
#include "quipc/Passes.h.inc"
} // namespace quipc

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

/// The roots that live in a state's memory, or as good as: a weight is gathered
/// wherever it turns out to be needed.
static DenseSet<Value> findStateValues(func::FuncOp function) {
  DenseSet<Value> values;
  for (ReadOp read : function.getOps<ReadOp>())
    values.insert(read);
  for (AllGatherOp gather : function.getOps<AllGatherOp>())
    values.insert(gather);
  for (WriteOp write : function.getOps<WriteOp>()) {
    Value value = stripReshapes(write.getValue());
    values.insert(value);
    while (Value earlier = getAccumulator(value))
      values.insert(value = earlier);
  }
  return values;
}

static bool copiesBuffer(Operation *op, StepEditor &editor) {
  StateOp state =
      isa<CopyOp>(op) ? editor.getStateRead(op->getOperand(0)) : StateOp();
  return state && state.getCopyOf();
}

static RecomputationProblem::Host describeHost(const CostModel &costs,
                                               int64_t bytes) {
  // A gated activation takes three passes over memory, and a product far more.
  constexpr int64_t kCheapPasses = 4;
  // The link is not busy all the time.
  constexpr double kLinkShare = 0.9;
  double latency = costs.copyOverHostLink(0);
  return {bytes, latency, (costs.copyOverHostLink(1) - latency) / kLinkShare,
          costs.move(kCheapPasses)};
}

static RecomputationPlan rematerialize(func::FuncOp function,
                                       StepEditor &editor, int64_t limit,
                                       bool fusesChains, int64_t hostBytes) {
  RecomputationProblem problem;
  CostModel costs(function);
  problem.host = describeHost(costs, hostBytes);
  SmallVector<Operation *> ops;
  DenseMap<Value, unsigned> numbers;
  DenseSet<Value> inState = findStateValues(function);
  SmallVector<TurnAttr> schedule = kSchedule.get(function);
  int64_t phase = schedule.empty() ? 0 : schedule.front().getPhase();
  problem.inFlight = kInFlight.getOr(function, 1);
  for (const Group &group : groupRoots(function)) {
    if (int64_t next = getPhaseBegun(group.members.front()).value_or(0);
        next > phase) {
      phase = next;
      problem.pauses.push_back(problem.steps.size());
    }
    problem.steps.emplace_back();
    for (Operation *op : group.members) {
      unsigned number = ops.size();
      ops.push_back(op);
      problem.steps.back().push_back(number);
      RecomputationProblem::Task &task = problem.tasks.emplace_back();
      SmallVector<Value> inputs = findRootInputs(op);
      for (Value input : inputs)
        task.inputs.push_back(numbers.at(input));
      for (Value result : op->getResults()) {
        task.results.push_back(numbers[result] = problem.values.size());
        problem.values.push_back(
            {inState.contains(result) ? 0 : bytesOf(result), number});
      }
      bool accumulates = static_cast<bool>(getAccumulator(op->getResult(0)));
      task.time = isa<ReadOp>(op) ? 0 : costs.estimateOp(op, inputs);
      // A running total has too many parts to add up again.
      task.canRepeat =
          (!accumulates || isHalf(elementOf(op->getResult(0)))) &&
          !copiesBuffer(op, editor) && !op->hasTrait<Collective>() &&
          !isa<ReduceScatterOp>(op) &&
          llvm::none_of(op->getResults(),
                        [&](Value result) { return inState.contains(result); });
      task.worksInPlace = accumulates || !isLibraryCall(op);
    }
  }

  RecomputationPlan plan =
      planRecomputation(function.getContext(), problem, limit, fusesChains);
  RootSequence sequence(function);
  for (auto [step, repeats, tasks] :
       llvm::enumerate(plan.repeats, problem.steps)) {
    for (unsigned task : repeats)
      kRecomputed.set(sequence.append(ops[task]), static_cast<int64_t>(step));
    for (unsigned task : tasks)
      sequence.append(ops[task]);
  }
  sequence.finish();
  return plan;
}

namespace {
struct RematerializePass
    : quipc::impl::RematerializePassBase<RematerializePass> {
  using Base::Base;

  void runOnOperation() override {
    StepEditor editor(getOperation());
    std::optional<int64_t> inTraining;
    std::atomic<bool> parks = false;
    parallelForEach(
        &getContext(), editor.getLossFunctions(), [&](func::FuncOp function) {
          RecomputationPlan plan = rematerialize(function, editor, liveBytes,
                                                 fusesChains, hostBytes);
          if (plan.parks)
            parks = true;
          if (function.getName() == kTrainFunction)
            inTraining = llvm::sum_of(llvm::map_range(
                plan.repeats, [](auto &tasks) { return std::ssize(tasks); }));
        });
    if (parks)
      kParks.set(getOperation());
    if (inTraining)
      kRecomputedOps.set(getOperation(), *inTraining);
  }
};
} // namespace
