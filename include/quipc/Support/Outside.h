//===- Outside.h - Trainable tensors outside the model ----------*- C++ -*-===//

#ifndef QUIPC_SUPPORT_OUTSIDE_H
#define QUIPC_SUPPORT_OUTSIDE_H

#include "llvm/ADT/StringRef.h"

namespace quipc {

/// On a parameter that is not the model's, and only wants its gradient. That is
/// neither clipped nor counted in the norm, and `quip-add-optimizer` makes the
/// parameter a frozen tensor, so that it stays in its owner's memory.
inline constexpr llvm::StringLiteral kOutsideAttr = "quip.outside";

} // namespace quipc

#endif // QUIPC_SUPPORT_OUTSIDE_H
