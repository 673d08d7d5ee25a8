//===- HostCandidates.h - The states that could lie on the host -*- C++ -*-===//

#ifndef QUIPC_MEMORY_HOSTCANDIDATES_H
#define QUIPC_MEMORY_HOSTCANDIDATES_H

#include "dialects/Quip/QuipOps.h"
#include "mlir/IR/BuiltinOps.h"

namespace quipc {

/// Whole states that are still on the device, by the kinds of
/// `quip-place-on-host`, each in the order in which they would go.
struct HostCandidates {
  llvm::SmallVector<quip::StateOp> idle, optimizer, frozen;
};

/// For a device's module that has its optimizer, and is not yet fused.
HostCandidates findHostCandidates(mlir::ModuleOp module);

} // namespace quipc

#endif // QUIPC_MEMORY_HOSTCANDIDATES_H
