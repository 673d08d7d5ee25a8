//===- Partition.cpp - Cuts the forward pass into stages ------------------===//
//
// This runs before differentiation. A transfer's derivative is the opposite
// transfer, so each op's backward lands on that op's stage by itself.
//
// The training function decides where the weights live. The other functions
// follow it, so that adding one moves nothing.
//
//===----------------------------------------------------------------------===//

#include "Balance.h"
#include "quipc/Passes.h"
#include "quipc/Support/Location.h"
#include "quipc/Support/Names.h"
#include "quipc/Support/Stages.h"

namespace quipc {
#define GEN_PASS_DEF_PARTITIONPASS
#include "quipc/Passes.h.inc"
} // namespace quipc

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

namespace {
/// Where the weights live.
class Layout {
public:
  Layout(StepEditor &editor, const ForwardPass &train, ArrayRef<Stage> stages)
      : editor(editor) {
    for (const Stage &stage : stages)
      devices.push_back(stage.device);
    int64_t stage = 0;
    for (auto [number, unit] : llvm::enumerate(train.units)) {
      if (stage < getLastStage() && stages[stage + 1].firstUnit == number)
        ++stage;
      for (StateOp weight : unit.weights)
        addUse(getOriginal(weight), stage);
    }
  }

  int64_t getLastStage() const { return std::ssize(devices) - 1; }

  /// A buffer and the copies that functions work on share one home.
  StateOp getOriginal(StateOp state) const {
    auto name = state.getCopyOfAttr();
    return name ? editor.symbols.lookup<StateOp>(name.getAttr()) : state;
  }

  /// The stage of each use in the training function. What that only writes or
  /// sums up lives on the stage that asks first.
  ArrayRef<int64_t> getUses(StateOp weight, int64_t asking) {
    weight = getOriginal(weight);
    if (!uses.contains(weight))
      addUse(weight, asking);
    return uses[weight];
  }

  /// Null if the device has none.
  StateOp getReplica(StateOp state, int64_t device) const {
    return getOriginal(state).getDevice() == device
               ? state
               : replicas.lookup({state, device});
  }

  SmallVector<int64_t> devices;

private:
  void addUse(StateOp weight, int64_t stage) {
    uses[weight].push_back(stage);
    int64_t device = devices[stage];
    if (needsHome(weight) && !weight.getDevice())
      weight.setDevice(device);
    if (weight.getRole() != Role::Parameter || getReplica(weight, device))
      return;
    StateOp replica = editor.addState(Role::Parameter, weight.getDisplayName(),
                                      weight.getType());
    replica.setDevice(device);
    replica.setReplicaOfAttr(SymbolRefAttr::get(weight));
    replica.setOutside(weight.getOutside());
    replicas[{weight, device}] = replica;
  }

  StepEditor &editor;
  DenseMap<StateOp, SmallVector<int64_t, 2>> uses;
  DenseMap<std::pair<StateOp, int64_t>, StateOp> replicas;
};

/// Gives each placed op of a function its stage, and brings it its operands.
class Cutter {
public:
  Cutter(func::FuncOp function, const ForwardPass &forward, Layout &layout,
         StepEditor &editor)
      : function(function), forward(forward), layout(layout), editor(editor) {}

  LogicalResult run() {
    assignStages();
    for (Operation *op :
         llvm::to_vector(llvm::make_pointer_range(function.front()))) {
      std::optional<int64_t> stage = findStage(op);
      if (!stage)
        continue;
      for (OpOperand &operand : op->getOpOperands()) {
        FailureOr<Value> near = bring(operand.get(), *stage, op);
        if (failed(near))
          return failure();
        operand.set(*near);
      }
    }
    eraseDeadOps(function);
    return success();
  }

private:
  void assignStages() {
    DenseMap<StateOp, size_t> seen;
    int64_t stage = 0;
    auto unit = forward.units.begin();
    for (auto [position, op] : llvm::enumerate(forward.ops)) {
      if (unit != forward.units.end() && unit->begin == position) {
        for (StateOp weight : unit->weights) {
          ArrayRef<int64_t> uses = layout.getUses(weight, stage);
          stage =
              std::max(stage, uses[std::min(seen[weight]++, uses.size() - 1)]);
        }
        for (int64_t later = stage; unit->pin && later <= layout.getLastStage();
             ++later) {
          if (layout.devices[later] == unit->pin) {
            stage = later;
            break;
          }
        }
        ++unit;
      }
      stages[op] = stage;
    }
  }

