//===- Bundles.h - Parameters that passes treat as one ----------*- C++ -*-===//

#ifndef QUIPC_SUPPORT_BUNDLES_H
#define QUIPC_SUPPORT_BUNDLES_H

#include "llvm/ADT/StringRef.h"

namespace quipc {

/// On a parameter that is several of the module's, joined along dimension 0:
/// their names, and their sizes along it. `quip-lay-out-state` takes it apart
/// again, with its gradient and its optimizer state.
inline constexpr llvm::StringLiteral kMemberNamesAttr = "quip.member_names";
inline constexpr llvm::StringLiteral kMemberRowsAttr = "quip.member_rows";

} // namespace quipc

#endif // QUIPC_SUPPORT_BUNDLES_H
