//===- Simplify.cpp - Folds index arithmetic and removes needless work ----===//

#include "GroupedProducts.h"
#include "SigmoidGates.h"
#include "mlir/IR/Dominance.h"
#include "mlir/Transforms/CSE.h"
#include "mlir/Transforms/GreedyPatternRewriteDriver.h"
#include "quipc/Analysis/Indexing.h"
#include "quipc/Passes.h"
#include "quipc/Transforms/StepEditor.h"

namespace quipc {
#define GEN_PASS_DEF_SIMPLIFYPASS
#include "quipc/Passes.h.inc"
} // namespace quipc

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

/// Evenly spaced indices make a slice, whose gradient needs no scatter.
static Value gatherAsSlice(GatherOp op, LinearValues &linear) {
  std::optional<IndexExpr> form = linear.getForm(op.getIndices());
  int64_t dim = op.getDim();
  if (!form || form->getMin() < 0 ||
      form->getMax() >= shapeOf(op.getInput())[dim])
    return {};
  Inserter builder(op);
  if (form->isConstant())
    return builder.broadcast(
        builder.slice(op.getInput(), dim, form->getConstant(), 1), shapeOf(op));
  const auto &[digit, step] = form->getTerms().front();
  if (form->getTerms().size() != 1 || digit.variable != dim || step < 0)
    return {};
  return builder.slice(op.getInput(), dim, form->getConstant(),
                       shapeOf(op)[dim], step);
}

/// Settles what is known from positions alone, such as a mask that hides
/// nothing.
static void foldPositions(func::FuncOp function) {
  LinearValues linear;
  for (Operation &op : function.front()) {
    if (op.getNumResults() != 1 || isa<ConstantOp>(op))
      continue;
    Value result = op.getResult(0), replacement;
    if (std::optional<IndexExpr> form = linear.getForm(result);
        form && form->isConstant())
      replacement = Inserter(&op).integer(shapeOf(result), elementOf(result),
                                          form->getConstant());
    else if (auto gather = dyn_cast<GatherOp>(op))
      replacement = gatherAsSlice(gather, linear);
    if (replacement)
      result.replaceAllUsesWith(replacement);
  }
}

/// A cast goes before a view, so that all views of a weight share one cast, and
/// a library call can take the view as strides.
static LogicalResult convertBeforeView(ConvertOp op,
                                       PatternRewriter &rewriter) {
  Operation *view = op.getInput().getDefiningOp();
  if (!isa_and_nonnull<ReshapeOp, TransposeOp, BroadcastOp>(view))
    return failure();
  TensorBuilder builder(rewriter, op.getLoc());
  rewriter.replaceOp(
      op, builder.applyView(
              view, builder.convert(view->getOperand(0), elementOf(op))));
  return success();
}

/// As PyTorch's CUDA kernel does. Rounding to 16 bits hides the difference.
static LogicalResult multiplyByInverse(ConvertOp op,
                                       PatternRewriter &rewriter) {
  auto division = op.getInput().getDefiningOp<DivOp>();
  if (!division || !division->hasOneUse() || !isHalf(elementOf(op)) ||
      !elementOf(division).isF32())
    return failure();
  float inverse =
      1 / static_cast<float>(matchNumber(division.getRhs()).value_or(0));
  if (!std::isnormal(inverse))
    return failure();
  rewriter.setInsertionPoint(division);
  rewriter.replaceOp(division, TensorBuilder(rewriter, division.getLoc())
                                   .mul(division.getLhs(), double{inverse}));
  return success();
}

/// (a b)' is b' a', which writes a weight's gradient in the weight's layout.
static LogicalResult transposeProduct(TransposeOp op,
                                      PatternRewriter &rewriter) {
  auto product = op.getInput().getDefiningOp<MatmulOp>();
  ArrayRef<int64_t> permutation = op.getPermutation();
  bool swapsMatrix = permutation == ArrayRef<int64_t>{1, 0} ||
                     permutation == ArrayRef<int64_t>{0, 2, 1};
  if (!product || !product->hasOneUse() ||
      (product.getAddend() && !getAccumulator(product)) || !swapsMatrix)
    return failure();
  rewriter.setInsertionPoint(product);
  TensorBuilder builder(rewriter, product.getLoc());
  Value lhs = builder.transposeMatrix(product.getRhs()),
        rhs = builder.transposeMatrix(product.getLhs());
  Value addend = product.getAddend()
                     ? builder.transposeMatrix(product.getAddend())
                     : Value();
  rewriter.replaceOp(op, builder.matmul(lhs, rhs, addend, elementOf(op)));
  rewriter.eraseOp(product);
  return success();
}

