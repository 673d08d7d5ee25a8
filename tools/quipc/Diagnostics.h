//===- Diagnostics.h - Messages for people and for programs -----*- C++ -*-===//

#ifndef QUIPC_TOOLS_QUIPC_DIAGNOSTICS_H
#define QUIPC_TOOLS_QUIPC_DIAGNOSTICS_H

#include "mlir/IR/Diagnostics.h"

namespace quipc {

/// Writes the message with its module path and source line to standard error;
/// with `asJson`, as one line of JSON.
void printDiagnostic(mlir::Diagnostic &diagnostic, bool asJson);

} // namespace quipc

#endif // QUIPC_TOOLS_QUIPC_DIAGNOSTICS_H
