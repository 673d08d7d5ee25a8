//===- RowChunks.cpp - Builds row-wise ops for some of their rows ---------===//

#include "RowChunks.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

bool quipc::rearrangesRows(Operation *op) {
  int64_t last = rankOf(op->getOperand(0)) - 1;
  return TypeSwitch<Operation *, bool>(op)
      .Case([](ReshapeOp reshape) {
        return getWidth(reshape.getInput()) == getWidth(reshape);
      })
      .Case([&](SliceOp slice) { return slice.getDim() != last; })
      .Case([&](TransposeOp transpose) {
        return transpose.getPermutation().back() == last;
      })
      .Default(false);
}

bool quipc::worksByRow(Operation *op) {
  if (isa<SoftmaxOp, LogSoftmaxOp, NormalizeOp>(op) ||
      op->hasTrait<OpTrait::Elementwise>())
    return true;
  Value input = op->getOperand(0);
  if (auto gather = dyn_cast<GatherOp>(op))
    return gather.getDim() == rankOf(input) - 1;
  auto slice = dyn_cast<SliceOp>(op);
  return (isa<ReduceOp, BroadcastOp>(op) ||
          (slice && slice.getDim() == rankOf(input) - 1)) &&
         shapeOf(input).drop_back() == shapeOf(op->getResult(0)).drop_back();
}

bool quipc::isBias(Value value) {
  auto broadcast = value.getDefiningOp<BroadcastOp>();
  return broadcast && getRows(broadcast.getInput()) == 1;
}

Value ChunkBuilder::buildEnd(Operation *op) {
  auto loss = dyn_cast<CrossEntropyOp>(op);
  if (!loss)
    return compute(op, {});
  Value logits = get(loss.getLogits(), {});
  b.location = op->getLoc();
  Value labels = b.reshape(
      take(b.reshape(loss.getLabels(), {sizeOf(loss), 1}), {}), {count});
  return b.reshape(b.create<CrossEntropyOp>(
                       typeOf(labels).clone(elementOf(logits)), logits, labels),
                   {count, 1});
}

Value ChunkBuilder::get(Value value, const Views &views) {
  Operation *op = value.getDefiningOp();
  if (!ops.contains(op))
    return isBias(value) && !labelled ? repeatRow(value) : take(value, views);
  Value &known = chunks[{op, views}];
  if (!known)
    known = compute(op, views);
  return known;
}

Value ChunkBuilder::take(Value value, const Views &views) {
  Value &matrix = taken[{value.getAsOpaquePointer(), views}];
  if (!matrix) {
    matrix = rearrange(value, views);
    if (labelled)
      matrix = labelled->moveToFront(matrix);
  }
  return b.slice(matrix, 0, first, count);
}

Value ChunkBuilder::rearrange(Value value, const Views &views) {
  int64_t width = getWidth(value);
  for (Operation *view : llvm::reverse(views)) {
    Shape shape(shapeOf(view->getResult(0)));
    shape.back() = width;
    value = isa<ReshapeOp>(view) ? b.reshape(value, shape)
                                 : b.applyView(view, value);
  }
  return b.reshape(value, {getRows(value), width});
}

Value ChunkBuilder::compute(Operation *op, Views views) {
  if (rearrangesRows(op)) {
    // Rows are counted alike in any shape.
    if (!views.empty() || !isa<ReshapeOp>(op))
      views.push_back(op);
    return get(op->getOperand(0), views);
  }
  b.location = op->getLoc();
  if (auto product = dyn_cast<MatmulOp>(op); product && labelled)
    return labelled->multiply(product, take(product.getLhs(), views), first);
  SmallVector<Value> operands;
  for (OpOperand &operand : op->getOpOperands()) {
    b.location = op->getLoc();
    bool isWeight = isa<MatmulOp>(op) && operand.getOperandNumber() == 1;
    operands.push_back(isWeight ? operand.get() : get(operand.get(), views));
  }
  b.location = op->getLoc();
  Value result = op->getResult(0);
  if (auto reduce = dyn_cast<ReduceOp>(op))
    return b.reduceRows(reduce.getKind(), operands[0]);
  if (auto slice = dyn_cast<SliceOp>(op))
    return b.slice(operands[0], 1, slice.getStart(), getWidth(result),
                   slice.getStep());
  if (isa<GatherOp>(op))
    return b.gather(operands[0], operands[1], 1);
  Operation *clone = b.builder.clone(*op);
  clone->setOperands(operands);
  clone->getResult(0).setType(typeOf(result).clone({count, getWidth(result)}));
  return clone->getResult(0);
}

/// A bias stays one row, so that its gradient is summed chunk by chunk.
Value ChunkBuilder::repeatRow(Value bias) {
  Value row = bias.getDefiningOp()->getOperand(0);
  return b.broadcast(b.reshape(row, {1, getWidth(row)}),
                     {count, getWidth(bias)});
}
