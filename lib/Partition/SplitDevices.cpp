//===- SplitDevices.cpp - A module for each device ------------------------===//
//
// A device computes the states that live on it and the values that it sends,
// from as far back as its reads and what it receives. All later passes see an
// ordinary step of one device, in which some states are ends of channels.
//
//===----------------------------------------------------------------------===//

#include "Schedule.h"
#include "dialects/Exec/ExecOps.h"
#include "quipc/Passes.h"
#include "quipc/Support/Names.h"
#include "quipc/Support/Stages.h"
#include "quipc/Transforms/StepEditor.h"

#include <map>

namespace quipc {
#define GEN_PASS_DEF_SPLITDEVICESPASS
#include "quipc/Passes.h.inc"
} // namespace quipc

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

namespace {
struct Channel {
  int64_t sender, receiver, bytes, slots;
};

/// One side of a channel.
struct End {
  int64_t device, phase;
};

/// Makes channels. Programs run one at a time, so their functions share them.
class ChannelTable {
public:
  explicit ChannelTable(StepEditor &editor) : editor(editor) {}

  /// Builds the write and the read that carry `value` across.
  Value carry(Inserter &b, Value value, End sender, End receiver,
              int64_t slots) {
    Route route = {sender.device, sender.phase, receiver.device,
                   receiver.phase};
    Operation *function = b.builder.getBlock()->getParentOp();
    auto [entry, isNew] = numbers.try_emplace(
        {route, taken[{function, route}]++}, channels.size());
    if (isNew)
      channels.push_back({sender.device, receiver.device, 0, 0});
    Channel &channel = channels[entry->second];
    channel.bytes = std::max(channel.bytes, bytesOf(value));
    channel.slots = std::max(channel.slots, slots);

    auto addEnd = [&](End end, StringRef label) {
      StateOp state = editor.addState(
          Role::Internal, (label + Twine(entry->second)).str(), typeOf(value));
      state.setDevice(end.device);
      state.setChannel(entry->second);
      state.setPhase(end.phase);
      return state;
    };
    b.write(addEnd(sender, "send"), value);
    Value received = b.read(addEnd(receiver, "receive"));
    received.getDefiningOp<ReadOp>().setPhase(receiver.phase);
    return received;
  }

  SmallVector<Channel> channels;

private:
  using Route = std::array<int64_t, 4>;

  StepEditor &editor;
  std::map<std::pair<Route, unsigned>, int64_t> numbers;
  std::map<std::pair<Operation *, Route>, unsigned> taken;
};
} // namespace

static PipelineSchedule getSchedule(func::FuncOp function,
                                    ArrayRef<int64_t> stageDevices) {
  return {stageDevices, StepEditor::getMicroBatches(function),
          dropVariant(function.getName()) != kEvalFunction};
}

static void lowerTransfers(func::FuncOp function,
                           ArrayRef<int64_t> stageDevices,
                           ChannelTable &table) {
  PipelineSchedule schedule = getSchedule(function, stageDevices);
  for (TransferOp op :
       llvm::make_early_inc_range(function.getOps<TransferOp>())) {
    auto getEnd = [&](int64_t stage) {
      return End{stageDevices[stage],
                 op.getFrom() < op.getTo()
                     ? stage
                     : getBackwardPhase(stage, std::ssize(stageDevices))};
    };
    End sender = getEnd(op.getFrom()), receiver = getEnd(op.getTo());
    Inserter b(op);
    op.replaceAllUsesWith(
        table.carry(b, op.getInput(), sender, receiver,
                    schedule.getSlots(sender.phase, receiver.phase)));
    op.erase();
  }
}

/// Every replica of a weight gets all their gradients, and adds them in one
/// order. The sums are the same bits, and so the replicas stay equal.
static void sumTiedGradients(func::FuncOp train, StepEditor &editor,
                             ChannelTable &table) {
  llvm::MapVector<StringRef, SmallVector<StateOp, 2>> replicas;
  for (StateOp gradient : editor.getStates(Role::Gradient))
    replicas[gradient.getDisplayName()].push_back(gradient);
  replicas.remove_if(
      [](const auto &entry) { return entry.second.size() == 1; });
  if (replicas.empty())
    return;

  Inserter b = Inserter::atEnd(editor.followFunction(train, "sum_ties"));
  for (ArrayRef<StateOp> gradients : llvm::make_second_range(replicas)) {
    for (StateOp own : gradients) {
      Value sum;
      for (StateOp other : gradients) {
        Value part = b.read(other);
        if (other != own)
          part = table.carry(b, part, {*other.getDevice(), 0},
                             {*own.getDevice(), 1}, 1);
        sum = sum ? b.add(sum, part) : part;
      }
      b.write(own, sum);
    }
  }
}

namespace {
/// Reduces a copy of the whole module to one device's part.
class DeviceTrimmer {
public:
  DeviceTrimmer(ModuleOp module, int64_t device)
      : editor(module), device(device) {}

