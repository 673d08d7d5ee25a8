//===- FuseEpilogues.cpp - Moves commands into the call before them -------===//
//
// A large GEMM leaves memory nearly idle, and the kernel behind it leaves the
// tensor cores idle. A call's epilogue holds the commands that go on with its
// result, for as long as some provider can run them all as one kernel.
//
//===----------------------------------------------------------------------===//

#include "SideJobs.h"
#include "quipc/Passes.h"

namespace quipc {
#define GEN_PASS_DEF_FUSEEPILOGUESPASS
#include "quipc/Passes.h.inc"
} // namespace quipc

using namespace mlir;
using namespace quipc;
using namespace quipc::qexec;

static Operation *getNextCommand(Operation *op) {
  do
    op = op->getNextNode();
  while (op && !isa<CommandOpInterface>(op));
  return op;
}

/// Whether `next` works on the result in place, or reads it.
static bool continues(BufferOp result, Operation *next) {
  auto isResult = [&](Value view) { return getBufferOf(view) == result; };
  if (auto launch = dyn_cast<LaunchOp>(next))
    return llvm::any_of(launch.getInputs(), isResult);
  auto call = dyn_cast<CallOp>(next);
  OpOperand *inPlace = call ? call.getOp().getInPlaceOperand() : nullptr;
  return inPlace && isResult(call.getInputs()[inPlace->getOperandNumber()]) &&
         llvm::all_of(call.getOutputs(), isResult);
}

/// One kernel writes its first tiles while it still reads the calls' operands.
static bool hasHazard(ArrayRef<Operation *> steps) {
  SmallVector<BufferOp> read, written;
  for (Operation *step : steps) {
    auto call = dyn_cast<CallOp>(step);
    for (Value view :
         call ? call.getOutputs() : cast<LaunchOp>(step).getOutputs())
      written.push_back(getBufferOf(view));
    if (!call)
      continue;
    SmallVector<Value> inputs = call.getInputs();
    if (step != steps.front())
      inputs.erase(inputs.begin() +
                   call.getOp().getInPlaceOperand()->getOperandNumber());
    llvm::append_range(read, llvm::map_range(inputs, getBufferOf));
  }
  return llvm::any_of(read, [&](BufferOp one) {
    return llvm::any_of(written,
                        [&](BufferOp other) { return overlap(one, other); });
  });
}

/// The calls run one after another, so the largest workspace serves them all.
static void shareWorkspace(ArrayRef<Operation *> steps) {
  SmallVector<CallOp> calls;
  for (Operation *step : steps)
    if (auto call = dyn_cast<CallOp>(step))
      calls.push_back(call);
  Value largest = llvm::max_element(calls, [](CallOp lhs, CallOp rhs) {
                    return lhs.getWorkspace().getType().getNumElements() <
                           rhs.getWorkspace().getType().getNumElements();
                  })->getWorkspace();
  for (CallOp call : calls) {
    auto own = call.getWorkspace().getDefiningOp<ViewOp>();
    own.getBufferMutable().assign(getBufferOf(largest));
    own->moveBefore(steps.front());
  }
}

static void formEpilogue(ArrayRef<Operation *> steps) {
  auto call = cast<CallOp>(steps.front());
  // Behind the buffers and views of all steps.
  call->moveBefore(steps.back());
  Block &epilogue = call.getEpilogue().emplaceBlock();
  for (Operation *step : steps.drop_front())
    step->moveBefore(&epilogue, epilogue.end());
  shareWorkspace(steps);
}

namespace {
struct FuseEpiloguesPass
    : quipc::impl::FuseEpiloguesPassBase<FuseEpiloguesPass> {
  void runOnOperation() override {
    FailureOr<Providers> providers = Providers::of(getOperation());
    if (failed(providers))
      return signalPassFailure();
    SymbolTable symbols(getOperation());
    auto functions = llvm::to_vector(getOperation().getOps<func::FuncOp>());
    // All share one arena, which an early side job must not grow.
    std::vector<LiveBytes> lives;
    int64_t mostBytes = 0;
    for (func::FuncOp function : functions)
      mostBytes = std::max(mostBytes, lives.emplace_back(function).getPeak());
    for (auto [function, live] : llvm::zip_equal(functions, lives)) {
      for (CallOp call : llvm::to_vector(function.getOps<CallOp>()))
        if (call->getParentOp() == function)
          grow(call, live, mostBytes, *providers, symbols);
      joinSideJobs(function, mostBytes, *providers, symbols);
      for (BufferOp buffer :
           llvm::make_early_inc_range(function.getOps<BufferOp>()))
        if (buffer->use_empty())
          buffer.erase();
    }
  }

  static void grow(CallOp call, LiveBytes &live, int64_t mostBytes,
                   const Providers &providers, SymbolTable &symbols) {
    SmallVector<Operation *> steps = {call};
    BufferOp result = getBufferOf(call.getOutputs().front());
    while (isa<CallOp>(steps.back())) {
      Operation *next = getNextCommand(steps.back());
      // The next term's weight stays behind, and so comes before all steps.
      Operation *job = nullptr;
      if (next && llvm::all_of(steps, [&](Operation *step) {
            return canRunBefore(next, step, symbols);
          }))
        job = std::exchange(next, getNextCommand(next));
      if (!next || !continues(result, next))
        break;
      steps.push_back(next);
      if (hasHazard(steps) || !providers.canJoin(steps, symbols) ||
          (job && !live.extend(job, call, mostBytes))) {
        steps.pop_back();
        break;
      }
    }
    if (steps.size() > 1)
      formEpilogue(steps);
  }
};
} // namespace
