//===- RowTransforms.h - The room that Hadamard transforms take -*- C++ -*-===//

#ifndef QUIPC_LIB_FUSION_ROWTRANSFORMS_H
#define QUIPC_LIB_FUSION_ROWTRANSFORMS_H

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

} // namespace quipc

#endif // QUIPC_LIB_FUSION_ROWTRANSFORMS_H
