//===- Plan.cpp - What a step trains and needs ----------------------------===//

#include "Plan.h"
#include "Timing.h"
#include "dialects/Quip/QuipOps.h"
#include "quipc/Partition/Simulation.h"
#include "quipc/Support/Annotations.h"
#include "quipc/Support/Manifest.h"
#include "quipc/Support/Stages.h"
#include "quipc/Target/Overhead.h"

using namespace mlir;
using namespace quipc;
namespace json = llvm::json;

static void addOverhead(MemoryUse &use, ModuleOp module, int64_t ranks) {
  for (func::FuncOp program : module.getOps<func::FuncOp>())
    use.graphs += target::getGraphBytes(
        program.getName(), static_cast<int64_t>(llvm::range_size(
                               program.getOps<qexec::CommandOpInterface>())));
  use.overhead = target::getFixedOverheadBytes(ranks) + use.graphs;
  for (quip::StateOp state : module.getOps<quip::StateOp>())
    if (state.getSegment() >= kFirstModuleSegment)
      use.overhead += target::getRoundingBytes(quip::bytesOf(state.getType()));
}

MemoryUse quipc::measureMemory(ModuleOp module, const CompileOptions &options) {
  MemoryUse use;
  std::array<int64_t, kFirstModuleSegment> segments = {};
  for (quip::StateOp state : module.getOps<quip::StateOp>()) {
    int64_t bytes = state.getCopies() * quip::bytesOf(state.getType()),
            segment = *state.getSegment();
    if (segment >= kFirstModuleSegment)
      use.frozen += bytes;
    else
      segments[segment] =
          std::max(segments[segment], *state.getOffset() + bytes);
    if (state.getRole() == quip::Role::Parameter ||
        state.getRole() == quip::Role::WorkingCopy)
      use.parameters += bytes;
    if (state.getRole() == quip::Role::Gradient)
      use.gradients += bytes;
  }
  use.optimizer = segments[kStateSegment] - use.parameters - use.gradients;
  use.derived = segments[kDerivedSegment] + segments[kStatusSegment];
  // A GPU receives the next batch beside the present one.
  use.inputs =
      segments[kInputsSegment] * (options.target == Target::Cuda ? 2 : 1);
  use.links = getCount(module, kLinkBytesAttr, 0);
  use.arena = getCount(module, kArenaBytesAttr, 0);
  if (options.target == Target::Cuda && options.countsOverhead)
    addOverhead(use, module, options.ranks);
  return use;
}

double quipc::estimateWork(ModuleOp device) {
  Roofline roofline(device);
  return llvm::sum_of(
      llvm::map_range(device.lookupSymbol<func::FuncOp>(kStepProgram)
                          .getOps<qexec::CommandOpInterface>(),
                      [&](Operation *command) {
                        return estimateCommandTime(command, roofline);
                      }));
}

std::vector<DeviceState> quipc::listStates(ModuleOp module) {
  std::vector<DeviceState> states;
  for (auto [number, device] : llvm::enumerate(getDeviceModules(module)))
    for (quip::StateOp state : device.getOps<quip::StateOp>())
      states.push_back({state, number});
  // The states that are added after the split keep their order.
  auto getKey = [](DeviceState entry) {
    return std::pair(
        getCount(entry.state, kNumberAttr, std::numeric_limits<int64_t>::max()),
        entry.device);
  };
  llvm::sort(states, [&](DeviceState lhs, DeviceState rhs) {
    return getKey(lhs) != getKey(rhs) ? getKey(lhs) < getKey(rhs)
                                      : lhs.state->isBeforeInBlock(rhs.state);
  });
  return states;
}

static json::Array listModules(ModuleOp module, size_t stage) {
  json::Array paths;
  for (StringRef path : cast<ArrayAttr>(module->getAttrOfType<ArrayAttr>(
                                            kStageModulesAttr)[stage])
                            .getAsValueRange<StringAttr>())
    paths.push_back(path);
  return paths;
}

