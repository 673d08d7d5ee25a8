//===- FuseAttention.cpp - Forms attention's mask and score region --------===//

#include "Formulas.h"
#include "SpelledAttention.h"
#include "kernels/AttentionArguments.h"
#include "quipc/Analysis/Indexing.h"
#include "quipc/Passes.h"
#include "quipc/Providers/Providers.h"
#include "quipc/Support/Location.h"
#include "quipc/Support/Names.h"

namespace quipc {
#define GEN_PASS_DEF_FUSEATTENTIONPASS
#include "quipc/Passes.h.inc"
} // namespace quipc

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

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

static void simplify(AttentionOp op) {
  undoRepeatedHeads(op);
  // `quip-select-attention` may add one.
  inlineTerms(op, attention::mostTerms - 1);
  takeBand(op);
  tidyChange(op);
}

namespace {
struct FuseAttentionPass
    : quipc::impl::FuseAttentionPassBase<FuseAttentionPass> {
  void runOnOperation() override {
    FailureOr<Providers> providers = Providers::of(getOperation());
    if (failed(providers))
      return signalPassFailure();
    SmallVector<ObstacleAttr> general;
    for (func::FuncOp function :
         StepEditor(getOperation()).getLossFunctions()) {
      for (AttentionOp op : function.getOps<AttentionOp>())
        simplify(op);
      for (SoftmaxOp softmax : function.getOps<SoftmaxOp>())
        if (std::string obstacle = fuse(softmax, *providers);
            !obstacle.empty() && function.getName() == kTrainFunction)
          general.push_back(ObstacleAttr::get(
              &getContext(), describeLocation(softmax.getLoc()), obstacle));
      eraseDeadOps(function);
    }
    if (!general.empty())
      kGeneralAttentions.set(getOperation(), general);
  }

  /// An attention that no provider runs stays as the model spelled it. Then
  /// this says why.
  static std::string fuse(SoftmaxOp softmax, const Providers &providers) {
    std::optional<SpelledAttention> spelled = SpelledAttention::match(softmax);
    if (!spelled)
      return "";
    simplify(spelled->attention);
    std::string obstacle = providers.findObstacle(spelled->attention);
    if (obstacle.empty())
      spelled->replace();
    return obstacle;
  }
};
} // namespace
