//===- Plan.h - What a step trains and needs --------------------*- C++ -*-===//

#ifndef QUIPC_LIB_PIPELINE_PLAN_H
#define QUIPC_LIB_PIPELINE_PLAN_H

#include "dialects/Quip/QuipOps.h"
#include "quipc/Pipeline/Pipeline.h"

namespace quipc {

/// Bytes on the device.
struct MemoryUse {
  int64_t getTotal() const {
    return parameters + gradients + optimizer + frozen + derived + inputs +
           links + overhead + arena;
  }

  int64_t parameters = 0, gradients = 0, optimizer = 0, frozen = 0, derived = 0,
          inputs = 0, links = 0, overhead = 0, arena = 0;
  /// The part of the overhead that grows with each program.
  int64_t graphs = 0;

  /// These lie on the host, and the total does not count them.
  struct Host {
    int64_t getTotal() const { return frozen + optimizer + arena; }

    int64_t frozen = 0, optimizer = 0, arena = 0;
  } host;
};

// These take a device's module whose buffers are packed.
MemoryUse measureMemory(mlir::ModuleOp device, const CompileOptions &options);
/// The step's work, without any waiting.
double estimateWork(mlir::ModuleOp device);

/// The states of all devices: replicas side by side, in the order of the model.
struct DeviceState {
  quip::StateOp state;
  size_t device;
};
std::vector<DeviceState> listStates(mlir::ModuleOp module);

} // namespace quipc

#endif // QUIPC_LIB_PIPELINE_PLAN_H
