//===- Annotations.h - What passes record for later ones --------*- C++ -*-===//

#ifndef QUIPC_SUPPORT_ANNOTATIONS_H
#define QUIPC_SUPPORT_ANNOTATIONS_H

#include "llvm/ADT/StringRef.h"

namespace quipc {

/// On the module: the training function draws random numbers.
inline constexpr llvm::StringLiteral kDropoutAttr = "quip.dropout";
/// On the module: [{location, reason}] for each attention that is not fused.
inline constexpr llvm::StringLiteral kGeneralAttentionsAttr =
    "quip.general_attentions";
/// On the module: the initial contents of the Hyperparameters state.
inline constexpr llvm::StringLiteral kHyperparametersAttr =
    "quip.hyperparameters";
/// On the module: the most bytes that temporaries need at once, and the arena's
/// size.
inline constexpr llvm::StringLiteral kPeakLiveBytesAttr =
    "qexec.peak_live_bytes";
inline constexpr llvm::StringLiteral kArenaBytesAttr = "qexec.arena_bytes";

/// On the module: what the training function does to save memory.
inline constexpr llvm::StringLiteral kRecomputedOpsAttr = "quip.recomputed_ops";
inline constexpr llvm::StringLiteral kHeadChunksAttr = "quip.head_chunks";
/// On the module: the bytes of weights that are kept decoded.
inline constexpr llvm::StringLiteral kDecodedBytesAttr = "quip.decoded_bytes";

/// On a state: the module buffer that an applied step copies it to.
inline constexpr llvm::StringLiteral kCommitsToAttr = "quip.commits_to";
/// On an IndexFault state: the valid range, and the Input that positions refer
/// to.
inline constexpr llvm::StringLiteral kIndexRangeAttr = "quip.index_range";
inline constexpr llvm::StringLiteral kIndexInputAttr = "quip.index_input";

/// Segments with fixed numbers. Each module tensor has one of its own after
/// these.
enum Segment : uint8_t {
  kStateSegment,
  kDerivedSegment,
  kInputsSegment,
  kStatusSegment,
  kArenaSegment,
  kFirstModuleSegment
};

/// Every buffer but the parts of slabs and batches starts at a multiple of
/// this.
inline constexpr int64_t kBufferAlignment = 256;

} // namespace quipc

#endif // QUIPC_SUPPORT_ANNOTATIONS_H