  /// None for what is computed wherever it is needed.
  std::optional<int64_t> findStage(Operation *op) {
    if (auto write = dyn_cast<WriteOp>(op))
      return placeWrite(write);
    if (forward.isSummary(op)) {
      int64_t stage = 0;
      for (StateOp weight : forward.getWeights(op->getOperand(0)))
        stage = std::max(stage, layout.getUses(weight, 0).front());
      return stages[op] = stage;
    }
    if (!stages.contains(op))
      return std::nullopt;
    // An op that takes a summary of later weights has to wait for them.
    int64_t stage = stages[op];
    for (Value operand : op->getOperands())
      stage = std::max(stage, stages.lookup(operand.getDefiningOp()));
    return stages[op] = stage;
  }

  int64_t placeWrite(WriteOp write) {
    StateOp state = editor.getState(write);
    int64_t stage = stages.lookup(write.getValue().getDefiningOp());
    if (needsHome(state))
      return findStageFrom(
          stage, layout.devices[layout.getUses(state, stage).front()]);
    if (state.getRole() != Role::IndexFault)
      stage = layout.getLastStage();
    if (!state.getDevice())
      state.setDevice(layout.devices[stage]);
    return findStageFrom(stage, *state.getDevice());
  }

  /// The first stage on `device` from `stage` on, or else the last before it.
  int64_t findStageFrom(int64_t stage, int64_t device) const {
    int64_t found = 0;
    for (auto [candidate, own] : llvm::enumerate(layout.devices)) {
      if (own != device)
        continue;
      found = static_cast<int64_t>(candidate);
      if (found >= stage)
        break;
    }
    return found;
  }

  FailureOr<Value> bring(Value value, int64_t stage, Operation *user) {
    Operation *op = value.getDefiningOp();
    bool isPlaced = stages.contains(op);
    if (!isPlaced && llvm::none_of(forward.getWeights(value), needsHome))
      return value;
    std::pair key(value, layout.devices[stage]);
    if (Value known = brought.lookup(key))
      return known;
    FailureOr<Value> near = isPlaced
                                ? transfer(value, stages[op], stage, user)
                                : computeOn(cast<OpResult>(value), stage, user);
    if (succeeded(near))
      brought[key] = *near;
    return near;
  }

  FailureOr<Value> transfer(Value value, int64_t from, int64_t to,
                            Operation *user) {
    if (layout.devices[from] == layout.devices[to])
      return value;
    if (from < to)
      return Inserter(user).create<TransferOp>(value, from, to);
    InFlightDiagnostic error = user->emitError();
    if (auto write = dyn_cast<WriteOp>(user))
      error << "the new value of "
            << layout.getOriginal(editor.getState(write)).getDisplayName();
    else
      error << "this op's operand";
    return error << " comes from stage " << from
                 << ", but is needed by the earlier stage " << to
                 << ". Pass a placement that keeps the two together";
  }

  /// Computes a function of weights from the stage's own replicas.
  FailureOr<Value> computeOn(OpResult value, int64_t stage, Operation *user) {
    if (auto read = dyn_cast<ReadOp>(value.getOwner())) {
      StateOp state = editor.getState(read);
      int64_t home = layout.getUses(state, stage).front();
      StateOp replica = layout.getReplica(state, layout.devices[stage]);
      if (!replica)
        return transfer(value, home, stage, user);
      Inserter b(read);
      return replica == state ? Value(value) : b.read(replica);
    }
    Operation *op = value.getOwner();
    SmallVector<Value> operands;
    for (Value operand : op->getOperands()) {
      FailureOr<Value> near = bring(operand, stage, user);
      if (failed(near))
        return failure();
      operands.push_back(*near);
    }
    if (llvm::equal(operands, op->getOperands()))
      return Value(value);
    Operation *clone = OpBuilder(user).clone(*op);
    clone->setOperands(operands);
    return Value(clone->getResult(value.getResultNumber()));
  }

  func::FuncOp function;
  const ForwardPass &forward;
  Layout &layout;
  StepEditor &editor;
  DenseMap<Operation *, int64_t> stages;
  /// Each value as each device has it.
  DenseMap<std::pair<Value, int64_t>, Value> brought;
};
} // namespace

