//===- ScoreChange.h - The region of an attention ---------------*- C++ -*-===//

#ifndef QUIPC_DIALECTS_QUIP_SCORECHANGE_H
#define QUIPC_DIALECTS_QUIP_SCORECHANGE_H

#include "dialects/Quip/TensorBuilder.h"

namespace quipc::quip {

inline constexpr double kHiddenScore = -std::numeric_limits<double>::infinity();

/// The types of the region's arguments: the score's, then each term's.
llvm::SmallVector<mlir::Type> getScoreArguments(AttentionOp op,
                                                mlir::ValueRange terms);

/// Gives `op` these terms, and the region that `build` makes of its arguments.
void setScoreChange(
    AttentionOp op, mlir::ValueRange terms,
    llvm::function_ref<mlir::Value(TensorBuilder &, mlir::Value score,
                                   mlir::ValueRange terms)>
        build);

/// As in PyTorch, i1 for the keys that a query sees, or floats that are added
/// to the scores. Null leaves the scores as they are.
void setMask(AttentionOp op, mlir::Value mask);
/// That mask, if the region does no more than apply it. Or else null.
mlir::Value getMask(AttentionOp op);

/// The region's ops on whole tensors, which all have one shape.
mlir::Value applyScoreChange(TensorBuilder &b, AttentionOp op,
                             mlir::Value scores, mlir::ValueRange terms);

/// [queries, keys].
mlir::Value buildCausalMask(TensorBuilder &b, AttentionOp op);

/// The terms, with 1 for a batch or heads along which they only repeat.
llvm::SmallVector<mlir::Value> getSmallestTerms(TensorBuilder &b,
                                                AttentionOp op);
/// For an op with terms: whether each query sees a key, in the shape of
/// those with 1 for the keys.
mlir::Value buildSeesAny(TensorBuilder &b, AttentionOp op);

} // namespace quipc::quip

#endif // QUIPC_DIALECTS_QUIP_SCORECHANGE_H
