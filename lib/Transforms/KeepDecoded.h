//===- KeepDecoded.h - Spends spare memory on dense weights -----*- C++ -*-===//

#ifndef QUIPC_LIB_TRANSFORMS_KEEPDECODED_H
#define QUIPC_LIB_TRANSFORMS_KEEPDECODED_H

#include "quipc/Transforms/StepEditor.h"

namespace quipc {

/// Has `refresh` decode as many of the functions' quantized weights as fit in
/// `mostBytes`, and gives their bytes.
int64_t keepDecodedWeights(StepEditor &editor,
                           llvm::ArrayRef<mlir::func::FuncOp> functions,
                           int64_t mostBytes);

} // namespace quipc

#endif // QUIPC_LIB_TRANSFORMS_KEEPDECODED_H
