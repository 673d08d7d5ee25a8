//===- Decompose.cpp - Composite ops as primitives ------------------------===//

#include "GroupedProducts.h"
#include "mlir/Transforms/GreedyPatternRewriteDriver.h"
#include "quipc/Passes.h"
#include "quipc/Transforms/Composites.h"

namespace quipc {
#define GEN_PASS_DEF_DECOMPOSEPASS
#include "quipc/Passes.h.inc"
} // namespace quipc

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

namespace {
struct Exponentials {
  Exponentials(TensorBuilder &b, Value input)
      : max(b.reduceRows(ReduceKind::Max, input)), shifted(b.sub(input, max)),
        values(b.unary<ExpOp>(shifted)),
        sum(b.reduceRows(ReduceKind::Sum, values)) {}

  Value max, shifted, values, sum;
};
} // namespace

Value quipc::buildSoftmax(TensorBuilder &b, Value input) {
  Exponentials exponentials(b, input);
  return b.mul(exponentials.values, b.div(1.0, exponentials.sum));
}

Value quipc::buildLogSoftmax(TensorBuilder &b, Value input) {
  Exponentials exponentials(b, input);
  return b.sub(exponentials.shifted, b.unary<LogOp>(exponentials.sum));
}

static Value buildCentered(TensorBuilder &b, Value input) {
  return b.sub(input, b.reduceRows(ReduceKind::Mean, input));
}

Value quipc::buildInverseDeviation(TensorBuilder &b, NormalizeOp op) {
  Value centered = buildCentered(b, op.getInput());
  Value variance = b.reduceRows(ReduceKind::Mean, b.mul(centered, centered));
  return b.unary<RsqrtOp>(b.add(variance, op.getEpsilon().convertToDouble()));
}

Value quipc::buildLabelMask(TensorBuilder &b, CrossEntropyOp op) {
  Value classes = b.iota(shapeOf(op.getLogits()), 1);
  return b.compare(Comparison::Eq, classes,
                   b.reshape(op.getLabels(), {sizeOf(op), 1}));
}

static Value decompose(TensorBuilder &b, StopGradientOp op) {
  return op.getInput();
}
static Value decompose(TensorBuilder &b, SoftmaxOp op) {
  return buildSoftmax(b, op.getInput());
}
static Value decompose(TensorBuilder &b, LogSoftmaxOp op) {
  return buildLogSoftmax(b, op.getInput());
}

static Value decompose(TensorBuilder &b, NormalizeOp op) {
  Value centered = buildCentered(b, op.getInput());
  return b.mul(centered, buildInverseDeviation(b, op));
}

/// Picks the label's logit by a sum, not a gather: then each logit is read only
/// where its gradient is written, and the gradient can overwrite it.
static Value decompose(TensorBuilder &b, CrossEntropyOp op) {
  Exponentials exponentials(b, op.getLogits());
  Value picked = b.reduceRows(
      ReduceKind::Sum, b.select(buildLabelMask(b, op), op.getLogits(), 0.0));
  Value shifted = b.sub(picked, exponentials.max);
  return b.reshape(b.sub(b.unary<LogOp>(exponentials.sum), shifted),
                   shapeOf(op));
}

static Value decompose(TensorBuilder &b, ReduceOp op) {
  int64_t count = sizeOf(op.getInput()) / sizeOf(op);
  if (count == 1)
    return op.getInput();
  if (op.getKind() != ReduceKind::Mean)
    return {};
  return b.div(b.reduce(ReduceKind::Sum, op.getInput(), op.getDims()),
               static_cast<double>(count));
}

/// Sums, for each position of a row, the elements that are `before` it.
static Value sumEarlier(TensorBuilder &b, Value input, Comparison before) {
  constexpr int64_t kBlock = 64;
  int64_t length = shapeOf(input).back(), rows = sizeOf(input) / length;
  if (length <= kBlock) {
    Shape pairs = {rows, length, length};
    Value source = b.iota(pairs, 2);
    Value counted = b.compare(before, source, b.iota(pairs, 1));
    Value terms = b.select(counted, b.reshape(input, {rows, 1, length}), 0.0);
    return b.reshape(b.reduceRows(ReduceKind::Sum, terms), shapeOf(input));
  }
  // That is quadratic, so long rows go by blocks, and then over the blocks'
  // totals.
  int64_t blocks = llvm::divideCeilSigned(length, kBlock);
  Value padded =
      b.pad(b.reshape(input, {rows, length}), 1, 0, blocks * kBlock - length);
  Value blocked = b.reshape(padded, {rows, blocks, kBlock});
  Value totals =
      b.reshape(b.reduceRows(ReduceKind::Sum, blocked), {rows, blocks});
  Value carried =
      b.reshape(sumEarlier(b, totals, Comparison::Lt), {rows, blocks, 1});
  Value sums = b.reshape(b.add(sumEarlier(b, blocked, before), carried),
                         shapeOf(padded));
  return b.reshape(b.slice(sums, 1, 0, length), shapeOf(input));
}

static Value decompose(TensorBuilder &b, CumsumOp op) {
  return sumEarlier(b, op.getInput(), Comparison::Le);
}

static Value decompose(TensorBuilder &, CustomGradientOp op) {
  return op.getValue();
}

template <typename OpT>
static LogicalResult rewrite(OpT op, PatternRewriter &rewriter) {
  TensorBuilder builder(rewriter, op.getLoc());
  Value replacement = decompose(builder, op);
  if (!replacement)
    return failure();
  rewriter.replaceOp(op, replacement);
  return success();
}

namespace {
struct DecomposePass : quipc::impl::DecomposePassBase<DecomposePass> {
  void runOnOperation() override {
    RewritePatternSet patterns(&getContext());
    patterns.add(rewrite<StopGradientOp>)
        .add(rewrite<CustomGradientOp>)
        .add(rewrite<SoftmaxOp>)
        .add(rewrite<LogSoftmaxOp>)
        .add(rewrite<NormalizeOp>)
        .add(rewrite<CrossEntropyOp>)
        .add(rewrite<ReduceOp>)
        .add(rewrite<CumsumOp>);
    addSortingPatterns(patterns);
    if (failed(applyPatternsGreedily(
            getOperation(), std::move(patterns),
            GreedyRewriteConfig().setUseTopDownTraversal())))
      signalPassFailure();
  }
};
} // namespace
