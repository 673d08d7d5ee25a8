//===- Fp8Ops.h - Products of 8-bit floats ----------------------*- C++ -*-===//

#ifndef QUIPC_DIALECTS_QUIP_FP8OPS_H
#define QUIPC_DIALECTS_QUIP_FP8OPS_H

#include "dialects/Quip/Codecs.h"
#include "dialects/Quip/QuipOps.h"

#define GET_OP_CLASSES
#include "dialects/Quip/Fp8Ops.h.inc"

namespace quipc::quip {

inline constexpr int64_t kFp8Multiple = 16;
/// A narrower weight does not fill one step of the tensor cores.
inline constexpr int64_t kLeastFp8Size = 128;

/// `acceptLayout` for kernels that take dense operands, a vector at a time.
bool acceptDenseVectors(mlir::Value operand, StridedLayout &layout);

/// The rows that a result of `quip.sort_rows` lists.
inline int64_t countRoutedRows(mlir::Value table, int64_t groups) {
  return (sizeOf(table) - groups - 1) / 2;
}

/// The mark of which `value` is a view, or null.
inline Fp8OperandOp findFp8Mark(mlir::Value value) {
  while (isView(value.getDefiningOp()))
    value = value.getDefiningOp()->getOperand(0);
  return value.getDefiningOp<Fp8OperandOp>();
}

} // namespace quipc::quip

#endif // QUIPC_DIALECTS_QUIP_FP8OPS_H
