//===- Plan.cpp - What a step trains and needs ----------------------------===//

#include "Plan.h"
#include "Timing.h"
#include "dialects/Exec/ExecOps.h"
#include "dialects/Quip/FixedPointOps.h"
#include "dialects/Quip/Fp8Ops.h"
#include "quipc/Analysis/CostModel.h"
#include "quipc/Sharding/Shards.h"
#include "quipc/Support/Names.h"
#include "quipc/Support/Stages.h"
#include "quipc/Target/Overhead.h"

using namespace mlir;
using namespace quipc;
namespace json = llvm::json;

/// What the program runs if no provider joins anything.
static SmallVector<Operation *> listSteps(func::FuncOp program) {
  SmallVector<Operation *> steps;
  for (Operation *command : program.getOps<qexec::CommandOpInterface>())
    llvm::append_range(steps, qexec::getSteps(command));
  return steps;
}

static void addOverhead(MemoryUse &use, ModuleOp module, int64_t ranks) {
  for (func::FuncOp program : module.getOps<func::FuncOp>())
    use.graphs += target::getGraphBytes(
        program.getName(), static_cast<int64_t>(llvm::range_size(
                               program.getOps<qexec::CommandOpInterface>())));
  use.overhead = target::getFixedOverheadBytes(ranks) + use.graphs;
  for (quip::StateOp state : module.getOps<quip::StateOp>())
    if (state.getSegment() >= qexec::kFirstModuleSegment && !state.getOnHost())
      use.overhead += target::getRoundingBytes(quip::bytesOf(state.getType()));
}

MemoryUse quipc::measureMemory(ModuleOp module, const CompileOptions &options) {
  MemoryUse use;
  std::array<int64_t, qexec::kFirstModuleSegment> segments = {};
  int64_t terms = 0;
  for (quip::StateOp state : module.getOps<quip::StateOp>()) {
    int64_t bytes = state.getCopies() * quip::bytesOf(state.getType()),
            segment = *state.getSegment();
    if (segment >= qexec::kFirstModuleSegment)
      (state.getOnHost() ? use.host.frozen : use.frozen) += bytes;
    else
      segments[segment] =
          std::max(segments[segment], *state.getOffset() + bytes);
    // The members of a bundle have one shard together.
    if (state.getWholeStart() > 0)
      continue;
    terms += state.getSumsInto() ? bytes : 0;
    if (state.getRole() == quip::Role::Parameter ||
        state.getRole() == quip::Role::WorkingCopy)
      use.parameters += bytes;
    if (state.getRole() == quip::Role::Gradient)
      use.gradients += bytes;
  }
  use.optimizer =
      segments[qexec::kStateSegment] - use.parameters - use.gradients;
  use.host.optimizer = segments[qexec::kHostStateSegment];
  use.host.arena = quip::kHostArenaBytes.getOr(module, 0);
  use.derived = segments[qexec::kDerivedSegment] +
                segments[qexec::kStatusSegment] - terms;
  use.gradients += terms;
  // A GPU receives the next batch beside the present one.
  use.inputs = segments[qexec::kInputsSegment] *
               (options.backend == Backend::Cuda ? 2 : 1);
  use.links = quip::kLinkBytes.getOr(module, 0);
  use.arena = quip::kArenaBytes.getOr(module, 0);
  if (options.backend == Backend::Cuda && options.countsOverhead)
    addOverhead(use, module, options.ranks);
  return use;
}

double quipc::estimateWork(ModuleOp device) {
  CostModel costs(device);
  return llvm::sum_of(llvm::map_range(
      device.lookupSymbol<func::FuncOp>(kStepProgram)
          .getOps<qexec::CommandOpInterface>(),
      [&](Operation *command) { return costs.estimateCommand(command); }));
}

