//===- ShardState.cpp - Divides gradients and weights among the ranks -----===//

#include "quipc/Passes.h"
#include "quipc/Sharding/Shards.h"

namespace quipc {
#define GEN_PASS_DEF_SHARDSTATEPASS
#include "quipc/Passes.h.inc"
} // namespace quipc

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

/// Each sharded tensor takes collectives of its own, whose latency a small one
/// is not worth. Small is below this many elements, and below this fraction of
/// the largest parameter.
static constexpr int64_t kManyElements = 1 << 18, kSmallFraction = 16;

/// Autodiff leaves the last views and casts of a gradient at the end of the
/// function. Moves them and `op` up to the value that they start from, which
/// then need not wait there whole.
static void moveUp(Operation *op) {
  Operation *last = nullptr;
  for (Value operand : op->getOperands()) {
    Operation *producer = operand.getDefiningOp();
    if (isView(producer) || isa<ConcatOp, ConstantOp>(producer) ||
        (producer->hasTrait<OpTrait::Elementwise>() && operand.hasOneUse()))
      moveUp(producer);
    if (!last || last->isBeforeInBlock(producer))
      last = producer;
  }
  if (last)
    op->moveAfter(last);
  else
    op->moveBefore(&op->getBlock()->front());
}

namespace {
class Sharder {
public:
  explicit Sharder(ModuleOp module)
      : editor(module), level(getSharding(module)), ranks(editor.getRanks()) {}

  void run() {
    // Only what trains decides, so that adding a function moves no state.
    int64_t largest = 0;
    for (StateOp parameter : editor.getStates(Role::Parameter))
      largest = std::max(largest, parameter.getType().getNumElements());
    least = std::max(std::min(largest / kSmallFraction, kManyElements), ranks);

    DenseSet<StringRef> updated = findUpdated();
    for (StateOp gradient : editor.getStates(Role::Gradient))
      if (updated.contains(gradient.getDisplayName()) && isLarge(gradient))
        shardGradient(gradient);
    if (level == Sharding::Weights) {
      for (StateOp parameter : editor.getStates(Role::Parameter))
        if (updated.contains(parameter.getDisplayName()) && isLarge(parameter))
          shard(parameter, ranks);
      for (StateOp frozen : editor.getStates(Role::Frozen))
        if (!frozen.getStaysWhole() && isLarge(frozen))
          shard(frozen, ranks);
    }
    for (func::FuncOp function : editor.module.getOps<func::FuncOp>()) {
      scatterGradients(function);
      gatherWeights(function);
    }
  }

private:
  bool isLarge(StateOp state) const {
    return state.getType().getNumElements() >= least;
  }

  /// The others' gradients go to the caller, who needs them whole.
  DenseSet<StringRef> findUpdated() {
    DenseSet<StringRef> names;
    if (OptimizerAttr optimizer = kOptimizer.get(editor.module))
      for (GroupAttr group : optimizer.getGroups())
        for (FlatSymbolRefAttr name : group.getParameters())
          if (auto state = editor.symbols.lookup<StateOp>(name.getAttr()))
            names.insert(state.getDisplayName());
    return names;
  }

  void shardGradient(StateOp gradient) {
    if (level == Sharding::Optimizer) {
      StateOp term = terms[gradient] = editor.addState(
          Role::Internal, (gradient.getDisplayName() + ".term").str(),
          gradient.getType());
      term.setSumsInto(gradient.getSymName());
      term.setDeviceAttr(gradient.getDeviceAttr());
    }
    shard(gradient, ranks);
  }

  void scatterGradients(func::FuncOp function) {
    for (WriteOp write : function.getOps<WriteOp>()) {
      StateOp state = editor.getState(write);
      if (StateOp term = terms.lookup(state)) {
        write.setState(term.getSymName());
      } else if (state.getWhole()) {
        Inserter b(write);
        write.getValueMutable().assign(scatterSum(b, write.getValue(), ranks));
        moveUp(write.getValue().getDefiningOp());
      }
    }
  }

  void gatherWeights(func::FuncOp function) {
    for (ReadOp read : llvm::make_early_inc_range(function.getOps<ReadOp>())) {
      if (StateOp state = editor.getState(read); state.getWhole()) {
        Inserter b(read);
        read.replaceAllUsesWith(ShardBuilder(b, editor).read(state));
        read.erase();
      }
    }
    roundBeforeGathering(function, editor, /*scalarsAgree=*/false);
  }

  StepEditor editor;
  Sharding level;
  int64_t ranks;
  /// The fewest elements that are sharded.
  int64_t least = 0;
  DenseMap<StateOp, StateOp> terms;
};

struct ShardStatePass : quipc::impl::ShardStatePassBase<ShardStatePass> {
  void runOnOperation() override {
    if (getSharding(getOperation()) != Sharding::None)
      Sharder(getOperation()).run();
  }
};
} // namespace
