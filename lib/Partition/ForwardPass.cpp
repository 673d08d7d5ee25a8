//===- ForwardPass.cpp - A loss function as a line to cut -----------------===//

#include "ForwardPass.h"
#include "quipc/Analysis/CostModel.h"
#include "quipc/Analysis/Indexing.h"
#include "quipc/Support/Location.h"
#include "quipc/Support/Stages.h"

#include <numeric>

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

/// Fusion leaves about this share of an elementwise op's time.
static constexpr double kFusedShare = 0.1;

bool quipc::isWithin(StringRef path, StringRef outer) {
  return outer.empty() ||
         (path.consume_front(outer) && (path.empty() || path.front() == '.'));
}

std::optional<int64_t> Pins::lookup(StringRef path) const {
  while (!devices.contains(path)) {
    if (path.empty())
      return std::nullopt;
    path = path.contains('.') ? path.rsplit('.').first : "";
  }
  return devices.at(path);
}

bool quipc::needsHome(StateOp state) {
  return state.getRole() == Role::Parameter ||
         state.getRole() == Role::Buffer || state.getCopyOf();
}

/// Frozen vectors, such as rotary frequencies, are cheap to have everywhere.
static bool isWeight(StateOp state) {
  return needsHome(state) ||
         (state.getRole() == Role::Frozen &&
          llvm::count_if(state.getType().getShape(),
                         [](int64_t size) { return size > 1; }) > 1);
}

ForwardPass::ForwardPass(func::FuncOp function, StepEditor &editor,
                         const Pins &pins) {
  for (Operation &op : function.front())
    if (op.getNumResults() > 0)
      analyze(&op, editor, pins);
  chooseBeginnings();
  estimateCosts();
}

ArrayRef<StateOp> ForwardPass::getWeights(Value value) const {
  return dependences.at(value.getDefiningOp()).weights;
}

void ForwardPass::analyze(Operation *op, StepEditor &editor, const Pins &pins) {
  Dependence own;
  if (auto read = dyn_cast<ReadOp>(op)) {
    StateOp state = editor.getState(read);
    if (isWeight(state))
      own.weights = {state};
    own.usesBatch = state.getRole() == Role::Input;
    own.trains = state.getRole() == Role::Parameter;
    dependences[op] = own;
    return;
  }

  for (Value operand : op->getOperands()) {
    const Dependence &other = dependences.at(operand.getDefiningOp());
    own.isPlaced |= other.isPlaced;
    own.usesBatch |= other.usesBatch;
    own.trains |= other.trains && !isa<StopGradientOp>(op);
    for (StateOp weight : other.weights)
      if (!llvm::is_contained(own.weights, weight))
        own.weights.push_back(weight);
  }
  StringRef path = getModulePath(op->getLoc());
  std::optional<int64_t> pin = pins.lookup(path);
  bool hasWeights = !own.weights.empty();
  if (!own.isPlaced && !own.usesBatch && hasWeights && isa<ReduceOp>(op) &&
      sizeOf(op->getResult(0)) == 1) {
    summaries.insert(op);
    own.isPlaced = true;
  } else if (own.isPlaced ||
             (own.usesBatch && (hasWeights || isLibraryCall(op))) ||
             (pin && hasWeights && isa<GatherOp, SliceOp>(op))) {
    own.isPlaced = true;
    if (hasWeights || pin)
      units.push_back({ops.size(), own.weights, pin, path});
    ops.push_back(op);
  }
  if (own.isPlaced)
    own.weights.clear();
  dependences[op] = own;
}

/// The number of modules that hold both.
static size_t countSharedModules(Operation *one, Operation *other) {
  StringRef left = getModulePath(one->getLoc()),
            right = getModulePath(other->getLoc());
  size_t count = 0;
  for (; !left.empty() && left.split('.').first == right.split('.').first;
       ++count) {
    left = left.split('.').second;
    right = right.split('.').second;
  }
  return count;
}

void ForwardPass::chooseBeginnings() {
  DenseMap<Operation *, size_t> positions;
  for (auto [position, op] : llvm::enumerate(ops))
    positions[op] = position;
  // What would cross a cut before each op: first as differences, then summed.
  std::vector<int64_t> crossing(ops.size() + 1);
  for (auto [position, op] : llvm::enumerate(ops)) {
    for (Value result : op->getResults()) {
      size_t last = position;
      for (Operation *user : result.getUsers())
        last = std::max(last, positions.lookup(user));
      auto time = static_cast<int64_t>(CostModel::cross(bytesOf(result)));
      crossing[position + 1] += time;
      crossing[last + 1] -= time;
    }
  }
  std::partial_sum(crossing.begin(), crossing.end(), crossing.begin());

  auto getBadness = [&](size_t position) {
    return std::pair(crossing[position],
                     countSharedModules(ops[position - 1], ops[position]));
  };
  size_t earliest = 0;
  for (Unit &unit : units) {
    size_t first = std::exchange(earliest, unit.begin + 1);
    if (first == 0) {
      unit.begin = 0;
      continue;
    }
    for (size_t position = unit.begin; position-- > first;)
      if (getBadness(position) <= getBadness(unit.begin))
        unit.begin = position;
    unit.crossingTime = static_cast<double>(crossing[unit.begin]);
  }
}

void ForwardPass::estimateCosts() {
  if (ops.empty())
    return;
  CostModel costs(ops.front());
  for (auto [number, unit] : llvm::enumerate(units)) {
    size_t end =
        number + 1 < units.size() ? units[number + 1].begin : ops.size();
    for (Operation *op : ArrayRef(ops).slice(unit.begin, end - unit.begin)) {
      if (isView(op))
        continue;
      bool isActive = trains(op->getResult(0));
      double forward = costs.estimateOp(
          op, llvm::map_to_vector(op->getOperands(), stripViews));
      auto call = dyn_cast<LibraryOpInterface>(op);
      if (!call) {
        unit.time += kFusedShare * forward * (isActive ? 3 : 1);
        continue;
      }
      double backward = call.getBackwardCost(llvm::map_to_vector(
          op->getOperands(), [&](Value operand) { return trains(operand); }));
      unit.time += forward * (1 + backward);
      // Its result, and as much again for what the ops around it keep.
      unit.savedBytes += isActive ? 2 * bytesOf(op->getResult(0)) : 0;
    }
  }
}
