//===- SelectAttention.cpp - The fused kernel, or plain products ----------===//

#include "dialects/Quip/ScoreChange.h"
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

// A query that sees no key would give NaN. So both paths show it all keys, and
// its output is zeroed. `seesAny` is null if every query sees one.

/// Whether `quip.fused_attention` can say what the region does.
static bool onlyHidesKeys(AttentionOp op) {
  Value mask = getMask(op);
  return mask ? !isFloat(mask) : op.getChange().empty();
}

static Value buildFused(Inserter &b, AttentionOp op, Value seesAny,
                        StepEditor &editor) {
  // All layers share this.
  Value bias;
  if (seesAny) {
    Value mask = getSmallestTerms(b, op).front();
    Value zero = b.constant(shapeOf(mask), elementOf(op), 0);
    bias = b.select(seesAny, b.select(mask, zero, kHiddenScore), zero);
  }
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

static Value buildGeneral(Inserter &b, AttentionOp op, Value seesAny) {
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
  Value changed = applyScoreChange(b, op, scores, op.getTerms());
  scores = seesAny ? b.select(seesAny, changed, scores) : changed;
  if (op.getCausal())
    scores = b.select(buildCausalMask(b, op), scores, kHiddenScore);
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
    SmallVector<ObstacleAttr> general = kGeneralAttentions.get(getOperation());
    for (func::FuncOp function : editor.getLossFunctions()) {
      for (AttentionOp op :
           llvm::make_early_inc_range(function.getOps<AttentionOp>())) {
        std::string obstacle = providers->findObstacle(op);
        if (obstacle.empty() && !onlyHidesKeys(op)) {
          op.emitOpError("has a provider for a change of the scores that "
                         "quip.fused_attention does not carry");
          return signalPassFailure();
        }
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
    Value seesAny = op.getTerms().empty() ? Value() : buildSeesAny(b, op);
    Value output = fuses ? buildFused(b, op, seesAny, editor)
                         : buildGeneral(b, op, seesAny);
    op.replaceAllUsesWith(
        seesAny ? b.select(b.swapDims(seesAny, 1, 2), output, 0.0) : output);
    op.erase();
  }
};
} // namespace
