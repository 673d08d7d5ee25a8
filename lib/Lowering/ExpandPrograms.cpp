//===- ExpandPrograms.cpp - One flat list of commands per program ---------===//

#include "dialects/Exec/ExecOps.h"
#include "quipc/Passes.h"
#include "quipc/Support/Manifest.h"
#include "quipc/Transforms/StepEditor.h"

namespace quipc {
#define GEN_PASS_DEF_EXPANDPROGRAMSPASS
#include "quipc/Passes.h.inc"
} // namespace quipc

using namespace mlir;
using namespace quipc;

static void appendCall(OpBuilder &builder, func::FuncOp function,
                       int64_t microBatch) {
  IRMapping mapping;
  for (Operation &op : function.front().without_terminator()) {
    auto buffer = dyn_cast<qexec::BufferOp>(builder.clone(op, mapping));
    if (!buffer || !buffer.getPerMicroBatch())
      continue;
    buffer.setOffset(*buffer.getOffset() + microBatch * buffer.getBytes());
    buffer.setPerMicroBatch(false);
  }
}

namespace {
struct ExpandProgramsPass
    : quipc::impl::ExpandProgramsPassBase<ExpandProgramsPass> {
  void runOnOperation() override {
    StepEditor editor(getOperation());
    SmallVector<func::FuncOp> functions = llvm::to_vector(
                                  getOperation().getOps<func::FuncOp>()),
                              expanded;
    for (quip::ProgramOp program :
         llvm::make_early_inc_range(getOperation().getOps<quip::ProgramOp>())) {
      OpBuilder builder(&getContext());
      expanded.push_back(func::FuncOp::create(program.getLoc(),
                                              program.getName(),
                                              builder.getFunctionType({}, {})));
      builder.setInsertionPointToEnd(expanded.back().addEntryBlock());
      for (auto name : program.getFunctions().getAsRange<FlatSymbolRefAttr>()) {
        auto function = editor.symbols.lookup<func::FuncOp>(name.getAttr());
        for (int64_t microBatch :
             llvm::seq(function->hasAttr(kPerMicroBatchAttr)
                           ? StepEditor::getMicroBatches(function)
                           : 1))
          appendCall(builder, function, microBatch);
      }
      func::ReturnOp::create(builder, program.getLoc());
      program.erase();
    }

    for (func::FuncOp function : functions)
      editor.symbols.erase(function);
    for (func::FuncOp function : expanded) {
      // A program's name is fixed, while a state can keep its own as a label.
      if (auto state =
              editor.symbols.lookup<quip::StateOp>(function.getName())) {
        state.setLabel(state.getDisplayName());
        if (failed(editor.symbols.renameToUnique(state, {})))
          return signalPassFailure();
      }
      editor.symbols.insert(function);
    }
  }
};
} // namespace
