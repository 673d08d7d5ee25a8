//===- PlaceGathers.cpp - When each sharded weight is whole ---------------===//
//
// The passes before treat a gathered weight as if it took no memory. This one
// comes once the order of all other work is settled, and makes that nearly so.
//
//===----------------------------------------------------------------------===//

#include "quipc/Analysis/Indexing.h"
#include "quipc/Passes.h"
#include "quipc/Sharding/Shards.h"

namespace quipc {
#define GEN_PASS_DEF_PLACEGATHERSPASS
#include "quipc/Passes.h.inc"
} // namespace quipc

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

/// A weight stays whole until its next use if those in between take at most
/// this fraction of all, and this many bytes. So a layer that is recomputed
/// keeps its weights for its backward pass.
static constexpr int64_t kKeptFraction = 16, kMostKeptBytes = 2LL << 30;

static bool runs(Operation *op) {
  return isa<FusionOp>(op) || isLibraryCall(op);
}

/// Whether `op` goes on with the result of the call before it. A command
/// between the two would keep them from becoming one kernel.
static bool continues(Operation *op, Operation *before) {
  auto isResult = [&](Value operand) {
    return stripViews(operand).getDefiningOp() == before;
  };
  if (!isLibraryCall(before))
    return false;
  auto call = dyn_cast<LibraryOpInterface>(op);
  if (!call)
    return llvm::any_of(op->getOperands(), isResult);
  return call.getInPlaceOperand() && isResult(call.getInPlaceOperand()->get());
}

namespace {
class GatherPlacer {
public:
  explicit GatherPlacer(func::FuncOp function) : function(function) {
    int64_t total = 0, largest = 0;
    for (AllGatherOp gather : function.getOps<AllGatherOp>()) {
      total += bytesOf(gather);
      largest = std::max(largest, bytesOf(gather));
    }
    keptBytes = std::min(total / kKeptFraction, kMostKeptBytes);
    bytesAhead = getBytesInFlight(largest);
  }

  void run() {
    Operation *previous = nullptr, *kernelStart = nullptr;
    for (Operation *op :
         llvm::to_vector(llvm::make_pointer_range(function.front()))) {
      if (auto read = dyn_cast<ReadOp>(op); read && read.getPhase()) {
        recent.clear();
        needs.clear();
        previous = nullptr;
      }
      if (!runs(op) || isa<AllGatherOp>(op))
        continue;
      if (!previous || !continues(op, previous))
        kernelStart = op;
      previous = op;
      for (OpOperand &operand : op->getOpOperands())
        if (auto gather =
                stripViews(operand.get()).getDefiningOp<AllGatherOp>())
          serve(operand, gather, kernelStart);
    }
    eraseDeadOps(function);
  }

private:
  struct Need {
    Operation *user;
    int64_t bytes;
  };

  void serve(OpOperand &operand, AllGatherOp original, Operation *user) {
    auto *found = recent.find(original);
    int64_t since = 0;
    for (auto *later = found; later != recent.end(); ++later)
      since += later == found ? 0 : bytesOf(later->first);
    Value whole = found != recent.end() && since <= keptBytes
                      ? found->second
                      : gatherAhead(original, user);
    recent.erase(original);
    recent[original] = whole;

    IRMapping mapping;
    mapping.map(original.getResult(), whole);
    operand.set(
        Inserter(operand.getOwner()).cloneComputation(operand.get(), mapping));
  }

  /// Before the user of at least one earlier gather, if its shard is ready.
  Value gatherAhead(AllGatherOp original, Operation *user) {
    Operation *place = user;
    int64_t bytes = bytesOf(original);
    for (Need need : llvm::reverse(needs)) {
      if (place != user && bytes > bytesAhead)
        break;
      place = need.user;
      bytes += need.bytes;
    }
    needs.push_back({user, bytesOf(original)});

    IRMapping mapping;
    if (Value shard = stripViews(original.getInput());
        !shard.getDefiningOp<ReadOp>()) {
      mapping.map(shard, shard);
      if (!shard.getDefiningOp()->isBeforeInBlock(place))
        place = shard.getDefiningOp()->getNextNode();
    }
    return Inserter(place).cloneComputation(original, mapping);
  }

  func::FuncOp function;
  int64_t keptBytes, bytesAhead;
  /// In this phase: the latest copy of each gather, in the order of their last
  /// uses, and where each copy was first needed.
  llvm::MapVector<Value, Value> recent;
  SmallVector<Need> needs;
};

struct PlaceGathersPass : quipc::impl::PlaceGathersPassBase<PlaceGathersPass> {
  void runOnOperation() override {
    for (func::FuncOp function : StepEditor(getOperation()).getLossFunctions())
      if (!function.getOps<AllGatherOp>().empty())
        GatherPlacer(function).run();
  }
};
} // namespace
