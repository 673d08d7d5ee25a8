//===- Schedule.cpp - Orders roots so that values die early ---------------===//
//
// Backward keeps its order, and forward runs only when backward needs it. A
// branch of the model, such as one chunk of the output head, is then computed,
// used and freed before the next begins.
//
//===----------------------------------------------------------------------===//

#include "Roots.h"
#include "quipc/Passes.h"

namespace quipc {
#define GEN_PASS_DEF_SCHEDULEPASS
#include "quipc/Passes.h.inc"
} // namespace quipc

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

namespace {
class Scheduler {
public:
  Scheduler(func::FuncOp function, WriteOp loss) : sequence(function) {
    DenseMap<Operation *, size_t> numbers;
    for (Operation &op : function.front()) {
      if (!isRoot(&op))
        continue;
      size_t number = numbers[&op] = nodes.size();
      Node &node = nodes.emplace_back();
      node.op = &op;
      int64_t growth = llvm::sum_of(llvm::map_range(
          op.getResults(), [](Value result) { return bytesOf(result); }));
      for (Value input : findRootInputs(&op)) {
        node.producers.push_back(numbers.at(input.getDefiningOp()));
        nodes[node.producers.back()].consumers.push_back(number);
        growth -= bytesOf(input);
      }
      node.grows = growth > static_cast<int64_t>(sizeof(double));
    }

    for (Value input : findRootInputs(loss))
      nodes[numbers.at(input.getDefiningOp())].feedsLoss = true;
    for (const Node &node : llvm::reverse(nodes)) {
      for (size_t producer : node.producers) {
        nodes[producer].feedsLoss |= node.feedsLoss;
        nodes[producer].feedsMore |= node.feedsMore || !node.feedsLoss;
      }
    }
  }

  void run() {
    for (size_t number : llvm::seq(nodes.size()))
      if (isa<ReadOp>(nodes[number].op) || !nodes[number].feedsLoss)
        runWithProducers(number);
    for (size_t number : llvm::seq(nodes.size()))
      runNode(number);
    sequence.finish();
  }

private:
  struct Node {
    Operation *op = nullptr;
    SmallVector<size_t> producers, consumers;
    bool feedsLoss = false, feedsMore = false, grows = false, isWanted = false,
         hasRun = false;
  };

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
    if (std::exchange(nodes[number].hasRun, true))
      return;
    sequence.append(nodes[number].op);
    // Nothing will ask for what only the loss needs, so it must not hold its
    // inputs.
    for (size_t consumer : nodes[number].consumers) {
      const Node &node = nodes[consumer];
      if (node.feedsLoss && !node.feedsMore && !node.grows &&
          llvm::all_of(node.producers,
                       [&](size_t producer) { return nodes[producer].hasRun; }))
        runNode(consumer);
    }
  }

  std::vector<Node> nodes;
  RootSequence sequence;
};

struct SchedulePass : quipc::impl::SchedulePassBase<SchedulePass> {
  void runOnOperation() override {
    StepEditor editor(getOperation());
    for (func::FuncOp function : editor.getLossFunctions())
      Scheduler(function, editor.getLossWrite(function)).run();
  }
};
} // namespace
