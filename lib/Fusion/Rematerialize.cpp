//===- Rematerialize.cpp - Computes roots again instead of keeping them ---===//

#include "Grouping.h"
#include "Recomputation.h"
#include "Roots.h"
#include "quipc/Analysis/Indexing.h"
#include "quipc/Passes.h"
#include "quipc/Support/Annotations.h"
#include "quipc/Support/Manifest.h"

namespace quipc {
#define GEN_PASS_DEF_REMATERIALIZEPASS
#include "quipc/Passes.h.inc"
} // namespace quipc

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

/// Roughly, in nanoseconds on an H100. Only the order of the costs matters.
static double estimateTime(Operation *op, ArrayRef<Value> inputs) {
  constexpr double kBytesPerNs = 2500, kHalfFlopsPerNs = 600e3,
                   kWideFlopsPerNs = 50e3, kAttentionFlopsPerNs = 300e3;
  constexpr double kLaunch = 1000, kLibraryLaunch = 3000;
  if (isa<ReadOp>(op))
    return 0;
  auto sizeAsNumber = [](Value value) {
    return static_cast<double>(sizeOf(value));
  };
  double moving = 0;
  for (Value value :
       llvm::concat<const Value>(inputs, SmallVector<Value>(op->getResults())))
    moving += static_cast<double>(bytesOf(value)) / kBytesPerNs;
  if (!isLibraryCall(op))
    return kLaunch + moving;

  Value first = op->getOperand(0), second = op->getOperand(1);
  double computing =
      isa<MatmulOp>(op)
          ? 2 * sizeAsNumber(first) *
                static_cast<double>(shapeOf(second).back()) /
                (isHalf(elementOf(first)) ? kHalfFlopsPerNs : kWideFlopsPerNs)
          : 4 * sizeAsNumber(first) * static_cast<double>(shapeOf(second)[1]) /
                kAttentionFlopsPerNs;
  return kLibraryLaunch + std::max(moving, computing);
}

/// The roots that live in a state's memory.
static DenseSet<Value> findStateValues(func::FuncOp function) {
  DenseSet<Value> values;
  for (ReadOp read : function.getOps<ReadOp>())
    values.insert(read);
  for (WriteOp write : function.getOps<WriteOp>()) {
    Value value = stripReshapes(write.getValue());
    values.insert(value);
    while (Value earlier = getAccumulator(value))
      values.insert(value = earlier);
  }
  return values;
}

/// Gives the number of roots that it repeats.
static int64_t rematerialize(func::FuncOp function, int64_t limit) {
  RecomputationProblem problem;
  SmallVector<Operation *> ops;
  DenseMap<Value, unsigned> numbers;
  DenseSet<Value> inState = findStateValues(function);
  for (const Group &group : groupRoots(function)) {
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
      task.time = estimateTime(op, inputs);
      task.canRepeat = !accumulates;
      task.worksInPlace = accumulates || !isLibraryCall(op);
    }
  }

  int64_t repeated = 0;
  RootSequence sequence(function);
  Builder builder(function.getContext());
  for (auto [step, repeats, tasks] :
       llvm::enumerate(planRecomputation(problem, limit), problem.steps)) {
    for (unsigned task : repeats)
      sequence.append(ops[task])->setAttr(
          kRecomputedAttr, builder.getIndexAttr(static_cast<int64_t>(step)));
    for (unsigned task : tasks)
      sequence.append(ops[task]);
    repeated += static_cast<int64_t>(repeats.size());
  }
  sequence.finish();
  return repeated;
}

namespace {
struct RematerializePass
    : quipc::impl::RematerializePassBase<RematerializePass> {
  using Base::Base;

  void runOnOperation() override {
    for (func::FuncOp function :
         StepEditor(getOperation()).getLossFunctions()) {
      int64_t repeated = rematerialize(function, liveBytes);
      if (function.getName() == kTrainFunction)
        getOperation()->setAttr(
            kRecomputedOpsAttr,
            Builder(&getContext()).getI64IntegerAttr(repeated));
    }
  }
};
} // namespace
