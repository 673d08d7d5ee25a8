//===- ExpandPrograms.cpp - One flat list of commands per program ---------===//

#include "dialects/Exec/ExecOps.h"
#include "mlir/IR/Threading.h"
#include "quipc/Passes.h"
#include "quipc/Support/Names.h"
#include "quipc/Support/Stages.h"
#include "quipc/Transforms/StepEditor.h"

#include <map>

namespace quipc {
#define GEN_PASS_DEF_EXPANDPROGRAMSPASS
#include "quipc/Passes.h.inc"
} // namespace quipc

using namespace mlir;
using namespace quipc;

static constexpr int64_t kNoPhase = quip::PartAttr::kNoPhase;

using Phases = std::map<int64_t, SmallVector<Operation *>>;

/// A phase begins with its first link.
static Phases findPhases(func::FuncOp function) {
  SmallVector<quip::TurnAttr> schedule = quip::kSchedule.get(function);
  int64_t phase = schedule.empty() ? kNoPhase : schedule.front().getPhase();
  Phases phases;
  for (Operation &op : function.front().without_terminator()) {
    if (!schedule.empty())
      TypeSwitch<Operation *>(&op).Case<qexec::SendOp, qexec::ReceiveOp>(
          [&](auto link) { phase = link.getPhase(); });
    phases[phase].push_back(&op);
  }
  return phases;
}

/// Other micro-batches run between a micro-batch's phases, so a state that one
/// phase writes is of no use to another.
static LogicalResult checkPipelining(func::FuncOp function) {
  if (quip::kInFlight.getOr(function, 1) == 1)
    return success();
  DenseMap<qexec::BufferOp, std::pair<int64_t, bool>> firstUses;
  for (auto &[phase, ops] : findPhases(function)) {
    for (Operation *op : llvm::make_filter_range(
             ops, llvm::IsaPred<qexec::CommandOpInterface>)) {
      for (qexec::Access access : qexec::getAccesses(op)) {
        auto &[first, isWritten] =
            firstUses.try_emplace(access.buffer, phase, false).first->second;
        isWritten |= access.writes;
        if (access.buffer.getSegment() && isWritten && first != phase)
          return op->emitError(
              "two stages share a buffer that the forward pass writes, so "
              "micro-batches cannot "
              "overlap. Pass a placement that keeps its uses together");
      }
    }
  }
  return success();
}

static void moveLinkBefore(Operation *link, Operation *place) {
  Value data = link->getOperand(0);
  for (Operation *moved :
       {qexec::getBufferOf(data).getOperation(), data.getDefiningOp(), link})
    if (place->isBeforeInBlock(moved))
      moved->moveBefore(place);
}

/// Moves an all-reduce up to where its data is complete, so that the chain of
/// links takes the gradients in the order in which backward makes them.
static void startEarly(qexec::AllReduceOp op) {
  qexec::BufferOp data = qexec::getBufferOf(op.getData());
  Operation *place = op;
  for (Operation *earlier = op->getPrevNode(); earlier;
       earlier = earlier->getPrevNode()) {
    if (!isa<qexec::CommandOpInterface>(earlier))
      continue;
    if (isa<qexec::SendOp, qexec::ReceiveOp>(earlier) ||
        llvm::any_of(qexec::getAccesses(earlier), [&](qexec::Access access) {
          return qexec::overlap(data, access.buffer);
        }))
      break;
    if (!isa<qexec::AllReduceOp>(earlier))
      place = earlier;
  }
  if (place != op)
    moveLinkBefore(op, place);
}

namespace {
class ProgramBuilder {
public:
  explicit ProgramBuilder(quip::ProgramOp program)
      : builder(program.getContext()),
        stageDevices(getStageDevices(program->getParentOfType<ModuleOp>())) {
    function = func::FuncOp::create(program.getLoc(), program.getName(),
                                    builder.getFunctionType({}, {}));
    builder.setInsertionPointToEnd(function.addEntryBlock());
  }

