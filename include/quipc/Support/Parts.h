//===- Parts.h - How a batch is divided -------------------------*- C++ -*-===//
//
// A part is what one run of a loss function sees: one micro-batch of one rank.
//
//===----------------------------------------------------------------------===//

#ifndef QUIPC_SUPPORT_PARTS_H
#define QUIPC_SUPPORT_PARTS_H

#include "llvm/ADT/StringRef.h"

namespace quipc {

/// On the module: "average" or "sum" of the parts' own losses. Without it the
/// loss is the unsplit batch's.
inline constexpr llvm::StringLiteral kAccumulateAttr = "quip.accumulate";

/// On a function that was traced for the unsplit batch of all ranks: the rows
/// of one rank's batch, and those of a micro-batch.
inline constexpr llvm::StringLiteral kUnsplitRowsAttr = "quip.unsplit_rows";
/// On a function whose batch ends in a short micro-batch: the function for that
/// one, which runs next and adds to the same totals.
inline constexpr llvm::StringLiteral kContinuedByAttr = "quip.continued_by";
/// On that other function.
inline constexpr llvm::StringLiteral kContinuesAttr = "quip.continues";
/// On an input without rows, which every part sees whole.
inline constexpr llvm::StringLiteral kSharedInputAttr = "quip.shared";

/// On a `quip.dropout` that all parts must agree on: the state with its key.
inline constexpr llvm::StringLiteral kRandomKeyAttr = "quip.key";
/// On the i64 state in which the runtime puts the process's rank.
inline constexpr llvm::StringLiteral kRankAttr = "quip.rank";

} // namespace quipc

#endif // QUIPC_SUPPORT_PARTS_H
