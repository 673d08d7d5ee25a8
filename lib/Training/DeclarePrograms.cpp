//===- DeclarePrograms.cpp - The entry points of a training step ----------===//

#include "OwnLosses.h"
#include "quipc/Passes.h"
#include "quipc/Support/Names.h"
#include "quipc/Support/Stages.h"
#include "quipc/Transforms/StepEditor.h"

namespace quipc {
#define GEN_PASS_DEF_DECLAREPROGRAMSPASS
#include "quipc/Passes.h.inc"
} // namespace quipc

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

/// `kind`, with the variant of `function`.
static std::string renameKind(func::FuncOp function, StringRef kind) {
  return (kind +
          function.getName().drop_front(dropVariant(function.getName()).size()))
      .str();
}

/// The ops stay, with a probability too small to drop anything. The copy is
/// then fused and planned as the original is, and fits the same budget.
static func::FuncOp cloneWithoutDropout(func::FuncOp train,
                                        StepEditor &editor) {
  APFloat never(std::numeric_limits<double>::min());
  func::FuncOp clone = train.clone();
  clone.setName(renameKind(train, "train_without_dropout"));
  editor.symbols.insert(clone);
  for (DropoutOp op : clone.getOps<DropoutOp>())
    op.setProbability(never);
  for (AttentionOp op : clone.getOps<AttentionOp>())
    if (!op.getDropout().isZero())
      op.setDropout(never);
  if (func::FuncOp last = findContinuation(train, editor))
    kContinuedBy.set(clone,
                     SymbolRefAttr::get(cloneWithoutDropout(last, editor)));
  return clone;
}

/// Lets `functions`, the variants of one kind, work on copies of the buffers
/// that they write. Only a step that is applied copies them back, so nothing
/// else changes the module.
static void stageBufferWrites(StringRef kind, ArrayRef<func::FuncOp> functions,
                              StepEditor &editor) {
  llvm::MapVector<StateOp, StateOp> copies;
  for (func::FuncOp function : functions) {
    for (WriteOp write : function.getOps<WriteOp>()) {
      StateOp buffer = editor.getState(write);
      if (buffer.getRole() != Role::Buffer)
        continue;
      StateOp &copy = copies[buffer];
      if (!copy) {
        copy = editor.addState(Role::Internal,
                               (buffer.getDisplayName() + " in " + kind).str(),
                               buffer.getType());
        copy.setCopyOfAttr(SymbolRefAttr::get(buffer));
        if (kind == kTrainFunction)
          copy.setCommitsToAttr(SymbolRefAttr::get(buffer));
      }
      write.setState(copy.getSymName());
    }
  }
  if (copies.empty())
    return;
  for (func::FuncOp function : functions) {
    for (ReadOp read : function.getOps<ReadOp>())
      if (StateOp copy = copies.lookup(editor.getState(read)))
        read.setState(copy.getSymName());
    if (kContinues.has(function))
      continue;
    Inserter b =
        Inserter::atEnd(editor.prependFunction(function, "copy_buffers"));
    for (auto [buffer, copy] : copies)
      b.write(copy, b.read(buffer));
  }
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
    auto declare = [&](StringRef kind, func::FuncOp function) {
      SmallVector<Attribute, 2> functions = {SymbolRefAttr::get(function)};
      if (Attribute last = kContinuedBy.get(function))
        functions.push_back(last);
      ProgramOp::create(builder, builder.getUnknownLoc(),
                        renameKind(function, kind),
                        builder.getArrayAttr(functions));
    };
    ProgramOp::create(builder, builder.getUnknownLoc(), kRefreshProgram,
                      builder.getArrayAttr({}));
    for (func::FuncOp function : editor.getLossFunctions()) {
      if (kContinues.has(function))
        continue;
      if (dropVariant(function.getName()) == kEvalFunction) {
        declare(kEvaluateProgram, function);
        continue;
      }
      declare(kStepProgram, function);
      declare(kGradientsProgram, function);
      if (verification)
        declare(kVerificationProgram, cloneWithoutDropout(function, editor));
    }

    llvm::MapVector<StringRef, SmallVector<func::FuncOp>> kinds;
    for (func::FuncOp function : editor.getLossFunctions()) {
      eraseDeadOps(function);
      kinds[dropVariant(function.getName())].push_back(function);
    }
    for (auto &[kind, functions] : kinds)
      stageBufferWrites(kind, functions, editor);
  }
};
} // namespace
