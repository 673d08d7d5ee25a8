//===- SharedKernels.h - One set of kernels for all devices -----*- C++ -*-===//

#ifndef QUIPC_LIB_PIPELINE_SHAREDKERNELS_H
#define QUIPC_LIB_PIPELINE_SHAREDKERNELS_H

#include "dialects/Exec/ExecOps.h"
#include "mlir/IR/BuiltinOps.h"

namespace quipc {

/// Renames the devices' kernels, so that two have one name exactly if they are
/// the same.
void shareKernels(mlir::ModuleOp module);

/// One kernel of each name.
llvm::SmallVector<qexec::KernelOp> listKernels(mlir::ModuleOp module);

} // namespace quipc

#endif // QUIPC_LIB_PIPELINE_SHAREDKERNELS_H
