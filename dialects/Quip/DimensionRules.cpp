//===- DimensionRules.cpp - The dimensions that ops run along -------------===//

#include "dialects/Quip/Attention.h"
#include "dialects/Quip/QuantOps.h"

using namespace mlir;
using namespace quipc::quip;

DimensionRule DimensionRule::aligned(Operation *op,
                                     std::optional<int64_t> except) {
  DimensionRule rule;
  for (int64_t dim : llvm::seq(rankOf(op->getResult(0))))
    if (dim != except)
      rule.keep(PerOperand(op->getNumOperands(), dim), dim);
  return rule;
}

std::optional<PerOperand> DimensionRule::findKept(int64_t dim) const {
  for (const Factor &factor : factors)
    if (factor.result == dim)
      return factor.operands;
  return std::nullopt;
}

std::optional<PerOperand> DimensionRule::findReduced(unsigned operand,
                                                     int64_t dim) const {
  for (const Factor &factor : factors)
    if (!factor.result && factor.operands[operand] == dim)
      return factor.operands;
  return std::nullopt;
}

DimensionRule quipc::quip::getDimensionRule(Operation *op) {
  return op->hasTrait<OpTrait::Elementwise>()
             ? DimensionRule::aligned(op)
             : cast<DimensionRuleInterface>(op).getDimensionRule();
}

LogicalResult quipc::quip::checkDimensionRules(Operation *parent) {
  WalkResult result = parent->walk([](Operation *op) -> WalkResult {
    if (op->getNumResults() == 0 || op->hasTrait<OpTrait::Elementwise>() ||
        isa<DimensionRuleInterface>(op))
      return WalkResult::advance();
    return op->emitOpError("does not say how its dimensions map: it needs "
                           "DimensionRuleInterface, or the trait Elementwise");
  });
  return failure(result.wasInterrupted());
}

//===----------------------------------------------------------------------===//
// Ops that cannot be divided
//===----------------------------------------------------------------------===//

// An element depends on its position in the whole tensor.
DimensionRule ReadOp::getDimensionRule() { return {}; }
DimensionRule IotaOp::getDimensionRule() { return {}; }
DimensionRule RandomBitsOp::getDimensionRule() { return {}; }
DimensionRule DecodeOp::getDimensionRule() { return {}; }

// Only the ops of their bodies can tell.
DimensionRule CustomGradientOp::getDimensionRule() { return {}; }
DimensionRule FusionOp::getDimensionRule() { return {}; }

// A step has one.
DimensionRule AgreeOp::getDimensionRule() { return {}; }

//===----------------------------------------------------------------------===//
// Ops that keep their dimensions
//===----------------------------------------------------------------------===//

DimensionRule ConstantOp::getDimensionRule() {
  return DimensionRule::aligned(*this);
}
DimensionRule TransferOp::getDimensionRule() {
  return DimensionRule::aligned(*this);
}
DimensionRule AllReduceOp::getDimensionRule() {
  return DimensionRule::aligned(*this);
}
DimensionRule DropoutOp::getDimensionRule() {
  return DimensionRule::aligned(*this);
}
DimensionRule CheckIndexOp::getDimensionRule() {
  return DimensionRule::aligned(*this);
}
DimensionRule CrossEntropyOp::getDimensionRule() {
  return DimensionRule::aligned(*this);
}
DimensionRule SliceOp::getDimensionRule() {
  return DimensionRule::aligned(*this, getDim());
}
DimensionRule ConcatOp::getDimensionRule() {
  return DimensionRule::aligned(*this, getDim());
}

static DimensionRule byRow(Operation *op) {
  return DimensionRule::aligned(op, rankOf(op->getResult(0)) - 1);
}

DimensionRule SoftmaxOp::getDimensionRule() { return byRow(*this); }
DimensionRule LogSoftmaxOp::getDimensionRule() { return byRow(*this); }
DimensionRule NormalizeOp::getDimensionRule() { return byRow(*this); }
DimensionRule CumsumOp::getDimensionRule() { return byRow(*this); }
DimensionRule HadamardOp::getDimensionRule() { return byRow(*this); }

//===----------------------------------------------------------------------===//
// Rearrangements
//===----------------------------------------------------------------------===//

