//===- LowerAccumulation.cpp - Totals over micro-batches ------------------===//

#include "quipc/Passes.h"
#include "quipc/Transforms/StepEditor.h"

namespace quipc {
#define GEN_PASS_DEF_LOWERACCUMULATIONPASS
#include "quipc/Passes.h.inc"
} // namespace quipc

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

static void lowerAccumulation(func::FuncOp function, StepEditor &editor) {
  llvm::MapVector<StateOp, ReduceKind> resets;
  for (WriteOp write : function.getOps<WriteOp>()) {
    std::optional<ReduceKind> kind = write.getCombine();
    write.removeCombineAttr();
    if (!kind || StepEditor::getMicroBatches(function) == 1)
      continue;

    // Beside the value, so that it does not live until the function ends.
    StateOp state = editor.getState(write);
    Value value = write.getValue();
    Inserter b(value.getDefiningOp()->getNextNode());
    b.location = value.getLoc();
    Value total = b.read(state);
    write.getValueMutable().assign(kind == ReduceKind::Sum ? b.add(total, value)
                                   : kind == ReduceKind::Max
                                       ? b.binary<MaxOp>(total, value)
                                       : b.binary<MinOp>(total, value));
    resets[state.getSlab() ? editor.symbols.lookup<StateOp>(*state.getSlab())
                           : state] = *kind;
  }
  if (resets.empty())
    return;
  Inserter b = Inserter::atEnd(editor.prependFunction(function, "reset"));
  for (auto [state, kind] : resets)
    b.write(state, b.identity(kind, state.getType().getShape(),
                              state.getType().getElementType()));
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
