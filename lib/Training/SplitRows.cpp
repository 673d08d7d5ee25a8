//===- SplitRows.cpp - Shrinks a batch's function to one part's -----------===//

#include "SplitRows.h"
#include "quipc/Support/Conditions.h"

#include <numeric>

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;
using Kind = BatchDependence::Kind;

Division::Division(func::FuncOp function, StepEditor &editor)
    : microBatches(StepEditor::getMicroBatches(function)),
      ranks(editor.getRanks()), rankRows(microBatches) {
  if (RowsAttr rows = kUnsplitRows.get(function)) {
    int64_t together = std::gcd(rows.getRank(), rows.getMicroBatch());
    rankRows = rows.getRank() / together;
    partRows = rows.getMicroBatch() / together;
  }
}

static RankedTensorType shrink(RankedTensorType type, int64_t dim,
                               const Division &division) {
  Shape shape(type.getShape());
  shape[dim] = shape[dim] / division.countRows() * division.partRows;
  return type.clone(shape);
}

RankedTensorType quipc::getPartOfInput(StateOp input,
                                       const Division &division) {
  return shrink(input.getType(), 0, division);
}

DenseSet<Operation *> quipc::findLiveOps(func::FuncOp function) {
  DenseSet<Operation *> live;
  for (Operation &op : llvm::reverse(function.front()))
    if (op.getNumResults() == 0 || live.contains(&op) || checksCondition(op))
      for (Value operand : op.getOperands())
        live.insert(operand.getDefiningOp());
  return live;
}

namespace {
class RowSplitter {
public:
  RowSplitter(const BatchAnalysis &batch, const Division &division,
              StepEditor &editor)
      : batch(batch), division(division), editor(editor) {}

  void run(func::FuncOp function) {
    for (CustomGradientOp op : function.getOps<CustomGradientOp>())
      for (Value argument : op.getBody()->getArguments())
        if (batch.get(argument).kind == Kind::Rows)
          shrinkValue(argument, batch.get(argument).stride);
    for (const auto &[op, strides] : batch.operandStrides) {
      for (auto [number, stride] : llvm::enumerate(strides))
        if (stride)
          op->setOperand(number, getPart(op->getOperand(number), *stride));
      Value result = op->getResult(0);
      if (batch.get(result).kind == Kind::Rows)
        shrinkResult(op, batch.get(result).stride);
      if (auto custom = dyn_cast<CustomGradientOp>(op))
        finishBackward(custom, strides);
      else if (std::optional<ReduceKind> kind = batch.getReduction(result))
        op->setOperand(
            strides.size() - 1,
            hideFiller(op, op->getOperands().back(), *strides.back(), *kind));
    }
    reconcileDraws(function);
  }

private:
  RowPlace locate(Value whole, int64_t stride) const {
    return *RowPlace::find(whole, stride, batch.rows);
  }

  void shrinkValue(Value value, int64_t stride) const {
    value.setType(shrink(typeOf(value), locate(value, stride).dim, division));
  }

  void shrinkResult(Operation *op, int64_t stride) const {
    Value result = op->getResult(0);
    RowPlace place = locate(result, stride);
    shrinkValue(result, stride);
    if (auto constant = dyn_cast<ConstantOp>(op))
      constant.setValueAttr(cast<DenseElementsAttr>(constant.getValue())
                                .resizeSplat(typeOf(result)));
    auto slice = dyn_cast<SliceOp>(op);
    if (!slice || slice.getDim() != place.dim)
      return;
    int64_t row = place.inner * slice.getStep(), run = row * batch.rows;
    slice.setStart(slice.getStart() / run * row * division.partRows +
                   slice.getStart() % run);
  }

  /// This part's rows of `value`.
  Value getPart(Value value, int64_t stride) {
    if (batch.get(value).kind == Kind::Rows)
      return value;
    if (Value known = parts.lookup({value, stride}))
      return known;
    Value part = buildPart(value, stride);
    parts[{value, stride}] = part;
    return part;
  }

