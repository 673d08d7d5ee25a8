//===- Plan.h - What a step trains and needs --------------------*- C++ -*-===//

#ifndef QUIPC_LIB_PIPELINE_PLAN_H
#define QUIPC_LIB_PIPELINE_PLAN_H

#include "quipc/Pipeline/Pipeline.h"

namespace quipc {

/// Bytes on the device.
struct MemoryUse {
  int64_t getTotal() const {
    return parameters + gradients + optimizer + frozen + derived + inputs +
           arena;
  }

  int64_t parameters = 0, gradients = 0, optimizer = 0, frozen = 0, derived = 0,
          inputs = 0, arena = 0;
};

/// For a module whose buffers are packed.
MemoryUse measureMemory(mlir::ModuleOp module, Target target);

} // namespace quipc

#endif // QUIPC_LIB_PIPELINE_PLAN_H
