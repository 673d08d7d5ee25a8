//===- PaddedHead.cpp - Logits in whole vectors ---------------------------===//
//
// The new columns may come to hold NaN, and so may their gradients. A select
// stands wherever they would mix with the others, in either pass.
//
//===----------------------------------------------------------------------===//

#include "PaddedHead.h"
#include "RowChunks.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

namespace {
class Padder {
public:
  Padder(MatmulOp product, int64_t width)
      : b(product), classes(getWidth(product)), width(width) {
    Value addend = product.getAddend();
    padded[product] = hide(
        b.matmul(product.getLhs(), padWeights(product.getRhs(), 1),
                 addend ? padOperand(addend) : Value(), elementOf(product)),
        0.0);
  }

  /// Takes the ops in their order.
  void visit(Operation *op) {
    if (llvm::none_of(op->getOperands(),
                      [&](Value value) { return padded.contains(value); }))
      return;
    b.builder.setInsertionPoint(op);
    b.location = op->getLoc();
    if (Value result = widen(op)) {
      padded[op->getResult(0)] = result;
      return;
    }
    for (OpOperand &operand : op->getOpOperands())
      if (Value wide = padded.lookup(operand.get()))
        operand.set(prepareFor(operand, wide));
  }

private:
  Shape widenShape(Value value) const {
    Shape shape(shapeOf(value));
    shape.back() = width;
    return shape;
  }

  /// Sets the new columns to `filling`.
  Value hide(Value wide, TensorBuilder::Operand filling) {
    Value isOld = b.compare(Comparison::Lt, b.iota({width}),
                            static_cast<double>(classes));
    return b.select(b.broadcast(isOld, shapeOf(wide)), wide, filling);
  }

  /// Before a cast, so that the chunks' gradients still add up in the weight's
  /// own type.
  Value padWeights(Value weights, int64_t dim) {
    if (auto transpose = weights.getDefiningOp<TransposeOp>())
      return b.transposeMatrix(padWeights(transpose.getInput(), 1 - dim));
    if (auto cast = weights.getDefiningOp<ConvertOp>())
      return b.convert(padWeights(cast.getInput(), dim), elementOf(weights));
    return b.pad(weights, dim, 0, width - classes);
  }

  Value padOperand(Value value) {
    if (Value known = padded.lookup(value))
      return known;
    if (std::optional<double> number = matchNumber(value);
        number && isFloat(value))
      return b.constant(widenShape(value), elementOf(value), *number);
    auto broadcast = value.getDefiningOp<BroadcastOp>();
    if (!broadcast)
      return b.pad(value, rankOf(value) - 1, 0, width - classes);
    if (getWidth(broadcast.getInput()) == classes)
      return b.broadcast(padOperand(broadcast.getInput()), widenShape(value));
    return hide(b.broadcast(broadcast.getInput(), widenShape(value)), 0.0);
  }

  /// Null unless `op` keeps each column in its place.
  Value widen(Operation *op) {
    bool mixesColumns = isa<SoftmaxOp, LogSoftmaxOp>(op);
    if (!mixesColumns && !rearrangesRows(op) &&
        !op->hasTrait<OpTrait::Elementwise>())
      return {};
    SmallVector<Value> operands = llvm::map_to_vector(
        op->getOperands(), [&](Value value) { return padOperand(value); });
    if (mixesColumns)
      operands.front() = hide(operands.front(), -INFINITY);
    Operation *clone = b.builder.clone(*op);
    clone->setOperands(operands);
    Value result = clone->getResult(0);
    result.setType(typeOf(result).clone(widenShape(result)));
    return mixesColumns ? hide(result, 0.0) : result;
  }

  /// What gives the operand's op the result that it had.
  Value prepareFor(OpOperand &operand, Value wide) {
    Operation *op = operand.getOwner();
    if (isa<CrossEntropyOp>(op))
      return hide(wide, -INFINITY);
    if (isa<GatherOp>(op) && worksByRow(op) && operand.getOperandNumber() == 0)
      return wide;
    if (auto reduce = dyn_cast<ReduceOp>(op);
        reduce && getWidth(reduce) == 1 && reduce.getKind() != ReduceKind::Mean)
      return hide(wide,
                  b.identity(reduce.getKind(), shapeOf(wide), elementOf(wide)));
    return b.slice(wide, rankOf(wide) - 1, 0, classes);
  }

  Inserter b;
  int64_t classes, width;
  DenseMap<Value, Value> padded;
};
} // namespace

void quipc::padHead(MatmulOp product, int64_t width) {
  Padder padder(product, width);
  for (Operation *op = product->getNextNode(); op; op = op->getNextNode())
    padder.visit(op);
}
