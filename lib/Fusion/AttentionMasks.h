//===- AttentionMasks.h - Reads the masks that exports spell out --*- C++
//-*-===//

#ifndef QUIPC_LIB_FUSION_ATTENTIONMASKS_H
#define QUIPC_LIB_FUSION_ATTENTIONMASKS_H

#include "quipc/Transforms/StepEditor.h"

namespace quipc {

/// Floats that are 0 where a query sees a key, and `penalty` elsewhere.
struct TwoLevels {
  static std::optional<TwoLevels> match(Inserter &b, mlir::Value floats);

  mlir::Value visible;
  double penalty;
};

/// A boolean [batch, heads, queries, keys] mask, as a conjunction of
/// conditions. Those that always hold do not count.
struct MaskConditions {
  static MaskConditions of(mlir::Value mask);

  bool hasCausal = false, hasOthers = false;
};

} // namespace quipc

#endif // QUIPC_LIB_FUSION_ATTENTIONMASKS_H
