//===- Passes.h - All of quipc's passes -------------------------*- C++ -*-===//

#ifndef QUIPC_PASSES_H
#define QUIPC_PASSES_H

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/IR/BuiltinOps.h"
#include "mlir/Pass/Pass.h"

namespace quipc {

#define GEN_PASS_DECL
#include "quipc/Passes.h.inc"

/// Attaches the derivative rules that `quip-differentiate` uses.
void registerVjpRules(mlir::DialectRegistry &registry);

} // namespace quipc

#endif // QUIPC_PASSES_H