/// Those that it neither splits nor joins.
DimensionRule ReshapeOp::getDimensionRule() {
  DimensionRule rule;
  StridedLayout input = StridedLayout::dense(shapeOf(getInput())),
                result = StridedLayout::dense(shapeOf(*this));
  for (int64_t dim : llvm::seq(rankOf(*this)))
    for (int64_t source : llvm::seq(rankOf(getInput())))
      if (result.shape[dim] > 1 && result.shape[dim] == input.shape[source] &&
          result.strides[dim] == input.strides[source])
        rule.keep({source}, dim);
  return rule;
}

DimensionRule BroadcastOp::getDimensionRule() {
  DimensionRule rule;
  for (int64_t dim : llvm::seq(rankOf(*this)))
    rule.keep(shapeOf(getInput())[dim] == shapeOf(*this)[dim]
                  ? PerOperand{dim}
                  : PerOperand{kWhole},
              dim);
  return rule;
}

DimensionRule TransposeOp::getDimensionRule() {
  DimensionRule rule;
  for (int64_t dim : llvm::seq(rankOf(*this)))
    rule.keep({getPermutation()[dim]}, dim);
  return rule;
}

DimensionRule GatherOp::getDimensionRule() {
  return DimensionRule::aligned(*this, getDim())
      .keep({kWhole, getDim()}, getDim());
}

//===----------------------------------------------------------------------===//
// Reductions and products
//===----------------------------------------------------------------------===//

// What a sum starts from would count once for each of its parts.

DimensionRule ScatterAddOp::getDimensionRule() {
  DimensionRule rule = DimensionRule::aligned(*this, getDim());
  if (matchNumber(getInput()) == 0.0)
    rule.reduce({kWhole, getDim(), getDim()});
  return rule;
}

DimensionRule MatmulOp::getDimensionRule() {
  int64_t columns = rankOf(*this) - 1, rows = columns - 1;
  DimensionRule rule = DimensionRule::aligned(*this);
  rule.factors[rows].operands[1] = kWhole;
  rule.factors[columns].operands[0] = kWhole;
  if (!getAddend())
    rule.reduce({columns, rows});
  return rule;
}

DimensionRule ReduceOp::getDimensionRule() {
  DimensionRule rule = DimensionRule::aligned(*this);
  for (int64_t dim : getDims())
    rule.factors[dim].result.reset();
  return rule;
}

DimensionRule ConvolutionOp::getDimensionRule() {
  DimensionRule rule;
  switch (getKind()) {
  case ConvolutionKind::Output:
    return rule.keep({0, kWhole}, 0);
  case ConvolutionKind::Input:
    return rule.keep({kWhole, 0}, 0);
  case ConvolutionKind::Filter:
    return rule.reduce({0, 0});
  }
  llvm_unreachable("unknown kind of convolution");
}

//===----------------------------------------------------------------------===//
// Attention
//===----------------------------------------------------------------------===//

/// Along the batch, and along the heads unless queries share them. Tensors are
/// [batch, length, heads, size], but for the terms and `perQuery`.
static DimensionRule getAttentionRule(const AnyAttention &attention,
                                      Value perQuery) {
  Operation *op = attention.op;
  constexpr int64_t kBatch = 0, kHeads = 2;
  ArrayRef<int64_t> query = shapeOf(op->getOperand(0));
  DimensionRule rule;
  for (int64_t dim : {kBatch, kHeads}) {
    if (shapeOf(op->getOperand(1))[dim] != query[dim] ||
        shapeOf(op->getResult(0))[dim] != query[dim])
      continue;
    PerOperand operands(op->getNumOperands());
    for (auto [number, operand] : llvm::enumerate(op->getOperands())) {
      if (operand == attention.spans && dim == kHeads)
        continue;
      bool isByHead =
          operand == perQuery || llvm::is_contained(attention.terms, operand);
      int64_t own = number >= 3 && isByHead ? dim / 2 : dim;
      if (rankOf(operand) > own && shapeOf(operand)[own] == query[dim])
        operands[number] = own;
    }
    rule.keep(operands, dim);
  }
  return rule;
}

DimensionRule AttentionOp::getDimensionRule() {
  return getAttentionRule(*this, getSink());
}

// The kernels key their dropout masks by their position in the whole call.

DimensionRule FusedAttentionOp::getDimensionRule() {
  return getSeed() ? DimensionRule() : getAttentionRule(*this, getSink());
}

DimensionRule FusedAttentionBackwardOp::getDimensionRule() {
  return getSeed() || getOfTerm() ? DimensionRule()
                                  : getAttentionRule(*this, getStats());
}