std::vector<DeviceState> quipc::listStates(ModuleOp module) {
  std::vector<DeviceState> states;
  for (auto [number, device] : llvm::enumerate(getDeviceModules(module)))
    for (quip::StateOp state : device.getOps<quip::StateOp>())
      states.push_back({state, number});
  // The states that are added after the split keep their order.
  auto getKey = [](DeviceState entry) {
    return std::pair(
        entry.state.getNumber().value_or(std::numeric_limits<int64_t>::max()),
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
  for (StringRef path : quip::kStages.get(module)[stage].getModules())
    paths.push_back(path);
  return paths;
}

/// A provider's launches have replaced the call, unless a library makes it.
template <typename... Ops>
static bool runsOneOf(Operation *step) {
  if (auto call = dyn_cast<qexec::CallOp>(step))
    return isa<Ops...>(*call.getOp());
  auto launch = dyn_cast<qexec::LaunchOp>(step);
  qexec::WorkAttr work = launch ? launch.getWorkAttr() : nullptr;
  return work && ((work.getOp() == Ops::getOperationName()) || ...);
}

static json::Object describeDevice(ModuleOp module, size_t number,
                                   const CompileOptions &options) {
  json::Array general;
  for (quip::ObstacleAttr obstacle : quip::kGeneralAttentions.get(module))
    general.push_back(json::Object{{"location", obstacle.getLocation()},
                                   {"reason", obstacle.getReason()}});

  MemoryUse use = measureMemory(module, options);
  SmallVector<Operation *> steps =
      listSteps(module.lookupSymbol<func::FuncOp>(kStepProgram));
  int64_t copied = 0;
  llvm::erase_if(steps, [&](Operation *step) {
    auto copy = dyn_cast<qexec::HostCopyOp>(step);
    copied += copy ? copy.getSource().getType().getNumElements() : 0;
    return copy;
  });
  SymbolTable symbols(module);
  auto isGenerated = [&](Operation *step) {
    auto launch = dyn_cast<qexec::LaunchOp>(step);
    return launch && symbols.lookup<qexec::KernelOp>(launch.getKernel());
  };
  return json::Object{
      {"target", options.backend == Backend::Cuda ? "cuda" : "cpu"},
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
      {"decoded_bytes", quip::kDecodedBytes.getOr(module, 0)},
      {"arena_bytes", use.arena},
      {"host_budget", options.hostBudget / options.devices},
      {"host_bytes", use.host.getTotal()},
      {"host_frozen_bytes", use.host.frozen},
      {"host_optimizer_bytes", use.host.optimizer},
      {"host_arena_bytes", use.host.arena},
      {"copied_bytes", copied},
      {"state_layout", quip::kStateLayout.get(module).getValue()},
      {"peak_live_bytes", quip::kPeakLiveBytes.getOr(module, 0)},
      {"recomputed_ops", quip::kRecomputedOps.getOr(module, 0)},
      {"head_chunks", quip::kHeadChunks.getOr(module, 1)},
      {"row_chunks", quip::kRowChunks.getOr(module, 1)},
      {"kernels", steps.size()},
      {"generated_kernels", llvm::count_if(steps, isGenerated)},
      {"matmuls",
       llvm::count_if(steps, runsOneOf<quip::MatmulOp, quip::ScaledMatmulOp,
                                       quip::FixedMatmulOp>)},
      {"fused_attentions",
       llvm::count_if(steps, runsOneOf<quip::FusedAttentionOp>)},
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
    if (state.getRole() == quip::Role::Parameter && !state.getReplicaOf())
      trainable.push_back(json::Object{
          {"name", state.getDisplayName()},
          {"shape", json::Array(state.getWholeType().getShape())},
          {"dtype", llvm::formatv("{0}", state.getType().getElementType())}});
  return trainable;
}

static json::Array listFp8Weights(ModuleOp module) {
  json::Array weights;
  for (quip::WeightAttr weight : quip::kFp8Weights.get(module))
    weights.push_back(
        json::Object{{"name", weight.getName()},
                     {"shape", json::Array(weight.getShape().asArrayRef())}});
  return weights;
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
      {"precision",
       stringifyPrecision(quip::kPrecision.get(module).getValue())},
      {"micro_batches", quip::kMicroBatches.getOr(module, 1)},
      {"ranks", options.ranks},
      {"sharding", stringifySharding(getSharding(module))},
      {"gpu", options.backend == Backend::Cuda ? json::Value(options.card.name)
                                               : nullptr},
      {"dropout", quip::kDropout.has(module)},
      {"trainable", listTrainable(module)},
      {"fp8_weights", listFp8Weights(module)},
      {"predicted_ms", toMilliseconds(timing.time)},
      {"bubble", timing.getBubble()},
      {"stages", std::move(stages)},
      {"timeline", describeTimeline(timing)},
      {"devices", std::move(devices)}};
  return llvm::formatv("{0}", plan);
}