  void appendCalls(func::FuncOp callee) {
    // A receive overtakes only the work of its own function.
    backwardWork = nullptr;
    Phases phases = findPhases(callee);
    std::vector<IRMapping> mappings(quip::kPerMicroBatch.has(callee)
                                        ? StepEditor::getMicroBatches(callee)
                                        : 1);
    if (quip::kSchedule.has(callee)) {
      for (quip::TurnAttr turn : quip::kSchedule.get(callee))
        append(phases[turn.getPhase()], turn.getPhase(), turn.getMicroBatch(),
               mappings[turn.getMicroBatch()]);
      return;
    }
    for (auto [microBatch, mapping] : llvm::enumerate(mappings))
      append(phases[kNoPhase], kNoPhase, static_cast<int64_t>(microBatch),
             mapping);
  }

  void finish() {
    func::ReturnOp::create(builder, function.getLoc());
    llvm::for_each(llvm::to_vector(function.getOps<qexec::AllReduceOp>()),
                   startEarly);
    SmallVector<quip::PartAttr> described;
    for (auto [number, command] :
         llvm::enumerate(function.getOps<qexec::CommandOpInterface>()))
      if (auto part = parts.find(command); part != parts.end())
        described.push_back(quip::PartAttr::get(
            builder.getContext(), static_cast<int64_t>(number),
            part->second.first, part->second.second));
    quip::kParts.set(function, described);
  }

  func::FuncOp function;

private:
  void append(ArrayRef<Operation *> ops, int64_t phase, int64_t microBatch,
              IRMapping &mapping) {
    // The stage before is a micro-batch ahead, so its next value can cross
    // while a backward pass runs.
    int64_t last = std::ssize(stageDevices) - 1;
    Operation *early = std::exchange(backwardWork, nullptr);
    if (phase == kNoPhase || phase > last ||
        !llvm::equal(stageDevices, llvm::seq(last + 1)))
      early = nullptr;
    bool hasBegun = false;
    for (Operation *op : ops) {
      Operation *clone = builder.clone(*op, mapping);
      if (early && isa<qexec::ReceiveOp>(op))
        moveLinkBefore(clone, early);
      else if (isa<qexec::CommandOpInterface>(op) &&
               !isa<qexec::AllReduceOp>(op) && !std::exchange(hasBegun, true))
        parts[clone] = {phase, microBatch};
      if (isa<qexec::ReceiveOp>(op))
        backwardWork = nullptr;
      else if (phase >= last && !backwardWork &&
               isa<qexec::CommandOpInterface>(op))
        backwardWork = clone;
      TypeSwitch<Operation *>(clone).Case<qexec::SendOp, qexec::ReceiveOp>(
          [&](auto link) { link.setMicroBatch(microBatch); });
      auto buffer = dyn_cast<qexec::BufferOp>(clone);
      if (!buffer || !buffer.getPerMicroBatch())
        continue;
      buffer.setOffset(*buffer.getOffset() + microBatch * buffer.getBytes());
      buffer.setPerMicroBatch(false);
    }
  }

  OpBuilder builder;
  SmallVector<int64_t> stageDevices;
  /// The last part's first command after its receives, if it has a backward
  /// pass.
  Operation *backwardWork = nullptr;
  /// The phase and the micro-batch of each command that begins a part.
  DenseMap<Operation *, std::pair<int64_t, int64_t>> parts;
};

struct ExpandProgramsPass
    : quipc::impl::ExpandProgramsPassBase<ExpandProgramsPass> {
  void runOnOperation() override {
    StepEditor editor(getOperation());
    auto functions = llvm::to_vector(getOperation().getOps<func::FuncOp>());
    auto programs = llvm::to_vector(getOperation().getOps<quip::ProgramOp>());
    SmallVector<func::FuncOp> expanded(programs.size());
    parallelFor(&getContext(), 0, programs.size(), [&](size_t number) {
      ProgramBuilder builder(programs[number]);
      expanded[number] = builder.function;
      for (auto name :
           programs[number].getFunctions().getAsRange<FlatSymbolRefAttr>())
        builder.appendCalls(
            editor.symbols.lookup<func::FuncOp>(name.getAttr()));
      builder.finish();
    });
    for (quip::ProgramOp program : programs)
      program.erase();
    if (llvm::any_of(functions, [](func::FuncOp function) {
          return failed(checkPipelining(function));
        }))
      signalPassFailure();

    for (quip::StateOp state :
         llvm::make_early_inc_range(getOperation().getOps<quip::StateOp>()))
      if (state.getChannel())
        editor.symbols.erase(state);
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