/// "a.b" gives "a" and "a.b".
static SmallVector<StringRef> getEnclosingModules(StringRef path) {
  SmallVector<StringRef> modules;
  for (size_t end = 0; end < path.size();)
    modules.push_back(
        path.take_front(end = std::min(path.find('.', end + 1), path.size())));
  return modules;
}

/// For each stage, the outermost modules whose weights it alone uses, and the
/// innermost ones that it shares.
static SmallVector<StageAttr> describeStages(ArrayRef<ForwardPass::Unit> units,
                                             ArrayRef<Stage> stages,
                                             Builder builder) {
  auto getStage = [&](size_t unit) {
    return llvm::partition_point(
               stages, [&](Stage stage) { return stage.firstUnit <= unit; }) -
           stages.begin() - 1;
  };
  llvm::StringMap<llvm::SmallDenseSet<int64_t>> users;
  DenseSet<StringRef> containers;
  for (auto [number, unit] : llvm::enumerate(units)) {
    for (StringRef module : getEnclosingModules(unit.path)) {
      users[module].insert(getStage(number));
      if (module != unit.path)
        containers.insert(module);
    }
  }
  std::vector<SetVector<StringRef>> modules(stages.size());
  for (auto [number, unit] : llvm::enumerate(units)) {
    for (StringRef module : getEnclosingModules(unit.path)) {
      if (users[module].size() == 1 || !containers.contains(module)) {
        modules[getStage(number)].insert(module);
        break;
      }
    }
  }
  SmallVector<StageAttr> described;
  for (auto [stage, paths] : llvm::zip_equal(stages, modules))
    described.push_back(
        StageAttr::get(builder.getContext(), stage.device,
                       llvm::map_to_vector(paths, [&](StringRef path) {
                         return builder.getStringAttr(path);
                       })));
  return described;
}

namespace {
struct PartitionPass : quipc::impl::PartitionPassBase<PartitionPass> {
  using Base::Base;

  void runOnOperation() override {
    if (failed(partition()))
      signalPassFailure();
  }

  FailureOr<Pins> parsePlacement(func::FuncOp train) {
    Location nowhere = UnknownLoc::get(&getContext());
    Pins pins;
    for (StringRef entry : placement) {
      auto [path, number] = entry.rsplit('=');
      int64_t device = 0;
      if (number.getAsInteger(10, device) || device < 0 || device >= devices)
        return emitError(nowhere) << "the placement \"" << entry
                                  << "\" needs a module and a device from 0 to "
                                  << devices - 1 << ", as in model.layers.8=0";
      if (!pins.devices.try_emplace(path, device).second)
        return emitError(nowhere) << "the placement names " << path << " twice";
      if (llvm::none_of(train.front(), [&](Operation &op) {
            return isWithin(getModulePath(op.getLoc()), path);
          }))
        return emitError(nowhere)
               << "the placement names " << path
               << ", but no module of that name computes anything";
    }
    return pins;
  }

  LogicalResult partition() {
    ModuleOp module = getOperation();
    StepEditor editor(module);
    auto train = editor.symbols.lookup<func::FuncOp>(kTrainFunction);
    if (!train || (!budgets.empty() && std::ssize(budgets) != devices))
      return module.emitError(
          "partitioning needs @train, and no budgets or one for each device");
    FailureOr<Pins> pins = parsePlacement(train);
    if (failed(pins))
      return failure();

    Builder builder(&getContext());
    ForwardPass forward(train, editor, *pins);
    SmallVector<Stage> stages = {{0, 0}};
    if (devices > 1) {
      auto balanced =
          balanceStages(forward.units,
                        {devices, StepEditor::getMicroBatches(train), *budgets,
                         CostModel(train)},
                        builder.getUnknownLoc());
      if (failed(balanced))
        return failure();
      stages = *balanced;
    }
    kStages.set(module, describeStages(forward.units, stages, builder));
    if (devices == 1)
      return success();

    Layout layout(editor, forward, stages);
    if (failed(Cutter(train, forward, layout, editor).run()))
      return failure();
    for (func::FuncOp function : editor.getLossFunctions())
      if (function != train &&
          failed(Cutter(function, ForwardPass(function, editor, *pins), layout,
                        editor)
                     .run()))
        return failure();
    for (StateOp state : module.getOps<StateOp>())
      if (state.getCopyOf())
        state.setDeviceAttr(layout.getOriginal(state).getDeviceAttr());
    return success();
  }
};
} // namespace
