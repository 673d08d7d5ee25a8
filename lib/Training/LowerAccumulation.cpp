//===- LowerAccumulation.cpp - Totals over micro-batches and ranks --------===//

#include "quipc/Passes.h"
#include "quipc/Transforms/StepEditor.h"

namespace quipc {
#define GEN_PASS_DEF_LOWERACCUMULATIONPASS
#include "quipc/Passes.h.inc"
} // namespace quipc

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

static void addToTotal(WriteOp write, ReduceKind kind, StateOp state) {
  // Beside the value, so that it does not live until the function ends.
  Value value = write.getValue();
  Inserter b(value.getDefiningOp()->getNextNode());
  b.location = value.getLoc();
  Value total = b.read(state);
  write.getValueMutable().assign(kind == ReduceKind::Sum ? b.add(total, value)
                                 : kind == ReduceKind::Max
                                     ? b.binary<MaxOp>(total, value)
                                     : b.binary<MinOp>(total, value));
}

static void lowerAccumulation(func::FuncOp function, StepEditor &editor) {
  bool repeats = StepEditor::getMicroBatches(function) > 1;
  llvm::MapVector<StateOp, ReduceKind> totals;
  for (WriteOp write : function.getOps<WriteOp>()) {
    std::optional<ReduceKind> kind = write.getCombine();
    if (!kind)
      continue;
    write.removeCombineAttr();
    StateOp state = editor.getState(write);
    totals[state.getSlab() ? editor.symbols.lookup<StateOp>(*state.getSlab())
                           : state] = *kind;
    if (repeats)
      addToTotal(write, *kind, state);
  }
  if (repeats && !totals.empty()) {
    Inserter b = Inserter::atEnd(editor.prependFunction(function, "reset"));
    for (auto [state, kind] : totals)
      b.write(state, b.identity(kind, state.getType().getShape(),
                                state.getType().getElementType()));
  }
  if (editor.getRanks() > 1 && !totals.empty()) {
    Inserter b = Inserter::atEnd(editor.followFunction(function, "all_reduce"));
    for (auto [state, kind] : totals)
      AllReduceOp::create(b.builder, b.location, kind, state.getSymName());
  }
}

namespace {
struct LowerAccumulationPass
    : quipc::impl::LowerAccumulationPassBase<LowerAccumulationPass> {
  void runOnOperation() override {
    StepEditor editor(getOperation());
    for (func::FuncOp function :
         llvm::to_vector(getOperation().getOps<func::FuncOp>()))
      lowerAccumulation(function, editor);
  }
};
} // namespace
