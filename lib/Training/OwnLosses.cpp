//===- OwnLosses.cpp - Sums and averages of the parts' own losses ---------===//

#include "OwnLosses.h"
#include "Totals.h"
#include "quipc/Analysis/Indexing.h"
#include "quipc/Support/Annotations.h"
#include "quipc/Support/Parts.h"
#include "quipc/Support/Stages.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

/// The divisions by one number that is counted from the inputs alone.
static SmallVector<DivOp> findRatios(func::FuncOp function,
                                     StepEditor &editor) {
  enum Source : uint8_t { Constants, Inputs, Count, Model };
  DenseMap<Value, Source> sources;
  SmallVector<DivOp> ratios;
  for (Operation &op : function.front()) {
    Source source =
        isa<MatmulOp, ConvolutionOp, AttentionOp>(op) ? Model : Constants;
    if (auto read = dyn_cast<ReadOp>(op)) {
      Role role = editor.getState(read).getRole();
      if (role != Role::Frozen)
        source = role == Role::Input ? Inputs : Model;
    }
    for (Value operand : op.getOperands())
      source = std::max(source, sources.lookup(operand));
    for (Value result : op.getResults())
      sources[result] = isa<ReduceOp>(op) && source == Inputs ? Count : source;
    if (auto ratio = dyn_cast<DivOp>(op);
        ratio && isFloat(ratio) && sources.lookup(ratio.getRhs()) == Count &&
        sizeOf(stripViews(ratio.getRhs())) == 1)
      ratios.push_back(ratio);
  }
  return ratios;
}

static void excuseEmptyParts(func::FuncOp function, int64_t unrolled,
                             StepEditor &editor) {
  // Unrolled parts have run the same lines. A part of one row may have more
  // such ratios than the others, so they are matched by line and then by turn.
  llvm::MapVector<Location, SmallVector<DivOp>> lines;
  for (DivOp ratio : findRatios(function, editor))
    lines[ratio.getLoc()].push_back(ratio);
  SmallVector<std::pair<DivOp, StateOp>> excused;
  Counters counters(function, editor);
  for (ArrayRef<DivOp> ratios : llvm::make_second_range(lines)) {
    int64_t turns = std::ssize(ratios) / unrolled;
    if (turns * unrolled != std::ssize(ratios))
      continue;
    for (int64_t turn : llvm::seq(turns)) {
      Inserter b = Inserter::atEnd(function);
      Value largest;
      for (int64_t part : llvm::seq(unrolled)) {
        Value count = stripViews(ratios[part * turns + turn]->getOperand(1));
        count = b.unary<AbsOp>(b.reshape(count, {}));
        largest = largest ? b.binary<MaxOp>(largest, count) : count;
      }
      StateOp state = counters.count(largest, ReduceKind::Max, 1);
      for (int64_t part : llvm::seq(unrolled))
        excused.emplace_back(ratios[part * turns + turn], state);
    }
  }
  for (auto [ratio, state] : excused) {
    Inserter b(ratio);
    Value count = ratio.getRhs();
    ratio.getRhsMutable().assign(
        b.select(b.compare(Comparison::Eq, count, 0.0),
                 b.convert(b.read(state), elementOf(count)), count));
  }
}

void quipc::combineOwnLosses(func::FuncOp function, bool averages,
                             StepEditor &editor) {
  int64_t unrolled = getCount(function, kUnrolledAttr, 1),
          parts = Division(function, editor).countParts() * unrolled;
  if (parts == 1)
    return;
  excuseEmptyParts(function, unrolled, editor);
  for (WriteOp write : editor.getReportWrites(function)) {
    write.setCombine(ReduceKind::Sum);
    if (averages)
      write.getValueMutable().assign(
          Inserter(write).div(write.getValue(), static_cast<double>(parts)));
  }
}

void quipc::shareFirstRanksBuffers(func::FuncOp function, StepEditor &editor) {
  // One all-reduce for each type, to which the other ranks add zeros.
  llvm::MapVector<Type, SmallVector<StateOp>> byType;
  Builder types(function);
  for (WriteOp write : function.getOps<WriteOp>()) {
    StateOp copy = editor.getState(write);
    Type element = copy.getType().getElementType();
    if (!isa<FloatType>(element))
      element = types.getI64Type();
    if (copy->hasAttr(kCommitsToAttr))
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
  Value isFirst = offer.compare(Comparison::Eq, readRank(offer, editor), 0.0);
  for (auto &[element, copies] : byType) {
    int64_t size = 0;
    for (StateOp copy : copies)
      size += copy.getType().getNumElements();
    StateOp slab = editor.addState(Role::Internal, "buffers",
                                   RankedTensorType::get({size}, element));
    AllReduceOp::create(reduce.builder, reduce.location, ReduceKind::Sum,
                        slab.getSymName());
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
