//===- DeclarePrograms.cpp - The entry points of a training step ----------===//

#include "quipc/Passes.h"
#include "quipc/Support/Annotations.h"
#include "quipc/Support/Manifest.h"
#include "quipc/Transforms/StepEditor.h"

namespace quipc {
#define GEN_PASS_DEF_DECLAREPROGRAMSPASS
#include "quipc/Passes.h.inc"
} // namespace quipc

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

/// The ops stay, with a probability too small to drop anything. The copy is
/// then fused and planned as the original is, and fits the same budget.
static func::FuncOp cloneWithoutDropout(func::FuncOp train,
                                        StepEditor &editor) {
  APFloat never(std::numeric_limits<double>::min());
  func::FuncOp clone = train.clone();
  clone.setName((train.getName() + "_without_dropout").str());
  editor.symbols.insert(clone);
  for (DropoutOp op : clone.getOps<DropoutOp>())
    op.setProbability(never);
  for (AttentionOp op : clone.getOps<AttentionOp>())
    if (!op.getDropout().isZero())
      op.setDropout(never);
  return clone;
}

/// Lets `function` work on copies of the buffers that it writes. Only a step
/// that is applied copies them back, so nothing else changes the module.
static void stageBufferWrites(func::FuncOp function, StepEditor &editor) {
  llvm::MapVector<StateOp, StateOp> copies;
  for (WriteOp write : function.getOps<WriteOp>()) {
    StateOp buffer = editor.getState(write);
    if (buffer.getRole() != Role::Buffer)
      continue;
    StateOp copy = editor.addState(Role::Internal,
                                   buffer.getDisplayName().str() + " in " +
                                       function.getName().str(),
                                   buffer.getType());
    if (function.getName() == kTrainFunction)
      copy->setAttr(kCommitsToAttr, SymbolRefAttr::get(buffer));
    write.setState(copy.getSymName());
    copies[buffer] = copy;
  }
  if (copies.empty())
    return;
  for (ReadOp read : function.getOps<ReadOp>())
    if (StateOp copy = copies.lookup(editor.getState(read)))
      read.setState(copy.getSymName());
  Inserter b =
      Inserter::atEnd(editor.prependFunction(function, "copy_buffers"));
  for (auto [buffer, copy] : copies)
    b.write(copy, b.read(buffer));
}

namespace {
struct DeclareProgramsPass
    : quipc::impl::DeclareProgramsPassBase<DeclareProgramsPass> {
  using Base::Base;

  void runOnOperation() override {
    StepEditor editor(getOperation());
    auto train = editor.symbols.lookup<func::FuncOp>(kTrainFunction);
    if (!train || !editor.getLossWrite(train)) {
      getOperation().emitError(
          "the module needs a function @train that writes the loss");
      return signalPassFailure();
    }

    auto builder = OpBuilder::atBlockEnd(getOperation().getBody());
    auto declare = [&](StringRef name, func::FuncOp function) {
      SmallVector<Attribute> functions;
      if (function)
        functions.push_back(SymbolRefAttr::get(function));
      ProgramOp::create(builder, builder.getUnknownLoc(), name,
                        builder.getArrayAttr(functions));
    };
    declare(kRefreshProgram, {});
    declare(kStepProgram, train);
    declare(kGradientsProgram, train);
    if (auto eval = editor.symbols.lookup<func::FuncOp>(kEvalFunction))
      declare(kEvaluateProgram, eval);
    if (verification)
      declare(kVerificationProgram, cloneWithoutDropout(train, editor));

    for (func::FuncOp function : editor.getLossFunctions()) {
      eraseDeadOps(function);
      stageBufferWrites(function, editor);
    }
  }
};
} // namespace
