//===- Dimensions.cpp - The dimensions that an op runs along --------------===//

#include "Dimensions.h"
#include "dialects/Quip/QuantOps.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;
using Dims = std::optional<PerOperand>;

static constexpr std::nullopt_t kWhole = std::nullopt;

static Dims findAttentionDims(AttentionOp op, int64_t dim) {
  bool isOverHeads =
      dim == 2 && shapeOf(op.getQuery())[2] == shapeOf(op.getKey())[2];
  if (dim != 0 && !isOverHeads)
    return std::nullopt;
  PerOperand dims(3, dim);
  if (op.getMask())
    dims.emplace_back(isOverHeads ? 1 : 0);
  return dims;
}

Dims quipc::findOperandDims(Operation *op, int64_t dim) {
  int64_t last = rankOf(op->getResult(0)) - 1;
  auto sameIf = [&](bool holds) {
    return holds ? Dims(PerOperand(op->getNumOperands(), dim)) : std::nullopt;
  };
  if (op->hasTrait<OpTrait::Elementwise>())
    return sameIf(true);
  return TypeSwitch<Operation *, Dims>(op)
      .Case<ConstantOp, DropoutOp, CheckIndexOp, CrossEntropyOp>(
          [&](auto) { return sameIf(true); })
      .Case([&](BroadcastOp broadcast) {
        return shapeOf(broadcast.getInput())[dim] == shapeOf(broadcast)[dim]
                   ? PerOperand{dim}
                   : PerOperand{kWhole};
      })
      .Case([&](TransposeOp transpose) {
        return PerOperand{transpose.getPermutation()[dim]};
      })
      .Case<SliceOp, ConcatOp, ScatterAddOp>(
          [&](auto along) { return sameIf(along.getDim() != dim); })
      .Case([&](GatherOp gather) {
        return gather.getDim() == dim ? PerOperand{kWhole, dim}
                                      : PerOperand{dim, dim};
      })
      .Case([&](ReduceOp reduce) {
        return sameIf(!llvm::is_contained(reduce.getDims(), dim));
      })
      .Case<SoftmaxOp, LogSoftmaxOp, NormalizeOp, CumsumOp, HadamardOp>(
          [&](auto) { return sameIf(dim != last); })
      .Case([&](MatmulOp) {
        PerOperand dims(op->getNumOperands(), dim);
        if (dim >= last - 1)
          dims[dim == last ? 0 : 1] = kWhole;
        return dims;
      })
      .Case([&](ConvolutionOp convolution) -> Dims {
        if (dim != 0 || convolution.getKind() == ConvolutionKind::Filter)
          return std::nullopt;
        return convolution.getKind() == ConvolutionKind::Output
                   ? PerOperand{0, kWhole}
                   : PerOperand{kWhole, 0};
      })
      .Case([&](AttentionOp attention) {
        return findAttentionDims(attention, dim);
      })
      .Default([](Operation *) { return std::nullopt; });
}

Dims quipc::findReducedDims(OpOperand &operand, int64_t dim) {
  Operation *op = operand.getOwner();
  int64_t last = rankOf(operand.get()) - 1;
  if (auto reduce = dyn_cast<ReduceOp>(op);
      reduce && llvm::is_contained(reduce.getDims(), dim))
    return PerOperand{dim};
  if (auto product = dyn_cast<MatmulOp>(op);
      product && !product.getAddend() &&
      dim == last - operand.getOperandNumber())
    return PerOperand{last, last - 1};
  if (auto scatter = dyn_cast<ScatterAddOp>(op);
      scatter && scatter.getDim() == dim &&
      matchNumber(scatter.getInput()) == 0.0)
    return PerOperand{kWhole, dim, dim};
  return std::nullopt;
}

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
  Dims entries = findOperandDims(op, place->dim);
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
