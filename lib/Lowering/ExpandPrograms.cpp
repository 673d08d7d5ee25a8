//===- ExpandPrograms.cpp - One flat list of commands per program ---------===//

#include "dialects/Exec/ExecOps.h"
#include "mlir/IR/Threading.h"
#include "quipc/Analysis/CostModel.h"
#include "quipc/Passes.h"
#include "quipc/Sharding/Shards.h"
#include "quipc/Support/Names.h"
#include "quipc/Support/WeightsPhases.h"
#include "quipc/Transforms/StepEditor.h"

#include <map>

namespace quipc {
#define GEN_PASS_DEF_EXPANDPROGRAMSPASS
#include "quipc/Passes.h.inc"
} // namespace quipc

using namespace mlir;
using namespace quipc;

static constexpr int64_t kNoPhase = quip::PartAttr::kNoPhase;

/// A product waits only if it takes this many times as long as reading the
/// temporaries that it holds up. An adapter's would hold much and fill little.
static constexpr double kWorthDeferring = 4;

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

/// Moves from a backward phase to `deferred` the calls that nothing else in
/// the function waits for: those that add to a state of their own.
static void deferWeightGradients(func::FuncOp function,
                                 SmallVector<Operation *> &backward,
                                 SmallVector<Operation *> &deferred) {
  struct Uses {
    SmallPtrSet<Operation *, 2> commands;
    Operation *lastWriter = nullptr;
  };
  DenseMap<qexec::BufferOp, Uses> uses;
  for (Operation *command : function.getOps<qexec::CommandOpInterface>()) {
    for (auto [buffer, writes] : qexec::getAccesses(command)) {
      uses[buffer].commands.insert(command);
      if (writes)
        uses[buffer].lastWriter = command;
    }
  }
  CostModel costs(function);
  auto canWait = [&](Operation *op) {
    if (!isa<qexec::CallOp>(op))
      return false;
    int64_t heldBytes = 0;
    for (auto [buffer, writes] : qexec::getAccesses(op)) {
      const Uses &own = uses[buffer];
      if (own.lastWriter == op
              ? own.commands.size() > 1
              : writes ||
                    (own.lastWriter && (buffer.getSegment() ||
                                        op->isBeforeInBlock(own.lastWriter))))
        return false;
      heldBytes +=
          own.lastWriter == op || buffer.getSegment() ? 0 : buffer.getBytes();
    }
    return costs.estimateCommand(op) >= kWorthDeferring * costs.move(heldBytes);
  };
  deferred = llvm::filter_to_vector(backward, canWait);
  llvm::erase_if(backward, canWait);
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
  SmallVector<Operation *> ops;
  for (Value data : link->getOperands())
    ops.append({qexec::getBufferOf(data), data.getDefiningOp()});
  ops.push_back(link);
  for (Operation *moved : ops)
    if (place->isBeforeInBlock(moved))
      moved->moveBefore(place);
}

/// Whether `op` combines the ranks' values in place, or their totals.
static bool reducesTotal(Operation *op) {
  auto scatter = dyn_cast<qexec::ReduceScatterOp>(op);
  return scatter
             ? qexec::getBufferOf(scatter.getSource()).getSegment().has_value()
             : isa<qexec::AllReduceOp>(op);
}

/// Moves such a link up to where its data is complete, so that the chain of
/// links takes the gradients in the order in which backward makes them.
static void startEarly(Operation *op) {
  qexec::BufferOp source = qexec::getBufferOf(op->getOperands().front()),
                  destination = qexec::getBufferOf(op->getOperands().back());
  Operation *place = op;
  for (Operation *earlier = op->getPrevNode(); earlier;
       earlier = earlier->getPrevNode()) {
    if (!isa<qexec::CommandOpInterface>(earlier))
      continue;
    if (isa<qexec::SendOp, qexec::ReceiveOp>(earlier) ||
        llvm::any_of(qexec::getAccesses(earlier), [&](qexec::Access access) {
          return qexec::overlap(source, access.buffer) ||
                 qexec::overlap(destination, access.buffer);
        }))
      break;
    if (!reducesTotal(earlier))
      place = earlier;
  }
  if (place != op)
    moveLinkBefore(op, place);
}