  /// Of a value that is whole, such as zeros or a mask of the batch's size.
  Value buildPart(Value whole, int64_t stride) {
    Operation *op = whole.getDefiningOp();
    if (auto argument = dyn_cast<BlockArgument>(whole))
      return buildPartOfArgument(argument, stride);
    // A check of whole indices may need no code at all.
    std::optional<PerOperand> strides =
        batch.getReduction(whole) || isa<CheckIndexOp>(op)
            ? std::nullopt
            : findOperandStrides(op, stride, batch.rows);
    if (!strides)
      return pickRows(op->getNextNode(), whole, stride);

    Operation *part = OpBuilder(op->getNextNode()).clone(*op);
    for (auto [number, own] : llvm::enumerate(*strides))
      if (own)
        part->setOperand(number, getPart(op->getOperand(number), *own));
    shrinkResult(part, stride);
    if (isa<DropoutOp>(op))
      draws[op].emplace_back(part, stride);
    return part->getResult(0);
  }

  Value buildPartOfArgument(BlockArgument whole, int64_t stride) {
    Block *body = whole.getOwner();
    if (whole.getArgNumber() == 0)
      return pickRows(&body->front(), whole, stride);
    auto custom = cast<CustomGradientOp>(body->getParentOp());
    Value saved = getPart(custom.getSaved()[whole.getArgNumber() - 1], stride);
    custom.getSavedMutable().append(saved);
    return body->addArgument(saved.getType(), whole.getLoc());
  }

  /// The number of each of the part's rows on its rank, as [1, rows, 1].
  Value numberRows(Inserter &b) {
    return b.add(b.iota({1, division.partRows, 1}),
                 b.mul(editor.readMicroBatchIndex(b),
                       static_cast<double>(division.partRows)));
  }

  Value pickRows(Operation *before, Value whole, int64_t stride) {
    Inserter b(before);
    b.location = whole.getLoc();
    int64_t runs = sizeOf(whole) / stride / batch.rows;
    Value first =
        b.mul(editor.readRank(b), static_cast<double>(division.rankRows));
    Value rows = b.broadcast(b.add(numberRows(b), first),
                             {runs, division.partRows, stride});
    return b.reshape(
        b.gather(b.reshape(whole, {runs, batch.rows, stride}), rows, 1),
        shrink(typeOf(whole), locate(whole, stride).dim, division).getShape());
  }

  /// Leaves a reduction of this kind only the rows that count.
  Value hideFiller(Operation *before, Value part, int64_t stride,
                   ReduceKind kind) {
    if (!division.hasFiller())
      return part;
    Inserter b(before);
    int64_t runs = sizeOf(part) / stride / division.partRows;
    Value counts =
        b.broadcast(b.compare(Comparison::Lt, numberRows(b),
                              static_cast<double>(division.rankRows)),
                    {runs, division.partRows, stride});
    return b.select(
        b.reshape(counts, shapeOf(part)), part,
        b.identity(kind == ReduceKind::Mean ? ReduceKind::Sum : kind,
                   shapeOf(part), elementOf(part)));
  }

  /// The ops of its body have come first.
  void finishBackward(CustomGradientOp op, const PerOperand &strides) {
    Operation *yield = op.getBody()->getTerminator();
    for (OpOperand &gradient : yield->getOpOperands())
      if (std::optional<int64_t> stride =
              strides[1 + gradient.getOperandNumber()])
        gradient.set(hideFiller(yield, getPart(gradient.get(), *stride),
                                *stride, ReduceKind::Sum));
  }

  /// A part draws the random numbers for its own rows, unless something else
  /// sees them too.
  void reconcileDraws(func::FuncOp function) {
    for (bool hasChanged = !draws.empty(); std::exchange(hasChanged, false);) {
      DenseSet<Operation *> live = findLiveOps(function);
      for (auto &[whole, own] : draws) {
        if (own.size() + live.contains(whole) < 2)
          continue;
        for (auto [part, stride] : std::exchange(own, {}))
          part->getResult(0).replaceAllUsesWith(
              pickRows(whole->getNextNode(), whole->getResult(0), stride));
        hasChanged = true;
      }
    }
  }

  const BatchAnalysis &batch;
  const Division &division;
  StepEditor &editor;
  DenseMap<std::pair<Value, int64_t>, Value> parts;
  /// For each whole draw, the parts that were made of it, with their strides.
  llvm::MapVector<Operation *, SmallVector<std::pair<Operation *, int64_t>, 1>>
      draws;
};
} // namespace

void quipc::splitRows(func::FuncOp function, const BatchAnalysis &batch,
                      const Division &division, StepEditor &editor) {
  RowSplitter(batch, division, editor).run(function);
}
