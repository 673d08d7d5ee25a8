//===- LabelledRows.cpp - A head's rows, labelled ones first --------------===//

#include "LabelledRows.h"
#include "dialects/Quip/GroupedOps.h"
#include "quipc/Analysis/Indexing.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

/// Chunks share their kernels if their counts lie a vector apart.
static constexpr int64_t kCountSpacing = 16;

/// The rows in which a select takes this operand, if it is a select's.
static LabelledRows::Mask findTakingRows(OpOperand &use) {
  auto select = dyn_cast<SelectOp>(use.getOwner());
  if (!select || use == select.getConditionMutable())
    return {};
  LabelledRows::Mask mask = {stripReshapes(select.getCondition()),
                             use == select.getOnFalseMutable()};
  for (XorOp negation; (negation = mask.condition.getDefiningOp<XorOp>()) &&
                       matchNumber(negation.getRhs()).value_or(0) != 0;)
    mask = {stripReshapes(negation.getLhs()), !mask.isNegated};
  return mask;
}

LabelledRows::Mask
LabelledRows::findMask(ValueRange values,
                       function_ref<bool(Operation *)> isCovered) {
  SmallVector<Mask> candidates;
  auto hidesAll = [&](Mask hiding) {
    SetVector<Value> reached(llvm::from_range, values);
    bool isHidden = true;
    for (size_t next = 0; next < reached.size(); ++next) {
      for (OpOperand &use : reached[next].getUses()) {
        Operation *user = use.getOwner();
        Mask own = findTakingRows(use);
        if (isCovered(user) || (own && own == hiding))
          continue;
        if (own && !llvm::is_contained(candidates, own))
          candidates.push_back(own);
        if (isa<ReshapeOp>(user) || user->hasTrait<OpTrait::Elementwise>())
          reached.insert(user->getResult(0));
        else
          isHidden = false;
      }
    }
    return isHidden;
  };
  // Without a mask the walk meets every select, the nearest first.
  hidesAll({});
  auto *found = llvm::find_if(candidates, hidesAll);
  return found == candidates.end() ? Mask() : *found;
}

LabelledRows::LabelledRows(Inserter &b, Mask given, int64_t rowsPerChunk)
    : b(b), rowsPerChunk(rowsPerChunk) {
  constexpr int64_t kGroups = 2;
  int64_t rows = sizeOf(given.condition);
  Type i64 = b.builder.getI64Type();
  Value mask = b.reshape(given.condition, {rows, 1});
  if (given.isNegated)
    mask = b.logicalNot(mask);
  Value table =
      b.create<SortRowsOp>(b.convert(b.logicalNot(mask), i64), kGroups);
  auto read = [&](int64_t start, int64_t size) {
    return b.convert(b.reshape(b.slice(table, 0, start, size), {size, 1}), i64);
  };
  Value order = read(kGroups + 1, rows);
  forwards = {order, b.gather(mask, order, 0)};
  backwards = {read(kGroups + 1 + rows, rows), mask};

  // A sum over granules, which unlike a formula is computed for all chunks at
  // once. A granule beyond its chunk does no harm.
  Shape granules = {llvm::divideCeilSigned(rows, rowsPerChunk), kCountSpacing,
                    rowsPerChunk / kCountGranule + 2};
  Value firstRows =
      b.add(b.mul(b.iota(granules, 0), static_cast<double>(rowsPerChunk)),
            b.mul(b.iota(granules, 2), double{kCountGranule}));
  Value isLive = b.compare(Comparison::Lt, firstRows, read(1, 1));
  counts = b.reduceRows(ReduceKind::Sum,
                        b.mul(b.convert(isLive, i64), double{kCountGranule}));
  counts = b.reshape(counts, {sizeOf(counts)});
}

static Value pickRows(TensorBuilder &b, Value matrix, Value sources,
                      Value matters) {
  return b.select(
      matters, b.gather(matrix, b.broadcast(sources, shapeOf(matrix)), 0), 0.0);
}

/// The gradient moves back by a gather too, where autodiff would scatter.
Value LabelledRows::move(Value matrix, Move there, Move back) {
  if (!isFloat(matrix))
    return b.gather(matrix, b.broadcast(there.sources, shapeOf(matrix)), 0);
  auto op = CustomGradientOp::create(
      b.builder, b.location, matrix.getType(),
      pickRows(b, matrix, there.sources, there.matters), matrix,
      ValueRange{back.sources, back.matters});
  OpBuilder::InsertionGuard guard(b.builder);
  Block *body = b.builder.createBlock(&op.getBodyRegion());
  for (Value value : {matrix, back.sources, back.matters})
    body->addArgument(value.getType(), b.location);
  YieldOp::create(b.builder, b.location,
                  pickRows(b, body->getArgument(0), body->getArgument(1),
                           body->getArgument(2)));
  return op;
}

Value LabelledRows::moveToFront(Value matrix) {
  auto broadcast = matrix.getDefiningOp<BroadcastOp>();
  bool hasEqualRows = matchNumber(matrix) ||
                      (broadcast && shapeOf(broadcast.getInput())[0] == 1);
  return hasEqualRows ? matrix : move(matrix, forwards, backwards);
}

Value LabelledRows::moveBack(Value matrix) {
  return move(matrix, backwards, forwards);
}

Value LabelledRows::multiply(MatmulOp product, Value lhs, int64_t first) {
  Value count = b.slice(counts, 0, first / rowsPerChunk * kCountSpacing, 1),
        weights = product.getRhs();
  auto transpose = weights.getDefiningOp<TransposeOp>();
  Value logits =
      b.create<GroupedMatmulOp>(lhs, transpose ? transpose.getInput() : weights,
                                count, static_cast<bool>(transpose));
  ArrayRef<int64_t> shape = shapeOf(logits);
  if (!product.getAddend())
    return b.create<LiveRowsOp>(logits.getType(), logits,
                                b.broadcast(count, shape));
  // A bias's gradient sums over all rows, so each must have a meaning.
  Value bias = product.getAddend().getDefiningOp<BroadcastOp>().getInput();
  return b.select(b.compare(Comparison::Lt, b.iota({shape[0], 1}), count),
                  b.add(logits, bias), 0.0);
}
