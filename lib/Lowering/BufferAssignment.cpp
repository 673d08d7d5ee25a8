//===- BufferAssignment.cpp - Which tensors share memory ------------------===//

#include "BufferAssignment.h"
#include "dialects/Quip/ShardOps.h"
#include "quipc/Analysis/Indexing.h"
#include "quipc/Support/WeightsPhases.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

/// Overwriting a value makes the writer wait for all its readers, which could
/// have run beside it. From this size on they fill the device anyway.
static constexpr int64_t kWorthWaitingFor = 8 << 20;

namespace {
/// Where a state lies. Every write is compared with every read, for which its
/// attributes are too slow.
struct Place {
  explicit Place(StateOp state) : state(state) {
    if (state.getChannel())
      return;
    segment = state.getSegment();
    begin = *state.getOffset();
    end = begin + state.getCopies() * bytesOf(state.getType());
  }

  bool overlaps(const Place &other) const {
    if (!segment || !other.segment)
      return state == other.state;
    return segment == other.segment && begin < other.end && other.begin < end;
  }

  StateOp state;
  /// None for a channel's.
  std::optional<int64_t> segment;
  int64_t begin = 0, end = 0;
};
} // namespace

static Value copyBefore(Operation *user, Value source) {
  OpBuilder builder(user);
  Location location = user->getLoc();
  auto fusion = FusionOp::create(
      builder, location, source.getType(), source, 1, sizeOf(source), 1,
      builder.getArrayAttr(LevelAttr::get(user->getContext(), Level::Element)));
  Block *body = builder.createBlock(&fusion.getBodyRegion(), {},
                                    source.getType(), location);
  YieldOp::create(builder, location, body->getArguments());
  return fusion.getResult(0);
}

/// A collective works in its operand's memory. That is either a state that it
/// alone reads and that gets its result, or a value that nothing else needs.
static void isolateOperand(Operation *collective) {
  Value input = collective->getOperand(0), result = collective->getResult(0);
  auto read = input.getDefiningOp<ReadOp>();
  auto write =
      result.hasOneUse() ? dyn_cast<WriteOp>(*result.user_begin()) : WriteOp();
  if (input.hasOneUse() && (read ? write && write.getState() == read.getState()
                                 : !isView(input.getDefiningOp())))
    return;
  collective->setOperand(0, copyBefore(collective, input));
}

/// Whether `result` is computed from `operand`. A GPU is slow to store to an
/// address whose load is still under way.
static bool dependsOn(OpResult result, OpOperand &operand) {
  auto fusion = dyn_cast<FusionOp>(result.getOwner());
  if (!fusion)
    return true;
  SetVector<Value> reached;
  reached.insert(
      fusion.getBody()->getTerminator()->getOperand(result.getResultNumber()));
  for (size_t next = 0; next < reached.size(); ++next)
    if (Operation *op = reached[next].getDefiningOp())
      reached.insert_range(op->getOperands());
  return reached.contains(
      fusion.getBody()->getArgument(operand.getOperandNumber()));
}

namespace {
class Assigner {
public:
  Assigner(func::FuncOp function, StepEditor &editor, KernelLibrary &kernels)
      : function(function), editor(editor), kernels(kernels),
        defers(defersWeightGradients(function)) {
    for (Operation &op : function.front()) {
      if (auto read = dyn_cast<ReadOp>(op))
        reads.emplace_back(Place(editor.getState(read)), read);
      if (isa<FusionOp, WriteOp>(op) || isLibraryCall(&op))
        for (OpOperand &operand : op.getOpOperands())
          uses[stripViews(operand.get())].push_back(&operand);
    }
  }

