//===- Simulation.h - Plays a program through on all devices ----*- C++ -*-===//

#ifndef QUIPC_PARTITION_SIMULATION_H
#define QUIPC_PARTITION_SIMULATION_H

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/IR/BuiltinOps.h"

namespace quipc {

/// When each command begins, for each device.
using Timeline = std::vector<std::vector<double>>;

/// Runs each device's commands one after another, through channels with their
/// real number of slots. Fails with a message if devices would wait for ever,
/// or a message would be left over or reach the wrong receive.
mlir::FailureOr<Timeline> simulate(mlir::ModuleOp module,
                                   llvm::StringRef program);

} // namespace quipc

#endif // QUIPC_PARTITION_SIMULATION_H