/// Lets each scatter or gather of a temporary run beside the commands that make
/// the next ones, which would otherwise take its memory and wait for it.
static void overlapShardLinks(ArrayRef<Operation *> part) {
  SmallVector<std::pair<int64_t, int64_t>> numbersAndBytes;
  int64_t largest = 0;
  for (auto [number, command] : llvm::enumerate(part)) {
    if (!isa<qexec::AllGatherOp, qexec::ReduceScatterOp>(command) ||
        qexec::getBufferOf(command->getOperand(0)).getSegment())
      continue;
    numbersAndBytes.emplace_back(number, countTraffic(command));
    largest = std::max(largest, countTraffic(command));
  }
  for (ArrayRef rest = numbersAndBytes; !rest.empty(); rest.consume_front()) {
    auto [number, bytes] = rest.front();
    int64_t last = std::ssize(part) - 1;
    for (auto [later, more] : rest.drop_front()) {
      bytes += more;
      if (bytes > getBytesInFlight(largest)) {
        last = later;
        break;
      }
    }
    quip::kOverlapped.set(part[number], last - number);
  }
}

namespace {
class ProgramBuilder {
public:
  explicit ProgramBuilder(quip::ProgramOp program)
      : builder(program.getContext()), costs(program),
        stageDevices(getStageDevices(program->getParentOfType<ModuleOp>())) {
    function = func::FuncOp::create(program.getLoc(), program.getName(),
                                    builder.getFunctionType({}, {}));
    builder.setInsertionPointToEnd(function.addEntryBlock());
  }

  void appendCalls(func::FuncOp callee) {
    // A receive overtakes only the work of its own function.
    weightsWork.clear();
    Phases phases = findPhases(callee);
    if (defersWeightGradients(callee)) {
      int64_t stages = std::ssize(stageDevices),
              stage = quip::kSchedule.get(callee).front().getPhase();
      deferWeightGradients(callee, phases[getBackwardPhase(stage, stages)],
                           phases[getWeightsPhase(stage, stages)]);
    }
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
    llvm::for_each(
        llvm::filter_to_vector(llvm::make_pointer_range(function.front()),
                               reducesTotal),
        startEarly);
    SmallVector<Operation *> present;
    SmallVector<quip::PartAttr> described;
    for (auto [number, command] :
         llvm::enumerate(function.getOps<qexec::CommandOpInterface>())) {
      if (auto part = parts.find(command); part != parts.end()) {
        described.push_back(quip::PartAttr::get(
            builder.getContext(), static_cast<int64_t>(number),
            part->second.first, part->second.second));
        overlapShardLinks(std::exchange(present, {}));
      }
      present.push_back(command);
    }
    overlapShardLinks(present);
    quip::kParts.set(function, described);
  }

  func::FuncOp function;

private:
  /// The stage before is a micro-batch ahead, so its next value can cross while
  /// the last weight gradients are computed. It must not overtake a send, which
  /// it would hold up.
  Operation *findPlaceToReceive(ArrayRef<Operation *> part) const {
    double time = 0;
    for (Operation *op : part)
      if (auto receive = dyn_cast<qexec::ReceiveOp>(op))
        time += CostModel::cross(receive.getData().getType().getNumElements());
    for (Operation *command : llvm::reverse(weightsWork)) {
      time -= costs.estimateCommand(command);
      if (time <= 0 || command == weightsWork.front())
        return command;
    }
    return nullptr;
  }

  void append(ArrayRef<Operation *> ops, int64_t phase, int64_t microBatch,
              IRMapping &mapping) {
    int64_t stages = std::ssize(stageDevices);
    Operation *early = phase < stages ? findPlaceToReceive(ops) : nullptr;
    bool isOfWeights = stages > 1 && isWeightsPhase(phase, stages);
    weightsWork.clear();
    bool hasBegun = false;
    for (Operation *op : ops) {
      Operation *clone = builder.clone(*op, mapping);
      if (early && isa<qexec::ReceiveOp>(op))
        moveLinkBefore(clone, early);
      else if (isa<qexec::CommandOpInterface>(op) && !reducesTotal(op) &&
               !std::exchange(hasBegun, true))
        parts[clone] = {phase, microBatch};
      if (isOfWeights)
        weightsWork.push_back(clone);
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
  CostModel costs;
  SmallVector<int64_t> stageDevices;
  /// The commands of the last part, if it is of weight gradients.
  SmallVector<Operation *> weightsWork;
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
