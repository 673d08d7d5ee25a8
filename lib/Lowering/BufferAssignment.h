//===- BufferAssignment.h - Which tensors share memory ----------*- C++ -*-===//

#ifndef QUIPC_LIB_LOWERING_BUFFERASSIGNMENT_H
#define QUIPC_LIB_LOWERING_BUFFERASSIGNMENT_H

#include "KernelLibrary.h"
#include "quipc/Transforms/StepEditor.h"

namespace quipc {

/// A result in neither map gets a temporary of its own.
struct BufferAssignment {
  /// Results that are computed straight into a state.
  llvm::DenseMap<mlir::Value, quip::StateOp> states;
  /// Results that overwrite an operand's temporary.
  llvm::DenseMap<mlir::Value, mlir::Value> overwritten;
};

/// Where a state's old value is still needed when the new one is computed, this
/// adds a copy to the end of the function. All fusions must have kernels.
BufferAssignment assignBuffers(mlir::func::FuncOp function, StepEditor &editor,
                               KernelLibrary &kernels);

} // namespace quipc

#endif // QUIPC_LIB_LOWERING_BUFFERASSIGNMENT_H
