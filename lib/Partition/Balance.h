//===- Balance.h - Chooses where stages begin -------------------*- C++ -*-===//

#ifndef QUIPC_LIB_PARTITION_BALANCE_H
#define QUIPC_LIB_PARTITION_BALANCE_H

#include "ForwardPass.h"
#include "quipc/Analysis/CostModel.h"

namespace quipc {

struct Stage {
  size_t firstUnit;
  int64_t device;
};

struct Machine {
  int64_t devices, microBatches;
  /// None, or the bytes of each device.
  llvm::ArrayRef<int64_t> budgets;
  CostModel costs;
};

/// A pinned unit begins a stage on its device, and the units after it follow.
/// The devices that no pin names take over where that evens out the time within
/// their memory. Fails with a message if a device would be left with nothing.
mlir::FailureOr<llvm::SmallVector<Stage>>
balanceStages(llvm::ArrayRef<ForwardPass::Unit> units, const Machine &machine,
              mlir::Location location);

} // namespace quipc

#endif // QUIPC_LIB_PARTITION_BALANCE_H