/// A scatter adds to its input anyway, and so can a product, to a running
/// total.
static LogicalResult absorbAddend(AddOp op, PatternRewriter &rewriter) {
  for (auto [term, other] :
       {std::pair(op.getRhs(), op.getLhs()), {op.getLhs(), op.getRhs()}}) {
    if (!term.hasOneUse())
      continue;
    TensorBuilder builder(rewriter, term.getLoc());
    if (auto scatter = term.getDefiningOp<ScatterAddOp>()) {
      rewriter.replaceOp(
          op, builder.scatterAdd(builder.add(scatter.getInput(), other),
                                 scatter.getIndices(), scatter.getUpdates(),
                                 scatter.getDim()));
      return success();
    }
    auto product = term.getDefiningOp<MatmulOp>();
    if (!product || isHalf(elementOf(op)))
      continue;
    Value addend = other;
    if (other.getDefiningOp<ReadOp>() &&
        (!product.getAddend() || getAccumulator(product))) {
      // A state's total goes to the first product of a chain, and each stays in
      // its place.
      rewriter.setInsertionPoint(product);
      addend = rewriter.clone(*other.getDefiningOp())->getResult(0);
      if (product.getAddend())
        addend = builder.add(addend, product.getAddend());
    } else if (product.getAddend() || !other.getDefiningOp<MatmulOp>() ||
               !other.hasOneUse()) {
      continue;
    }
    rewriter.replaceOp(op, builder.matmul(product.getLhs(), product.getRhs(),
                                          addend, elementOf(op)));
    rewriter.eraseOp(product);
    return success();
  }
  return failure();
}

/// The gradients of slices that do not overlap add up to their concatenation.
static LogicalResult joinPaddedSum(AddOp op, PatternRewriter &rewriter) {
  auto lhs = stripReshapes(op.getLhs()).getDefiningOp<ConcatOp>(),
       rhs = stripReshapes(op.getRhs()).getDefiningOp<ConcatOp>();
  if (!lhs || !rhs || lhs.getDim() != rhs.getDim() ||
      lhs.getType() != rhs.getType())
    return failure();
  int64_t dim = lhs.getDim();
  SmallVector<std::pair<int64_t, Value>> byStart;
  for (ConcatOp side : {lhs, rhs}) {
    int64_t start = 0;
    for (Value piece : side.getInputs()) {
      if (matchNumber(piece) != 0.0)
        byStart.emplace_back(start, piece);
      start += shapeOf(piece)[dim];
    }
  }
  llvm::sort(byStart, llvm::less_first());
  for (auto [one, next] :
       llvm::zip(byStart, llvm::drop_begin(byStart, byStart.empty() ? 0 : 1)))
    if (one.first + shapeOf(one.second)[dim] > next.first)
      return failure();

  TensorBuilder builder(rewriter, op.getLoc());
  SmallVector<Value> pieces;
  Shape gap(shapeOf(lhs));
  int64_t end = 0;
  auto fillUpTo = [&](int64_t position) {
    gap[dim] = position - end;
    if (gap[dim] > 0)
      pieces.push_back(builder.constant(gap, elementOf(op), 0));
  };
  for (auto [start, piece] : byStart) {
    fillUpTo(start);
    pieces.push_back(piece);
    end = start + shapeOf(piece)[dim];
  }
  fillUpTo(shapeOf(lhs)[dim]);
  rewriter.replaceOp(op,
                     builder.reshape(builder.concat(pieces, dim), shapeOf(op)));
  return success();
}

/// Where one product gave query, key and value, attention writes their
/// gradients side by side, as that product's gradients read them.
static LogicalResult joinHeadGradients(ConcatOp op, PatternRewriter &rewriter) {
  auto backward = stripReshapes(op.getInputs().front())
                      .getDefiningOp<FusedAttentionBackwardOp>();
  if (!backward || backward.getNumResults() != 3 || op.getNumOperands() != 3)
    return failure();
  Shape joined(shapeOf(backward.getQuery()));
  joined[2] = 0;
  for (auto [piece, gradient] :
       llvm::zip(op.getInputs(), backward.getGradients())) {
    ArrayRef<int64_t> shape = shapeOf(gradient);
    if (stripReshapes(piece) != gradient || !piece.hasOneUse() ||
        !gradient.hasOneUse() || shape[1] != joined[1] ||
        shape[3] != joined[3] ||
        llvm::product_of(shapeOf(piece).drop_front(op.getDim())) !=
            shape[2] * shape[3])
      return failure();
    joined[2] += shape[2];
  }
  rewriter.setInsertionPoint(backward);
  auto single = FusedAttentionBackwardOp::create(
      rewriter, backward.getLoc(), TypeRange(typeOf(op).clone(joined)),
      backward.getOperands(), backward->getAttrs());
  IRMapping mapping;
  backward.getChange().cloneInto(&single.getChange(), mapping);
  rewriter.replaceOp(op, TensorBuilder(rewriter, op.getLoc())
                             .reshape(single->getResult(0), shapeOf(op)));
  return success();
}

namespace {
struct SimplifyPass : quipc::impl::SimplifyPassBase<SimplifyPass> {
  void runOnOperation() override {
    func::FuncOp function = getOperation();
    foldPositions(function);
    eraseDeadOps(function);

    RewritePatternSet patterns(&getContext());
    patterns.add(convertBeforeView)
        .add(multiplyByInverse)
        .add(transposeProduct)
        .add(absorbAddend)
        .add(absorbIntoOuter)
        .add(joinPaddedSum)
        .add(joinHeadGradients);
    if (failed(applyPatternsGreedily(
            function, std::move(patterns),
            GreedyRewriteConfig().setUseTopDownTraversal())))
      return signalPassFailure();

    IRRewriter rewriter(&getContext());
    DominanceInfo dominance(function);
    eliminateCommonSubExpressions(rewriter, dominance, function);
    gateWithSigmoids(function);
  }
};
} // namespace
