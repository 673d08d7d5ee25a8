//===- Schedule.cpp - One forward, one backward ---------------------------===//

#include "Schedule.h"
#include "quipc/Support/WeightsPhases.h"

using namespace mlir;
using namespace quipc;

/// A tick is one forward and one backward pass of a stage.
static constexpr int64_t kForwardsPerTick = 3;
static constexpr int64_t kNoDevice = -1;

PipelineSchedule::PipelineSchedule(ArrayRef<int64_t> stageDevices,
                                   int64_t microBatches, bool hasBackward)
    : microBatches(microBatches) {
  int64_t stages = std::ssize(stageDevices), delay = 0;
  DenseMap<int64_t, int64_t> lastStages;
  for (int64_t phase : llvm::seq(hasBackward ? 2 * stages - 1 : stages)) {
    int64_t device = stageDevices[getStageOfPhase(phase, stages)];
    // A device that a micro-batch comes back to goes on with others meanwhile.
    if (phase >= stages)
      ++delay;
    else if (lastStages.contains(device))
      delay += llvm::divideCeilSigned(phase - lastStages[device] - 1,
                                      hasBackward ? kForwardsPerTick : 1);
    lastStages[device] = phase;
    phases.push_back({device, delay});
  }
  passPhases = phases.size();
  if (!hasBackward || !llvm::equal(stageDevices, llvm::seq(stages)))
    return;
  // The first stage sends nothing back, so it would gain nothing.
  for (int64_t stage : llvm::seq(stages))
    phases.push_back({stage == 0 ? kNoDevice : stage,
                      phases[getBackwardPhase(stage, stages)].delay + stage});
}

SmallVector<quip::TurnAttr>
PipelineSchedule::getOrder(mlir::MLIRContext *context, int64_t device) const {
  SmallVector<quip::TurnAttr> order;
  for (int64_t tick : llvm::seq(microBatches + phases.back().delay))
    for (auto [number, phase] : llvm::enumerate(phases))
      if (int64_t microBatch = tick - phase.delay; phase.device == device &&
                                                   microBatch >= 0 &&
                                                   microBatch < microBatches)
        order.push_back(quip::TurnAttr::get(
            context, static_cast<int64_t>(number), microBatch));
  return order;
}

int64_t PipelineSchedule::getInFlight(int64_t device) const {
  SmallVector<Phase> own = llvm::filter_to_vector(
      ArrayRef(phases).take_front(passPhases),
      [&](Phase phase) { return phase.device == device; });
  return std::min(own.back().delay - own.front().delay + 1, microBatches);
}

int64_t PipelineSchedule::getSlots(int64_t from, int64_t to) const {
  return std::min(
      std::max<int64_t>(phases[to].delay - phases[from].delay + 1, 2),
      microBatches);
}
