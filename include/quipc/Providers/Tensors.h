//===- Tensors.h - A call's tensors, as kernels see them --------*- C++ -*-===//

#ifndef QUIPC_PROVIDERS_TENSORS_H
#define QUIPC_PROVIDERS_TENSORS_H

#include "dialects/Exec/ExecOps.h"

namespace quipc {

/// All or part of a command's operand. Null for an absent operand.
struct Tensor {
  Tensor(mlir::Value view = {})
      : view(view), layout(view ? qexec::getLayoutOf(view) : StridedLayout()) {}

  explicit operator bool() const { return static_cast<bool>(view); }
  mlir::Type getElement() const {
    return llvm::cast<mlir::MemRefType>(view.getType()).getElementType();
  }
  /// The bytes from its view's first element to its own.
  int64_t getStart() const;
  /// Whether its address is a multiple of this, which divides 16, in every
  /// micro-batch.
  bool isAligned(int64_t bytes) const;

  mlir::Value view;
  /// In the view's buffer.
  StridedLayout layout;
};

/// Where an operand or a result of the call's op lies. Null for a null value.
Tensor findTensor(qexec::CallOp call, mlir::Value value);

/// Those of a `quip.matmul`, a `quip.scaled_matmul` or a `quip.fixed_matmul`,
/// with each matrix as a batch, and the rhs as k x n.
struct GemmTensors {
  explicit GemmTensors(qexec::CallOp call);

  Tensor lhs, rhs, addend, result;
  /// Vectors, for 8 bits only.
  Tensor lhsScales, rhsScale;
  /// For fixed point only, where `lhs` has the high bytes.
  Tensor lowBytes, rowOffsets, columnOffsets;
};

/// Those of either pass of fused attention, with the gradients apart.
struct AttentionTensors {
  explicit AttentionTensors(qexec::CallOp call);

  Tensor query, key, value, spans, sink, seed, output, stats;
  llvm::SmallVector<Tensor> terms;
  Tensor gradOutput, gradQuery, gradKey, gradValue, gradTerm;
};

} // namespace quipc

#endif // QUIPC_PROVIDERS_TENSORS_H
