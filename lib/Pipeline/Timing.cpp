//===- Timing.cpp - How a step's time should be spent ---------------------===//

#include "Timing.h"
#include "dialects/Exec/ExecOps.h"
#include "quipc/Analysis/CostModel.h"
#include "quipc/Partition/Simulation.h"
#include "quipc/Support/Names.h"
#include "quipc/Support/WeightsPhases.h"

using namespace mlir;
using namespace quipc;

double StepTiming::getBubble() const {
  double busy = 0;
  for (Work work : devices)
    busy += work.time;
  double bubble = 1 - busy / (time * static_cast<double>(devices.size()));
  return std::round(std::abs(bubble) * 1e6) / 1e6;
}

static StepTiming::Span beginSpan(int64_t device, quip::PartAttr part,
                                  int64_t stages, double begin) {
  if (part.getPhase() == quip::PartAttr::kNoPhase)
    return {device, "other", std::nullopt, begin, begin};
  return {device,
          part.getPhase() < stages - 1              ? "forward"
          : part.getPhase() == stages - 1           ? "both"
          : isWeightsPhase(part.getPhase(), stages) ? "weights"
                                                    : "backward",
          part.getMicroBatch(), begin, begin};
}

static void addDevice(StepTiming &timing, func::FuncOp step,
                      ArrayRef<double> beginnings) {
  int64_t device = std::ssize(timing.devices),
          stages = std::ssize(timing.stages);
  StepTiming::Work &all = timing.devices.emplace_back();
  CostModel costs(step);
  SmallVector<quip::PartAttr> parts = getParts(step);
  const quip::PartAttr *part = parts.begin(), *spanned = nullptr;
  for (auto [number, command] :
       llvm::enumerate(step.getOps<qexec::CommandOpInterface>())) {
    if (part + 1 != parts.end() &&
        part[1].getFirstCommand() == static_cast<int64_t>(number))
      ++part;
    double time = costs.estimateCommand(command);
    auto send = dyn_cast<qexec::SendOp>(*command);
    auto addTo = [&](StepTiming::Work &work) {
      work.time += time;
      work.sentBytes += send ? send.getData().getType().getNumElements() : 0;
    };
    addTo(all);
    if (int64_t phase = part->getPhase(); phase != quip::PartAttr::kNoPhase)
      addTo(timing.stages[isWeightsPhase(phase, stages)
                              ? phase - getWeightsPhase(0, stages)
                              : getStageOfPhase(phase, stages)]);
    if (qexec::isLink(command))
      continue;

    bool continues =
        spanned && timing.spans.back().end == beginnings[number] &&
        (spanned == part || std::max(spanned->getPhase(), part->getPhase()) ==
                                quip::PartAttr::kNoPhase);
    if (!continues)
      timing.spans.push_back(
          beginSpan(device, *part, stages, beginnings[number]));
    spanned = part;
    timing.spans.back().end = beginnings[number] + time;
    timing.time = std::max(timing.time, timing.spans.back().end);
  }
}

StepTiming quipc::predictStep(ModuleOp module) {
  StepTiming timing;
  timing.stages.resize(getStageDevices(module).size());
  FailureOr<Timeline> timeline = simulate(module, kStepProgram);
  assert(succeeded(timeline) && "the pipeline has verified the links");
  for (auto [device, beginnings] :
       llvm::zip_equal(getDeviceModules(module), *timeline))
    addDevice(timing, device.lookupSymbol<func::FuncOp>(kStepProgram),
              beginnings);
  return timing;
}