  BufferAssignment run() {
    for (WriteOp write : function.getOps<WriteOp>()) {
      StateOp state = editor.getState(write);
      Value source = findFirstWriter(stripReshapes(write.getValue()));
      assignment
          .states[canWriteEarly(cast<OpResult>(source), state)
                      ? source
                      : copyBefore(write, stripReshapes(write.getValue()))] =
          state;
    }
    for (Operation &op : function.front())
      if (isa<FusionOp, LibraryOpInterface>(op))
        reuseOperands(&op);
    return std::move(assignment);
  }

private:
  /// What adds in place has the memory of the value that it starts from.
  static Value findFirstWriter(Value value) {
    while (Value earlier = getAddedTo(value))
      value = earlier;
    return value;
  }

  static Value getAddedTo(Value result) {
    if (Operation *op = result.getDefiningOp(); op->hasTrait<Collective>())
      return op->getOperand(0).getDefiningOp<ReadOp>() ? Value()
                                                       : op->getOperand(0);
    auto fusion = result.getDefiningOp<FusionOp>();
    std::optional<unsigned> target =
        fusion ? getScatterTarget(fusion) : std::nullopt;
    return target ? fusion.getInputs()[*target] : getAccumulator(result);
  }

  bool mayOverwrite(OpResult result, OpOperand &operand) {
    if (auto fusion = dyn_cast<FusionOp>(result.getOwner()))
      return kernels.get(fusion)->mayOverwrite.contains(
          {result.getResultNumber(), operand.getOperandNumber()});
    return cast<LibraryOpInterface>(result.getOwner()).getInPlaceOperand() ==
               &operand &&
           stripReshapes(operand.get()) == stripViews(operand.get());
  }

  /// Whether nothing needs the state's old value once `result` is computed.
  bool canWriteEarly(OpResult result, StateOp state) {
    // The last shards may reach past the state's end.
    if (isa<AllGatherOp>(result.getOwner()))
      return false;
    Place place(state);
    for (const auto &[other, old] : reads) {
      if (!place.overlaps(other))
        continue;
      for (OpOperand *use : uses.lookup(old))
        if (use->getOwner() == result.getOwner()
                ? other.state != state || !mayOverwrite(result, *use)
                : result.getOwner()->isBeforeInBlock(use->getOwner()))
          return false;
    }
    return true;
  }

  /// Whether it may be a weight's gradient, and run after later ops.
  bool mayWait(Operation *op) const {
    return defers && isLibraryCall(op) &&
           assignment.states.contains(op->getResult(0));
  }

  void reuseOperands(Operation *op) {
    if (Value total = getAddedTo(op->getResult(0))) {
      assignment.overwritten[op->getResult(0)] = total;
      return;
    }
    for (OpOperand &operand : op->getOpOperands()) {
      Value input = stripViews(operand.get());
      ArrayRef<OpOperand *> readers = uses[input];
      auto isHere = [&](OpOperand *use) { return use->getOwner() == op; };
      // The last use of a state's new value is its write, so those stay
      // untouched too.
      if (input.getDefiningOp<ReadOp>() || readers.empty() ||
          readers.back() != &operand || llvm::count_if(readers, isHere) > 1 ||
          (readers.size() > 1 && bytesOf(input) < kWorthWaitingFor) ||
          llvm::any_of(readers, [&](OpOperand *use) {
            return mayWait(use->getOwner());
          }))
        continue;
      for (OpResult result : op->getResults())
        if (!assignment.states.contains(result) &&
            mayOverwrite(result, operand) && dependsOn(result, operand) &&
            assignment.overwritten.try_emplace(result, input).second)
          break;
    }
  }

  func::FuncOp function;
  StepEditor &editor;
  KernelLibrary &kernels;
  bool defers;
  SmallVector<std::pair<Place, Value>> reads;
  /// In program order, and through views.
  DenseMap<Value, SmallVector<OpOperand *>> uses;
  BufferAssignment assignment;
};
} // namespace

BufferAssignment quipc::assignBuffers(func::FuncOp function, StepEditor &editor,
                                      KernelLibrary &kernels) {
  for (Operation &op : function.front())
    if (op.hasTrait<Collective>())
      isolateOperand(&op);
  return Assigner(function, editor, kernels).run();
}
