//===- Attention.h - What the attention ops share ---------------*- C++ -*-===//

#ifndef QUIPC_DIALECTS_QUIP_ATTENTION_H
#define QUIPC_DIALECTS_QUIP_ATTENTION_H

#include "dialects/Quip/TensorBuilder.h"
#include "mlir/IR/IRMapping.h"

namespace quipc::quip {

inline constexpr double kHiddenScore = -std::numeric_limits<double>::infinity();

/// Query i sees the keys from i + lowest to i + highest.
struct Band {
  static constexpr int64_t kFar = 1 << 30;

  Band intersect(Band other) const {
    return {std::max(lowest, other.lowest), std::min(highest, other.highest)};
  }

  int64_t lowest = -kFar, highest = kFar;
};

/// Any of the three ops.
struct AnyAttention {
  template <typename OpT>
  AnyAttention(OpT op)
      : op(op), query(op.getQuery()), key(op.getKey()), value(op.getValue()),
        terms(op.getTerms()), change(op.getChange()),
        scale(op.getScale().convertToDouble()),
        dropout(op.getDropout().convertToDouble()), causal(op.getCausal()),
        window(op.getWindow()) {
    if constexpr (!std::is_same_v<OpT, AttentionOp>)
      std::tie(spans, seed) = std::pair(op.getSpans(), op.getSeed());
  }
  /// None unless it is one of the fused ops.
  static std::optional<AnyAttention> ofFused(mlir::Operation *op);

  Band getBand() const;
  /// [batch, heads, queries, keys].
  Shape getScoreShape() const;
  target::Attention getSizes() const;
  /// Whether it has no change of the scores, and no mask but the causal one.
  bool isPlain() const { return change.empty() && !spans && !window; }

  mlir::Operation *op;
  mlir::Value query, key, value, spans, seed;
  mlir::ValueRange terms;
  mlir::Region &change;
  double scale, dropout;
  bool causal;
  std::optional<llvm::ArrayRef<int64_t>> window;
};

/// Sets `causal` and `window`, as far as the band hides anything.
template <typename OpT>
void setBand(OpT op, Band band) {
  Shape scores = AnyAttention(op).getScoreShape();
  if (band.lowest <= 1 - scores[2])
    band.lowest = -Band::kFar;
  if (band.highest >= scores[3] - 1)
    band.highest = Band::kFar;
  op.setCausal(band.highest == 0);
  op.removeWindowAttr();
  if (band.lowest != -Band::kFar ||
      (band.highest != 0 && band.highest != Band::kFar))
    op.setWindow(llvm::ArrayRef<int64_t>{band.lowest, band.highest});
}

/// The types of the region's arguments: the score's, then each term's, and in
/// a fused op an i1.
llvm::SmallVector<mlir::Type> getScoreArguments(const AnyAttention &attention);

using ScoreChangeBuilder = llvm::function_ref<llvm::SmallVector<mlir::Value>(
    TensorBuilder &, mlir::ValueRange arguments)>;
/// Replaces the region with one for the op's terms. `build` gives what that
/// yields, and may still read the old one.
void setScoreChange(const AnyAttention &attention, ScoreChangeBuilder build);

/// As in PyTorch, i1 for the keys that a query sees, or floats that are added
/// to the scores. Null leaves the scores as they are.
void setMask(AttentionOp op, mlir::Value mask);

/// Builds the ops of a region that lead to `value`, as far back as `mapping`
/// does not reach. Their tensors have `shape`, as those in `mapping` must.
mlir::Value applyFormula(TensorBuilder &b, mlir::Value value,
                         llvm::ArrayRef<int64_t> shape,
                         mlir::IRMapping &mapping);

inline mlir::Value getChangedScore(mlir::Region &change) {
  return change.front().getTerminator()->getOperand(0);
}

} // namespace quipc::quip

#endif // QUIPC_DIALECTS_QUIP_ATTENTION_H
