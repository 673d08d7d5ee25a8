//===- Formulas.h - Rewrites of an attention's region -----------*- C++ -*-===//

#ifndef QUIPC_LIB_ATTENTION_FORMULAS_H
#define QUIPC_LIB_ATTENTION_FORMULAS_H

#include "dialects/Quip/Attention.h"
#include "quipc/Transforms/StepEditor.h"

namespace quipc {

/// The lowest f16. A key with this penalty has no weight beside one without.
inline constexpr double kHidingPenalty = -65504;

/// Moves the elementwise ops that make terms out of smaller tensors into the
/// region, as far as that leaves at most `mostTerms`. The new terms are
/// broadcasts of those tensors.
void inlineTerms(quip::AttentionOp op, size_t mostTerms);

/// Leaves the op a positive scale, which takes in the region's first factors.
/// Drops the terms that the region does not use, and a region that does
/// nothing.
void tidyChange(quip::AttentionOp op);

/// Turns masks that only depend on how far a key is from its query into the
/// op's attributes.
void takeBand(quip::AttentionOp op);
/// A band that the region's masks and the attributes keep the keys in.
quip::Band estimateBand(quip::AttentionOp op);

} // namespace quipc

#endif // QUIPC_LIB_ATTENTION_FORMULAS_H
