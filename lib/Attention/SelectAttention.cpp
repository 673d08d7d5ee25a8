//===- SelectAttention.cpp - The fused kernel, or plain products ----------===//

#include "Masks.h"
#include "quipc/Passes.h"
#include "quipc/Providers/Providers.h"
#include "quipc/Support/Location.h"
#include "quipc/Support/Names.h"

namespace quipc {
#define GEN_PASS_DEF_SELECTATTENTIONPASS
#include "quipc/Passes.h.inc"
} // namespace quipc

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

/// Beside a row's highest penalty, this much less leaves a key no weight.
static constexpr double kWeightless = -60000;
/// Sums with less than this lose the digits of a row's log-sum-exp.
static constexpr double kAbsorbing = -1000;

/// A query whose keys all have a huge penalty still weighs them. This gives
/// what to take off its scores, so that f32 can hold their log-sum-exp. Null if
/// there can be no such query.
static Value buildShift(Inserter &b, AttentionOp op, Masks &masks,
                        Value penalties) {
  bool onlyHides = llvm::all_of(masks.gates, [](Gate gate) {
    return gate.select && gate.getPenalty() == kHiddenScore;
  });
  if (op.getSink() || (onlyHides && !masks.hasBias))
    return {};
  Value highest =
      b.reduceRows(ReduceKind::Max, b.unary<StopGradientOp>(penalties));
  Value shifts = b.both(b.compare(Comparison::Lt, highest, kAbsorbing),
                        b.compare(Comparison::Ne, highest, kHiddenScore));
  // Then scores in a run need none.
  if (!masks.hasBias)
    shifts = b.both(
        shifts, b.logicalNot(b.reduceRows(ReduceKind::Max, masks.buildOpen())));
  return b.select(shifts, highest, 0.0);
}

static Value buildFused(Inserter &b, AttentionOp op, StepEditor &editor) {
  Masks masks(op);
  SmallVector<Value> terms = masks.terms;
  Value penalties = masks.buildPenalties(),
        shift = buildShift(b, op, masks, penalties), spans, seed;
  if (shift) {
    terms.push_back(shift);
    penalties = b.sub(penalties, shift);
  }
  if (!masks.gates.empty())
    spans = buildSpans(
        b, masks.buildOpen(),
        b.logicalNot(b.compare(Comparison::Le, penalties, kWeightless)));

  // The kernels take the probability as a float.
  if (static_cast<float>(op.getDropout().convertToDouble()) != 0)
    seed = StepEditor::buildRandomBits(b, editor.buildRandomKey(b),
                                       op.getStream(), {});
  auto stats = RankedTensorType::get(
      ArrayRef(AnyAttention(op).getScoreShape()).drop_back(),
      b.builder.getF32Type());
  auto fused = FusedAttentionOp::create(
      b.builder, op.getLoc(), op.getType(), stats, op.getQuery(), op.getKey(),
      op.getValue(), op.getSink(), terms, spans, seed, op.getScale(),
      /*causal=*/false, /*window=*/{}, seed ? op.getDropout() : APFloat(0.0),
      op.getBlindIsNan() && !op.getChange().empty());
  setBand(fused, estimateBand(op));
  // cuDNN has no sinks, so it must not take the backward pass with masks of its
  // own. An empty change keeps it off.
  if (op.getChange().empty() && !(seed && op.getSink()))
    return fused.getOutput();
  setScoreChange(fused, [&](TensorBuilder &inside, ValueRange arguments) {
    if (op.getChange().empty())
      return SmallVector{arguments.front()};
    Value isInRun = arguments.back(),
          score = masks.buildChange(inside, arguments, isInRun);
    if (!shift)
      return SmallVector{score};
    Value shifted = inside.sub(score, arguments.drop_back().back());
    return SmallVector{masks.hasBias ? shifted
                                     : inside.select(isInRun, score, shifted)};
  });
  return fused.getOutput();
}

static Value buildGeneral(Inserter &b, AttentionOp op) {
  Type wide = isHalf(elementOf(op)) ? b.builder.getF32Type() : elementOf(op);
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
  Masks masks(op);
  Value changed = scores, band = masks.buildBand(), seesAny;
  if (!op.getChange().empty()) {
    IRMapping whole;
    whole.map(op.getChange().getArgument(0), scores);
    whole.map(op.getChange().getArguments().drop_front(), op.getTerms());
    changed = applyFormula(b, getChangedScore(op.getChange()), shapeOf(scores),
                           whole);
  }
  if (band)
    changed = b.select(band, changed, kHiddenScore);
  // A query that sees no key would give NaN. So it is shown all keys, and its
  // output is replaced.
  if (!op.getTerms().empty() && !op.getSink()) {
    seesAny = b.reduceRows(
        ReduceKind::Max,
        b.compare(Comparison::Ne, masks.buildPenalties(), kHiddenScore));
    changed = b.select(seesAny, changed, scores);
  }
  if (op.getSink())
    changed = b.concat(
        {changed, b.reshape(op.getSink(), {query[0], query[2], query[1], 1})},
        3);
  Value weights = b.slice(b.unary<SoftmaxOp>(changed), 3, 0, key[1]);
  if (!op.getDropout().isZero())
    weights = b.create<DropoutOp>(weights, op.getDropout(), op.getStream());
  Value mixed = b.matmul(
      b.reshape(b.convert(weights, elementOf(op)), shapeOf(products)), values);
  Value output = b.swapDims(
      b.reshape(mixed, {query[0], query[2], query[1], shapeOf(values).back()}),
      1, 2);
  double blind =
      op.getBlindIsNan() ? std::numeric_limits<double>::quiet_NaN() : 0;
  return seesAny ? b.select(b.swapDims(seesAny, 1, 2), output, blind) : output;
}

namespace {
struct SelectAttentionPass
    : quipc::impl::SelectAttentionPassBase<SelectAttentionPass> {
  void runOnOperation() override {
    StepEditor editor(getOperation());
    FailureOr<Providers> providers = Providers::of(getOperation());
    if (failed(providers))
      return signalPassFailure();
    SmallVector<ObstacleAttr> general = kGeneralAttentions.get(getOperation());
    for (func::FuncOp function : editor.getLossFunctions()) {
      for (AttentionOp op :
           llvm::make_early_inc_range(function.getOps<AttentionOp>())) {
        std::string obstacle = providers->findObstacle(op);
        if (!obstacle.empty() && function.getName() == kTrainFunction)
          general.push_back(ObstacleAttr::get(
              &getContext(), describeLocation(op.getLoc()), obstacle));
        Inserter b(op);
        op.replaceAllUsesWith(obstacle.empty() ? buildFused(b, op, editor)
                                               : buildGeneral(b, op));
        op.erase();
      }
      eraseDeadOps(function);
    }
    if (!general.empty())
      kGeneralAttentions.set(getOperation(), general);
  }
};
} // namespace
