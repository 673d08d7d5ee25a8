//===- LowerAccumulation.cpp - Totals over micro-batches and ranks --------===//

#include "quipc/Passes.h"
#include "quipc/Sharding/Shards.h"
#include "quipc/Support/Names.h"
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
  bool repeats = StepEditor::getMicroBatches(function) > 1,
       continues = kContinues.has(function);
  llvm::MapVector<StateOp, ReduceKind> totals;
  DenseSet<StateOp> scattered;
  for (WriteOp write : function.getOps<WriteOp>()) {
    std::optional<ReduceKind> kind = write.getCombine();
    if (!kind)
      continue;
    write.removeCombineAttr();
    StateOp state = editor.getState(write);
    StateOp total = state.getSlab()
                        ? editor.symbols.lookup<StateOp>(*state.getSlab())
                        : state;
    totals[total] = *kind;
    if (state.getWhole())
      scattered.insert(total);
    if (repeats || continues)
      addToTotal(write, *kind, state);
  }
  if (repeats && !continues && !totals.empty()) {
    Inserter b = Inserter::atEnd(editor.prependFunction(function, "reset"));
    for (auto [state, kind] : totals)
      b.write(state, b.identity(kind, state.getType().getShape(),
                                state.getType().getElementType()));
  }
  // The function that continues these sums reduces them.
  totals.remove_if([&](const auto &total) {
    return scattered.contains(total.first) ||
           (kContinuedBy.has(function) && total.second == ReduceKind::Sum);
  });
  if (editor.getRanks() > 1 && !totals.empty()) {
    Inserter b = Inserter::atEnd(editor.followFunction(function, "all_reduce"));
    for (auto [state, kind] : totals) {
      if (std::optional<StringRef> gradient = state.getSumsInto())
        b.write(editor.symbols.lookup<StateOp>(*gradient),
                scatterSum(b, b.read(state), editor.getRanks()));
      else
        b.write(state, b.create<AllReduceOp>(kind, b.read(state)));
    }
  }
}

/// Gives all ranks the first one's buffers after `function`, as DDP does before
/// the next forward pass.
static void shareFirstRanksBuffers(func::FuncOp function, StepEditor &editor) {
  // One all-reduce for each type, to which the other ranks add zeros.
  llvm::MapVector<Type, SmallVector<StateOp>> byType;
  Builder types(function);
  for (StateOp copy : editor.getStates(Role::Internal)) {
    Type element = copy.getType().getElementType();
    if (!isa<FloatType>(element))
      element = types.getI64Type();
    if (copy.getCommitsTo())
      byType[isHalf(element) ? types.getF32Type() : element].push_back(copy);
  }
  if (byType.empty())
    return;

  // Each goes right after `function`, so they run in the opposite order.
  Inserter take =
      Inserter::atEnd(editor.followFunction(function, "take_buffers"));
  Inserter reduce =
      Inserter::atEnd(editor.followFunction(function, "reduce_buffers"));
  Inserter offer =
      Inserter::atEnd(editor.followFunction(function, "offer_buffers"));
  Value isFirst = offer.compare(Comparison::Eq, editor.readRank(offer), 0.0);
  for (auto &[element, copies] : byType) {
    int64_t size = 0;
    for (StateOp copy : copies)
      size += copy.getType().getNumElements();
    StateOp slab = editor.addState(Role::Internal, "buffers",
                                   RankedTensorType::get({size}, element));
    reduce.write(
        slab, reduce.create<AllReduceOp>(ReduceKind::Sum, reduce.read(slab)));
    int64_t start = 0;
    for (StateOp copy : copies) {
      StateOp part = editor.addState(Role::Internal, copy.getDisplayName(),
                                     copy.getType().clone(element));
      part.setSlab(slab.getSymName());
      part.setStart(
          std::exchange(start, start + copy.getType().getNumElements()));
      offer.write(
          part,
          offer.select(isFirst, offer.convert(offer.read(copy), element), 0.0));
      take.write(
          copy, take.convert(take.read(part), copy.getType().getElementType()));
    }
  }
}

namespace {
struct LowerAccumulationPass
    : quipc::impl::LowerAccumulationPassBase<LowerAccumulationPass> {
  void runOnOperation() override {
    StepEditor editor(getOperation());
    // For the unsplit batch, all ranks compute the same buffers anyway.
    if (editor.getRanks() > 1 && kAccumulate.has(getOperation()))
      for (func::FuncOp function : editor.getLossFunctions())
        if (dropVariant(function.getName()) == kTrainFunction &&
            !kContinuedBy.has(function))
          shareFirstRanksBuffers(function, editor);
    for (func::FuncOp function :
         llvm::to_vector(getOperation().getOps<func::FuncOp>()))
      lowerAccumulation(function, editor);
  }
};
} // namespace
