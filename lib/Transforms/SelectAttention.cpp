//===- SelectAttention.cpp - The fused kernel, or plain products ----------===//

#include "quipc/Analysis/Indexing.h"
#include "quipc/Passes.h"
#include "quipc/Providers/Providers.h"
#include "quipc/Support/Location.h"
#include "quipc/Support/Names.h"
#include "quipc/Transforms/StepEditor.h"

namespace quipc {
#define GEN_PASS_DEF_SELECTATTENTIONPASS
#include "quipc/Passes.h.inc"
} // namespace quipc

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

static constexpr double kMinusInfinity =
    -std::numeric_limits<double>::infinity();

//===----------------------------------------------------------------------===//
// Recognizing what an export spells out
//===----------------------------------------------------------------------===//

/// Gives the key or value before each head was repeated, or null.
static Value findUnrepeated(Value operand, Inserter &b) {
  auto transpose = operand.getDefiningOp<TransposeOp>();
  if (!transpose || transpose.getPermutation() != ArrayRef<int64_t>{0, 2, 1, 3})
    return {};
  auto broadcast =
      stripReshapes(transpose.getInput()).getDefiningOp<BroadcastOp>();
  if (!broadcast)
    return {};
  Shape shape(shapeOf(transpose.getInput()));
  int64_t repeats = sizeOf(broadcast) / sizeOf(broadcast.getInput()), inner = 1;
  for (auto [small, large] : llvm::reverse(
           llvm::zip(shapeOf(broadcast.getInput()), shapeOf(broadcast)))) {
    if (small != large && (large != repeats || inner != shape[2] * shape[3]))
      return {};
    inner *= large;
  }
  if (shape[1] % repeats != 0)
    return {};
  shape[1] /= repeats;
  return b.swapDims(b.reshape(broadcast.getInput(), shape), 1, 2);
}

static void undoRepeatedHeads(AttentionOp op) {
  Inserter b(op);
  Value key = findUnrepeated(op.getKey(), b),
        value = findUnrepeated(op.getValue(), b);
  if (!key || !value || shapeOf(key)[2] != shapeOf(value)[2])
    return;
  op.getKeyMutable().assign(key);
  op.getValueMutable().assign(value);
}

/// A float mask that holds only 0 and -inf is a boolean one.
static void preferBooleanMask(AttentionOp op) {
  if (!op.getMask() || !isFloat(op.getMask()))
    return;
  Value source = stripViews(op.getMask());
  if (auto convert = source.getDefiningOp<ConvertOp>())
    source = convert.getInput();
  auto select = source.getDefiningOp<SelectOp>();
  if (!select)
    return;
  std::optional<double> onTrue = matchNumber(select.getOnTrue()),
                        onFalse = matchNumber(select.getOnFalse());
  if (std::min(onTrue, onFalse) != kMinusInfinity ||
      std::max(onTrue, onFalse) != 0.0)
    return;
  Inserter b(op);
  Value visible = onTrue == 0.0 ? Value(select.getCondition())
                                : b.logicalNot(select.getCondition());
  SmallVector<Operation *> views;
  for (Value view = op.getMask(); isView(view.getDefiningOp());
       view = views.back()->getOperand(0))
    views.push_back(view.getDefiningOp());
  for (Operation *view : llvm::reverse(views))
    visible = b.applyView(view, visible);
  op.getMaskMutable().assign(visible);
}

namespace {
/// Looks at a boolean mask as a conjunction of conditions.
struct MaskConditions {
  explicit MaskConditions(Value mask) : scores(getVariables(shapeOf(mask))) {
    visit(mask, scores, true);
  }

  void visit(Value value, const Index &index, bool expected) {
    Operation *op = value.getDefiningOp();
    if (matchInteger(value) == static_cast<int64_t>(expected))
      return;
    if (isView(op))
      return visit(op->getOperand(0), getOperandIndex(op, 0, index), expected);
    if (isa<XorOp>(op) && matchInteger(op->getOperand(1)) == 1)
      return visit(op->getOperand(0), index, !expected);
    bool isMasking = isa<SelectOp>(op) && matchInteger(op->getOperand(2)) == 0;
    if (expected ? isa<AndOp>(op) || isMasking : isa<OrOp>(op)) {
      visit(op->getOperand(0), index, expected);
      return visit(op->getOperand(1), index, expected);
    }
    auto compare = dyn_cast<CompareOp>(op);
    (compare && isCausal(compare, index, expected) ? hasCausal : hasOthers) =
        true;
  }

  bool isCausal(CompareOp op, const Index &index, bool expected) {
    std::optional<IndexExpr> lhs = linear.evaluate(op.getLhs(), index),
                             rhs = linear.evaluate(op.getRhs(), index);
    Comparison comparison = op.getComparison();
    if (!lhs || !rhs || comparison == Comparison::Eq ||
        comparison == Comparison::Ne)
      return false;
    // As `excess <= 0`.
    IndexExpr excess =
        comparison == Comparison::Lt || comparison == Comparison::Le
            ? *lhs - *rhs
            : *rhs - *lhs;
    if (comparison == Comparison::Lt || comparison == Comparison::Gt)
      excess = excess + 1;
    return (expected ? excess : IndexExpr(1) - excess) == scores[3] - scores[2];
  }

  Index scores;
  LinearValues linear;
  bool hasCausal = false, hasOthers = false;
};
} // namespace

static void recognizeCausalMask(AttentionOp op) {
  if (!op.getMask() || isFloat(op.getMask()))
    return;
  MaskConditions conditions(op.getMask());
  if (conditions.hasCausal)
    op.setCausal(true);
  if (!conditions.hasOthers)
    op.getMaskMutable().clear();
}