static json::Object describeDevice(ModuleOp module, size_t number,
                                   const CompileOptions &options) {
  json::Array general;
  if (auto attentions =
          module->getAttrOfType<ArrayAttr>(kGeneralAttentionsAttr))
    for (auto attention : attentions.getAsRange<DictionaryAttr>())
      general.push_back(json::Object{
          {"location", attention.getAs<StringAttr>("location").str()},
          {"reason", attention.getAs<StringAttr>("reason").str()}});

  MemoryUse use = measureMemory(module, options);
  auto step = module.lookupSymbol<func::FuncOp>(kStepProgram);
  return json::Object{
      {"target", options.target == Target::Cuda ? "cuda" : "cpu"},
      {"memory_budget", options.memoryBudgets.empty()
                            ? std::nullopt
                            : std::optional(options.memoryBudgets[number])},
      {"total_bytes", use.getTotal()},
      {"parameter_bytes", use.parameters},
      {"gradient_bytes", use.gradients},
      {"optimizer_bytes", use.optimizer},
      {"frozen_bytes", use.frozen},
      {"derived_bytes", use.derived},
      {"input_bytes", use.inputs},
      {"link_bytes", use.links},
      {"overhead_bytes", use.overhead},
      {"decoded_bytes", getCount(module, kDecodedBytesAttr, 0)},
      {"arena_bytes", use.arena},
      {"peak_live_bytes", getCount(module, kPeakLiveBytesAttr, 0)},
      {"recomputed_ops", getCount(module, kRecomputedOpsAttr, 0)},
      {"head_chunks", getCount(module, kHeadChunksAttr, 1)},
      {"kernels", llvm::range_size(step.getOps<qexec::CommandOpInterface>())},
      {"generated_kernels", llvm::range_size(step.getOps<qexec::LaunchOp>())},
      {"matmuls", llvm::range_size(step.getOps<qexec::MatmulOp>())},
      {"fused_attentions",
       llvm::count_if(step.getOps<qexec::AttentionOp>(),
                      [](qexec::AttentionOp op) { return !op.isBackward(); })},
      {"general_attentions", std::move(general)}};
}

static double toMilliseconds(double time) {
  return std::round(time / 10) / 1e5;
}

static json::Array describeTimeline(const StepTiming &timing) {
  json::Array spans;
  for (const StepTiming::Span &span : timing.spans)
    spans.push_back(json::Object{{"device", span.device},
                                 {"kind", span.kind},
                                 {"micro_batch", span.microBatch},
                                 {"begin_ms", toMilliseconds(span.begin)},
                                 {"end_ms", toMilliseconds(span.end)}});
  return spans;
}

static json::Array listTrainable(ModuleOp module) {
  json::Array trainable;
  for (auto [state, device] : listStates(module))
    if (state.getRole() == quip::Role::Parameter &&
        !state->hasAttr(kReplicaOfAttr))
      trainable.push_back(json::Object{
          {"name", state.getDisplayName()},
          {"shape", json::Array(state.getType().getShape())},
          {"dtype", llvm::formatv("{0}", state.getType().getElementType())}});
  return trainable;
}

std::string quipc::describePlan(ModuleOp module,
                                const CompileOptions &options) {
  StepTiming timing = predictStep(module);
  auto addWork = [](json::Object object, StepTiming::Work work) {
    object["predicted_ms"] = toMilliseconds(work.time);
    object["sent_bytes"] = work.sentBytes;
    return object;
  };
  json::Array devices, stages;
  for (auto [number, device] : llvm::enumerate(getDeviceModules(module))) {
    json::Object described = addWork(describeDevice(device, number, options),
                                     timing.devices[number]);
    described["modules"] = json::Array();
    devices.push_back(std::move(described));
  }
  for (auto [number, device] : llvm::enumerate(getStageDevices(module))) {
    json::Array modules = listModules(module, number);
    json::Array &all = *devices[device].getAsObject()->getArray("modules");
    all.insert(all.end(), modules.begin(), modules.end());
    stages.push_back(addWork(
        json::Object{{"device", device}, {"modules", std::move(modules)}},
        timing.stages[number]));
  }
  json::Value plan = json::Object{
      {"precision", module->getAttrOfType<StringAttr>(kPrecisionAttr).str()},
      {"micro_batches", getCount(module, kMicroBatchesAttr, 1)},
      {"ranks", options.ranks},
      {"gpu", options.target == Target::Cuda ? json::Value(options.card.name)
                                             : nullptr},
      {"dropout", module->hasAttr(kDropoutAttr)},
      {"trainable", listTrainable(module)},
      {"predicted_ms", toMilliseconds(timing.time)},
      {"bubble", timing.getBubble()},
      {"stages", std::move(stages)},
      {"timeline", describeTimeline(timing)},
      {"devices", std::move(devices)}};
  return llvm::formatv("{0}", plan);
}
