//===- Timing.h - How a step's time should be spent -------------*- C++ -*-===//

#ifndef QUIPC_LIB_PIPELINE_TIMING_H
#define QUIPC_LIB_PIPELINE_TIMING_H

#include "mlir/IR/BuiltinOps.h"

namespace quipc {

/// Times are in nanoseconds, by the roofline model, with a GPU for each device.
struct StepTiming {
  struct Work {
    double time = 0;
    int64_t sentBytes = 0;
  };
  struct Span {
    int64_t device;
    /// "forward", "backward", "both", "weights" or "other".
    llvm::StringRef kind;
    std::optional<int64_t> microBatch;
    double begin, end;
  };

  /// The share of the devices' time that goes to waiting.
  double getBubble() const;

  double time = 0;
  /// A stage's work is its forward and backward passes; a device's is all.
  llvm::SmallVector<Work> stages, devices;
  std::vector<Span> spans;
};

/// For a module that has been through the whole pipeline.
StepTiming predictStep(mlir::ModuleOp module);

} // namespace quipc

#endif // QUIPC_LIB_PIPELINE_TIMING_H
