//===- SpelledAttention.h - Attention as GEMMs and a softmax ----*- C++ -*-===//

#ifndef QUIPC_LIB_ATTENTION_SPELLEDATTENTION_H
#define QUIPC_LIB_ATTENTION_SPELLEDATTENTION_H

#include "quipc/Transforms/StepEditor.h"

namespace quipc {

struct SpelledAttention {
  /// Builds the same as one op, before the GEMM with the values. Until
  /// `replace`, nothing uses that op.
  static std::optional<SpelledAttention> match(quip::SoftmaxOp softmax);

  void replace();

  quip::AttentionOp attention;
  quip::MatmulOp mixing;
};

} // namespace quipc

#endif // QUIPC_LIB_ATTENTION_SPELLEDATTENTION_H
