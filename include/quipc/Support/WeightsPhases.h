//===- WeightsPhases.h - Weight gradients that wait -------------*- C++ -*-===//
//
// No other stage waits for the gradients of a stage's weights. So a schedule
// may give their products turns of their own, after the backward pass has sent
// what it must. Until then their operands take memory.
//
//===----------------------------------------------------------------------===//

#ifndef QUIPC_SUPPORT_WEIGHTSPHASES_H
#define QUIPC_SUPPORT_WEIGHTSPHASES_H

#include "quipc/Support/Stages.h"

namespace quipc {

/// These follow all forward and backward phases.
inline int64_t getWeightsPhase(int64_t stage, int64_t stages) {
  return getBackwardPhase(0, stages) + 1 + stage;
}
inline bool isWeightsPhase(int64_t phase, int64_t stages) {
  return phase >= getWeightsPhase(0, stages);
}

/// Whether the function's schedule has such turns.
bool defersWeightGradients(mlir::func::FuncOp function);
/// Takes them out of a device's schedules. Tells whether there were any.
bool dropWeightsPhases(mlir::ModuleOp device);

} // namespace quipc

#endif // QUIPC_SUPPORT_WEIGHTSPHASES_H
