//===- Schedule.cpp - Orders roots so that values die early ---------------===//
//
// Backward keeps its order, and forward runs only when backward needs it. A
// branch of the model, such as one chunk of the output head, is then computed,
// used and freed before the next begins.
//
// On one of several devices this holds within each phase. A root runs in the
// last phase that can still use it.
//
//===----------------------------------------------------------------------===//

#include "Roots.h"
#include "mlir/IR/Threading.h"
#include "quipc/Passes.h"

#include <map>

namespace quipc {
#define GEN_PASS_DEF_SCHEDULEPASS
#include "quipc/Passes.h.inc"
} // namespace quipc

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

/// The next micro-batch overwrites a module buffer before this one's backward
/// pass has run, so that needs a copy.
static void copyWrittenBuffers(func::FuncOp function, StepEditor &editor) {
  for (ReadOp read : function.getOps<ReadOp>()) {
    if (!editor.getState(read).getCopyOf())
      continue;
    Inserter b(read->getNextNode());
    Value copy = b.unary<CopyOp>(read);
    kRoot.set(copy.getDefiningOp());
    read.getResult().replaceAllUsesExcept(copy, copy.getDefiningOp());
  }
}

namespace {
class Scheduler {
public:
  Scheduler(func::FuncOp function, StepEditor &editor) : sequence(function) {
    for (Operation &op : function.front()) {
      if (!isRoot(&op))
        continue;
      size_t number = numbers[&op] = nodes.size();
      Node &node = nodes.emplace_back();
      node.op = &op;
      node.followsCall = isLibraryCall(&op) || getPhaseBegun(&op);
      int64_t growth = llvm::sum_of(llvm::map_range(
          op.getResults(), [](Value result) { return bytesOf(result); }));
      for (Value input : findRootInputs(&op)) {
        node.producers.push_back(numbers.at(input.getDefiningOp()));
        nodes[node.producers.back()].consumers.push_back(number);
        node.readyPhase =
            std::max(node.readyPhase, nodes[node.producers.back()].readyPhase);
        node.followsCall |= nodes[node.producers.back()].followsCall;
        growth -= bytesOf(input);
      }
      if (std::optional<int64_t> phase = getPhaseBegun(&op))
        node.phase = node.readyPhase = *phase;
      node.grows = growth > static_cast<int64_t>(sizeof(double));
    }

    for (WriteOp write : function.getOps<WriteOp>())
      addWrite(write, editor);
    for (const Node &node : llvm::reverse(nodes)) {
      for (size_t producer : node.producers) {
        nodes[producer].feedsLoss |= node.feedsLoss;
        nodes[producer].feedsMore |= node.feedsMore || !node.feedsLoss;
        nodes[producer].phase = std::min(nodes[producer].phase, node.phase);
      }
    }
  }

  void run() {
    std::map<int64_t, SmallVector<size_t>> phases;
    for (auto [number, node] : llvm::enumerate(nodes))
      phases[node.phase].push_back(number);
    for (auto &[phase, own] : phases) {
      for (size_t number : own)
        if (getPhaseBegun(nodes[number].op))
          append(number);
      for (size_t number : own)
        if (isa<ReadOp>(nodes[number].op) || !nodes[number].waitsForDemand())
          runWithProducers(number);
      for (size_t number : own)
        runNode(number);
    }
    sequence.finish();
  }

private:
  struct Node {
    /// A sum of soft targets, say, belongs with the kernel that reads them
    /// anyway.
    bool waitsForDemand() const {
      return feedsLoss ||
             (isa<ReduceOp>(op) && !followsCall && !consumers.empty());
    }

    Operation *op = nullptr;
    SmallVector<size_t> producers, consumers;
    bool feedsLoss = false, feedsMore = false, grows = false, isWanted = false,
         hasRun = false, followsCall = false;
    /// The first phase that has its inputs, and the one that it runs in.
    int64_t readyPhase = 0, phase = std::numeric_limits<int64_t>::max();
  };

  void addWrite(WriteOp write, StepEditor &editor) {
    StateOp state = editor.getState(write);
    bool isReport = state.getRole() == Role::Loss ||
                    state.getRole() == Role::Metric ||
                    (state.getRole() == Role::Internal && state.getSlot());
    SmallVector<Node *> sources;
    int64_t ready = 0;
    for (Value input : findRootInputs(write)) {
      sources.push_back(&nodes[numbers.at(input.getDefiningOp())]);
      sources.back()->feedsLoss |= isReport;
      ready = std::max(ready, sources.back()->readyPhase);
    }
    // The copy of its old value has to be taken first.
    for (Node &node : nodes)
      if (state.getCopyOf() && isa<CopyOp>(node.op) &&
          editor.getStateRead(node.op->getOperand(0)) == state)
        sources.push_back(&node);
    for (Node *source : sources)
      source->phase = std::min(source->phase, state.getPhase().value_or(ready));
  }

  /// False if it has run already.
  bool append(size_t number) {
    if (std::exchange(nodes[number].hasRun, true))
      return false;
    sequence.append(nodes[number].op);
    return true;
  }

  void runWithProducers(size_t last) {
    SmallVector<size_t> wanted = {last};
    for (size_t next = 0; next < wanted.size(); ++next)
      for (size_t producer : nodes[wanted[next]].producers)
        if (!std::exchange(nodes[producer].isWanted, true))
          wanted.push_back(producer);
    llvm::sort(wanted);
    for (size_t number : wanted)
      runNode(number);
  }

  void runNode(size_t number) {
    if (!append(number))
      return;
    // Nothing will ask for what only the loss needs, so it must not hold its
    // inputs.
    for (size_t consumer : nodes[number].consumers) {
      const Node &node = nodes[consumer];
      if (node.feedsLoss && !node.feedsMore && !node.grows &&
          node.phase == nodes[number].phase &&
          llvm::all_of(node.producers,
                       [&](size_t producer) { return nodes[producer].hasRun; }))
        runNode(consumer);
    }
  }

  std::vector<Node> nodes;
  DenseMap<Operation *, size_t> numbers;
  RootSequence sequence;
};

struct SchedulePass : quipc::impl::SchedulePassBase<SchedulePass> {
  void runOnOperation() override {
    StepEditor editor(getOperation());
    SmallVector<func::FuncOp> lossFunctions = editor.getLossFunctions();
    auto functions = llvm::to_vector(getOperation().getOps<func::FuncOp>());
    for (func::FuncOp function : functions)
      if (kInFlight.getOr(function, 1) > 1)
        copyWrittenBuffers(function, editor);
    parallelForEach(&getContext(), functions, [&](func::FuncOp function) {
      if (!kLinks.get(function).empty() ||
          llvm::is_contained(lossFunctions, function))
        Scheduler(function, editor).run();
    });
  }
};
} // namespace
