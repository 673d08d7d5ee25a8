//===- Schedule.h - One forward, one backward -------------------*- C++ -*-===//
//
// Phase p of micro-batch m runs at tick m + delay(p), and within a tick the
// phases run in order. Delays never fall from one phase to the next, so this is
// one order in which everything could run. Each device keeps to it.
//
// Stage s computes its weights' gradients s ticks after its backward pass. It
// then holds about as much as the first stage does, and has work left for the
// time in which the last micro-batch goes back to that one.
//
//===----------------------------------------------------------------------===//

#ifndef QUIPC_LIB_PARTITION_SCHEDULE_H
#define QUIPC_LIB_PARTITION_SCHEDULE_H

#include "dialects/Quip/Annotations.h"

namespace quipc {

class PipelineSchedule {
public:
  PipelineSchedule(llvm::ArrayRef<int64_t> stageDevices, int64_t microBatches,
                   bool hasBackward);

  llvm::SmallVector<quip::TurnAttr> getOrder(mlir::MLIRContext *context,
                                             int64_t device) const;
  int64_t getInFlight(int64_t device) const;
  /// With this many, a channel between two phases keeps no sender waiting.
  int64_t getSlots(int64_t from, int64_t to) const;

private:
  struct Phase {
    int64_t device, delay;
  };

  /// Those of the weights come last, if there are any.
  llvm::SmallVector<Phase> phases;
  size_t passPhases = 0;
  int64_t microBatches;
};

} // namespace quipc

#endif // QUIPC_LIB_PARTITION_SCHEDULE_H
