//===- RowTransforms.h - The room that Hadamard transforms take -*- C++ -*-===//

#ifndef QUIPC_LIB_FUSION_ROWTRANSFORMS_H
#define QUIPC_LIB_FUSION_ROWTRANSFORMS_H

#include "dialects/Quip/HadamardMatrix.h"
#include "dialects/Quip/QuantOps.h"

namespace quipc {

/// A kernel holds a whole row in shared memory. With its padding, one of this
/// size fits the 99 KiB that every supported card gives a block.
inline constexpr int64_t kMostRowBytes = 88 << 10;

/// Tensor cores work in place, but f64 needs a second row.
inline int64_t getRowBytes(quip::HadamardOp op) {
  mlir::Type element = quip::elementOf(op);
  return quip::shapeOf(op).back() * quip::elementBytes(element) *
         (element.isF64() ? 2 : 1);
}

/// Several rows may take this much, with their padding.
inline constexpr int64_t kMostPaddedBytes = 96 << 10;

/// At least what HadamardPlan.cpp gives it on a GPU.
inline int64_t getPaddedBytes(quip::HadamardOp op) {
  constexpr int64_t kTile = 16, kLongestPiece = 256, kPaddingBytes = 16;
  int64_t length = quip::shapeOf(op).back(),
          piece =
              std::min(length / *quip::getFactorOrder(length), kLongestPiece);
  if (piece < kTile || quip::elementOf(op).isF64())
    return 2 * length * int64_t{sizeof(double)};
  return llvm::divideCeilSigned(length / piece, kTile) * kTile *
         (piece * quip::elementBytes(quip::elementOf(op)) + kPaddingBytes);
}

} // namespace quipc

#endif // QUIPC_LIB_FUSION_ROWTRANSFORMS_H