//===----------------------------------------------------------------------===//
// The two paths
//===----------------------------------------------------------------------===//

namespace {
/// The mask as a term of the scores. A query that sees no key would give NaN,
/// so it is shown all keys, and `seesAny` says that its output must be zeroed.
struct Bias {
  Value values, seesAny;
};
} // namespace

static Value buildCausalMask(Inserter &b, AttentionOp op) {
  Shape shape = {shapeOf(op.getQuery())[1], shapeOf(op.getKey())[1]};
  Value keys = b.iota(shape, 1);
  return b.compare(Comparison::Le, keys, b.iota(shape, 0));
}

static Bias buildBias(Inserter &b, AttentionOp op, Type element) {
  Value mask = op.getMask();
  if (!mask)
    return {};
  if (auto broadcast = mask.getDefiningOp<BroadcastOp>()) {
    Shape shape(shapeOf(mask));
    llvm::copy(shapeOf(broadcast.getInput()).take_front(2), shape.begin());
    mask = b.broadcast(broadcast.getInput(), shape);
  }
  Value visible =
      isFloat(mask) ? b.compare(Comparison::Ne, mask, kMinusInfinity) : mask;
  if (op.getCausal())
    visible = b.both(visible, buildCausalMask(b, op));
  Value seesAny = b.reduceRows(ReduceKind::Max, visible);
  Value zero = b.constant(shapeOf(mask), element, 0);
  Value values = isFloat(mask) ? b.convert(mask, element)
                               : b.select(mask, zero, kMinusInfinity);
  return {b.select(seesAny, values, zero), b.swapDims(seesAny, 1, 2)};
}

static Value buildFused(Inserter &b, AttentionOp op, Value bias,
                        StepEditor &editor) {
  // cuDNN takes the probability as a float.
  APFloat dropout(static_cast<double>(
      static_cast<float>(op.getDropout().convertToDouble())));
  Value seed;
  if (!dropout.isZero())
    seed = StepEditor::buildRandomBits(b, editor.buildRandomKey(b),
                                       op.getStream(), {});
  ArrayRef<int64_t> query = shapeOf(op.getQuery());
  auto stats = RankedTensorType::get({query[0], query[2], query[1]},
                                     b.builder.getF32Type());
  return FusedAttentionOp::create(b.builder, op.getLoc(), op.getType(), stats,
                                  op.getQuery(), op.getKey(), op.getValue(),
                                  bias, seed, op.getScale(), op.getCausal(),
                                  seed ? op.getDropout() : dropout)
      .getOutput();
}

static Value buildGeneral(Inserter &b, AttentionOp op, Value bias, Type wide) {
  ArrayRef<int64_t> query = shapeOf(op.getQuery()), key = shapeOf(op.getKey());
  // The queries of the heads that share a key are rows of one matrix.
  int64_t matrices = key[0] * key[2];
  auto toMatrices = [&](Value tensor) {
    int64_t size = shapeOf(tensor).back();
    return b.reshape(b.swapDims(tensor, 1, 2),
                     {matrices, sizeOf(tensor) / matrices / size, size});
  };
  Value queries = toMatrices(op.getQuery()), keys = toMatrices(op.getKey()),
        values = toMatrices(op.getValue());
  Value products = b.matmul(queries, b.transposeMatrix(keys), {}, wide);
  Value scores =
      b.mul(b.reshape(products, {query[0], query[2], query[1], key[1]}),
            op.getScale().convertToDouble());
  if (bias)
    scores = b.add(scores, bias);
  if (op.getCausal())
    scores = b.select(buildCausalMask(b, op), scores, kMinusInfinity);
  Value weights = b.unary<SoftmaxOp>(scores);
  if (!op.getDropout().isZero())
    weights = b.create<DropoutOp>(weights, op.getDropout(), op.getStream());
  Value mixed = b.matmul(
      b.reshape(b.convert(weights, elementOf(op)), shapeOf(products)), values);
  return b.swapDims(
      b.reshape(mixed, {query[0], query[2], query[1], shapeOf(values).back()}),
      1, 2);
}

namespace {
struct SelectAttentionPass
    : quipc::impl::SelectAttentionPassBase<SelectAttentionPass> {
  void runOnOperation() override {
    StepEditor editor(getOperation());
    FailureOr<Providers> providers = Providers::of(getOperation());
    if (failed(providers))
      return signalPassFailure();
    SmallVector<ObstacleAttr> general;
    for (func::FuncOp function : editor.getLossFunctions()) {
      for (AttentionOp op :
           llvm::make_early_inc_range(function.getOps<AttentionOp>())) {
        undoRepeatedHeads(op);
        preferBooleanMask(op);
        recognizeCausalMask(op);
        std::string obstacle = providers->findObstacle(op);
        if (!obstacle.empty() && function.getName() == kTrainFunction)
          general.push_back(ObstacleAttr::get(
              &getContext(), describeLocation(op.getLoc()), obstacle));
        replace(op, obstacle.empty(), editor);
      }
      eraseDeadOps(function);
    }
    if (!general.empty())
      kGeneralAttentions.set(getOperation(), general);
  }

  static void replace(AttentionOp op, bool fuses, StepEditor &editor) {
    Inserter b(op);
    Type scores = fuses || !isHalf(elementOf(op)) ? elementOf(op)
                                                  : b.builder.getF32Type();
    Bias bias = buildBias(b, op, scores);
    Value output = fuses ? buildFused(b, op, bias.values, editor)
                         : buildGeneral(b, op, bias.values, scores);
    op.replaceAllUsesWith(bias.seesAny ? b.select(bias.seesAny, output, 0.0)
                                       : output);
    op.erase();
  }
};
} // namespace
