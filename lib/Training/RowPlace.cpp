//===- RowPlace.cpp - Where a tensor has a batch's rows -------------------===//

#include "RowPlace.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;
using Dims = std::optional<PerOperand>;

static int64_t countAfter(Value value, int64_t dim) {
  return ShapedType::getNumElements(shapeOf(value).drop_front(dim + 1));
}

std::optional<RowPlace> RowPlace::find(Value value, int64_t stride,
                                       int64_t rows) {
  for (int64_t dim : llvm::seq(rankOf(value))) {
    int64_t after = countAfter(value, dim), size = shapeOf(value)[dim];
    // A single row would fit at the end of the dimension before its own too.
    if (stride % after == 0 && size % (stride / after * rows) == 0 &&
        (rows > 1 || stride > after || size == 1))
      return RowPlace{dim, stride / after};
  }
  return std::nullopt;
}

int64_t RowPlace::getStride(Value value) const {
  return inner * countAfter(value, dim);
}

/// Along the rows' own dimension, a concatenation may join whole runs through
/// them, and a slice may take such runs, or the same positions of each row.
static std::optional<int64_t> findInnerOfRuns(Operation *op, RowPlace place,
                                              int64_t rows) {
  auto slice = dyn_cast<SliceOp>(op);
  if (!slice && !isa<ConcatOp>(op))
    return std::nullopt;
  int64_t inner = place.inner * (slice ? slice.getStep() : 1),
          run = inner * rows;
  if (slice && slice.getStart() % run >= slice.getStep())
    return std::nullopt;
  for (Value operand : op->getOperands())
    if (shapeOf(operand)[place.dim] % run != 0)
      return std::nullopt;
  return inner;
}

Dims quipc::findOperandStrides(Operation *op, int64_t stride, int64_t rows) {
  std::optional<RowPlace> place =
      RowPlace::find(op->getResult(0), stride, rows);
  if (!place)
    return std::nullopt;
  if (isa<ReshapeOp>(op))
    return RowPlace::find(op->getOperand(0), stride, rows)
               ? Dims(PerOperand{stride})
               : std::nullopt;

  std::optional<int64_t> inner = place->inner;
  Dims entries = getDimensionRule(op).findKept(place->dim);
  if (!entries) {
    inner = findInnerOfRuns(op, *place, rows);
    entries.emplace(op->getNumOperands(), place->dim);
  }
  if (!inner)
    return std::nullopt;
  for (auto [entry, operand] : llvm::zip_equal(*entries, op->getOperands()))
    if (entry)
      entry = RowPlace{*entry, *inner}.getStride(operand);
  return entries;
}
