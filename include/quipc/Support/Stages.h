//===- Stages.h - What passes record of a partitioned step ------*- C++ -*-===//
//
// A stage is a stretch of the forward pass on one device. A loss function runs
// in phases: with S stages, phase s is the forward pass of stage s, and phase
// 2 (S - 1) - s its backward pass. The last stage does both in one phase.
//
//===----------------------------------------------------------------------===//

#ifndef QUIPC_SUPPORT_STAGES_H
#define QUIPC_SUPPORT_STAGES_H

#include "dialects/Quip/Annotations.h"

namespace quipc {

/// Each device's module. A module that was not split is its only device's.
llvm::SmallVector<mlir::ModuleOp> getDeviceModules(mlir::ModuleOp module);
llvm::SmallVector<int64_t> getStageDevices(mlir::ModuleOp module);
/// At least one.
llvm::SmallVector<quip::PartAttr> getParts(mlir::func::FuncOp program);

inline int64_t getBackwardPhase(int64_t stage, int64_t stages) {
  return 2 * (stages - 1) - stage;
}
inline int64_t getStageOfPhase(int64_t phase, int64_t stages) {
  return std::min(phase, getBackwardPhase(phase, stages));
}

} // namespace quipc

#endif // QUIPC_SUPPORT_STAGES_H
