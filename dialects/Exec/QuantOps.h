//===- QuantOps.h - What kernels of quantized layers hold -------*- C++ -*-===//

#ifndef QUIPC_DIALECTS_EXEC_QUANTOPS_H
#define QUIPC_DIALECTS_EXEC_QUANTOPS_H

#include "dialects/Exec/ExecOps.h"

#define GET_OP_CLASSES
#include "dialects/Exec/QuantOps.h.inc"

namespace quipc::qexec {

/// On a store of an element: where it goes instead, as a map of the row and the
/// column.
inline constexpr llvm::StringLiteral kPositionAttr = "qexec.position";

} // namespace quipc::qexec

#endif // QUIPC_DIALECTS_EXEC_QUANTOPS_H