  LogicalResult run() {
    SmallVector<func::FuncOp> lossFunctions = editor.getLossFunctions();
    for (func::FuncOp function : lossFunctions)
      trim(function);
    // What these write, such as counts, is kept only if something here reads
    // it.
    for (func::FuncOp function : editor.module.getOps<func::FuncOp>())
      if (!llvm::is_contained(lossFunctions, function))
        trim(function);

    for (StateOp state :
         llvm::make_early_inc_range(editor.module.getOps<StateOp>())) {
      if (used.contains(state) && state.getDevice().value_or(device) != device)
        return state.emitError()
               << "internal error: device " << device << " uses "
               << state.getDisplayName() << " of another device";
      if (!isNeeded(state))
        editor.symbols.erase(state);
    }
    return success();
  }

private:
  bool isNeeded(StateOp state) const {
    if (state.getDevice())
      return state.getDevice() == device;
    return used.contains(state) || state.getRole() == Role::LossScale;
  }

  void use(StateOp state) {
    used.insert(state);
    if (state.getSlab())
      used.insert(editor.symbols.lookup<StateOp>(*state.getSlab()));
  }

  void trim(func::FuncOp function) {
    // Any device may need an optimizer's rule.
    for (WriteOp write : llvm::make_early_inc_range(function.getOps<WriteOp>()))
      if (!isNeeded(editor.getState(write)) && !function.isPrivate())
        write.erase();
    eraseDeadOps(function);

    SmallVector<std::tuple<int64_t, bool, int64_t, StateOp>> links;
    for (Operation &op : function.front()) {
      StateOp state = TypeSwitch<Operation *, StateOp>(&op)
                          .Case<ReadOp, WriteOp>([&](auto access) {
                            return editor.getState(access);
                          })
                          .Default(StateOp());
      if (!state)
        continue;
      use(state);
      if (state.getChannel())
        links.emplace_back(*state.getPhase(), isa<WriteOp>(op),
                           *state.getChannel(), state);
    }
    llvm::sort(links);
    SmallVector<FlatSymbolRefAttr> names;
    for (auto &link : links)
      names.push_back(SymbolRefAttr::get(std::get<StateOp>(link)));
    kLinks.set(function, names);
  }

  StepEditor editor;
  int64_t device;
  DenseSet<StateOp> used;
};

struct SplitDevicesPass : quipc::impl::SplitDevicesPassBase<SplitDevicesPass> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    SmallVector<int64_t> stageDevices = getStageDevices(module);
    if (stageDevices.size() == 1)
      return;

    StepEditor editor(module);
    ChannelTable table(editor);
    for (func::FuncOp function : editor.getLossFunctions()) {
      lowerTransfers(function, stageDevices, table);
      if (dropVariant(function.getName()) != kEvalFunction &&
          !kContinuedBy.has(function))
        sumTiedGradients(function, editor, table);
    }
    keepUnreadInputs(editor);
    for (auto [number, state] : llvm::enumerate(module.getOps<StateOp>()))
      state.setNumber(number);

    SmallVector<OwningOpRef<ModuleOp>> parts;
    for (int64_t device :
         llvm::seq_inclusive<int64_t>(0, *llvm::max_element(stageDevices))) {
      ModuleOp part = *parts.emplace_back(module.clone());
      annotate(part, device, stageDevices, table.channels);
      if (failed(DeviceTrimmer(part, device).run()))
        return signalPassFailure();
    }
    module.getBody()->clear();
    for (OwningOpRef<ModuleOp> &part : parts)
      module.push_back(part.release());

    kChannels.set(module,
                  llvm::map_to_vector(table.channels, [&](Channel channel) {
                    return ChannelAttr::get(&getContext(), channel.sender,
                                            channel.receiver, channel.bytes,
                                            channel.slots);
                  }));
  }

  /// A batch keeps all its tensors, whichever devices read them.
  static void keepUnreadInputs(StepEditor &editor) {
    DenseSet<StateOp> read;
    editor.module.walk([&](ReadOp op) { read.insert(editor.getState(op)); });
    for (StateOp input : editor.getStates(Role::Input))
      if (!read.contains(input))
        input.setDevice(0);
  }

  static void annotate(ModuleOp part, int64_t device,
                       ArrayRef<int64_t> stageDevices,
                       ArrayRef<Channel> channels) {
    part.setName("device" + std::to_string(device));
    int64_t linkBytes = 0;
    for (Channel channel : channels)
      if (channel.sender == device)
        linkBytes += channel.slots *
                     static_cast<int64_t>(
                         llvm::alignTo(channel.bytes, qexec::kBufferAlignment));
    kLinkBytes.set(part, linkBytes);
    for (func::FuncOp function : StepEditor(part).getLossFunctions()) {
      PipelineSchedule schedule = getSchedule(function, stageDevices);
      kSchedule.set(function, schedule.getOrder(part.getContext(), device));
      kInFlight.set(function, schedule.getInFlight(device));
    }
  }
};
} // namespace
