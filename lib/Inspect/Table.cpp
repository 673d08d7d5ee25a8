//===- Table.cpp - The plan as text ---------------------------------------===//

#include "Report.h"
#include "quipc/Support/Bytes.h"
#include "quipc/Target/Cards.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"

using namespace llvm;
using namespace quipc;

static constexpr size_t kLargestShown = 5;

static std::string countOf(uint64_t count, StringRef one, StringRef many) {
  return formatv("{0:N} {1}", count, count == 1 ? one : many);
}

/// With the units in one column.
static std::string alignBytes(uint64_t bytes) {
  return formatv("{0,11}", describeBytes(bytes) + (bytes < 1024 ? "  " : ""));
}

std::string quipc::describeModules(ArrayRef<std::string> paths) {
  SmallVector<std::string> runs;
  while (!paths.empty()) {
    auto splitNumber = [](StringRef path) {
      StringRef stem = path.rtrim("0123456789");
      uint64_t number = 0;
      bool isNumbered = (stem.empty() || stem.ends_with('.')) &&
                        to_integer(path.substr(stem.size()), number, 10);
      return std::pair(isNumbered ? stem : path, number);
    };
    auto [stem, first] = splitNumber(paths.front());
    size_t count = 1;
    while (count < paths.size() &&
           splitNumber(paths[count]) == std::pair(stem, first + count))
      ++count;
    runs.push_back(describeModule(paths.front()) +
                   (count > 1 ? " to " + utostr(first + count - 1) : ""));
    paths = paths.drop_front(count);
  }
  return join(runs, ", ");
}

std::vector<std::string> quipc::describeStep(const Report &report) {
  const PlanSummary &plan = report.plan;
  const DeviceSummary &first = plan.devices.front();
  auto sum = [&](uint64_t DeviceSummary::*field) {
    return sum_of(map_range(plan.devices, std::mem_fn(field)), uint64_t{0});
  };
  std::string machine = first.target;
  if (report.artifact.target == fb::Target::Cuda)
    machine += formatv(" (sm_{0})", report.artifact.gpu_arch);
  if (plan.devices.size() > 1)
    machine += formatv(", {0} devices", plan.devices.size());
  if (report.artifact.ranks > 1)
    machine += formatv(", {0} ranks", report.artifact.ranks);
  std::vector<std::string> lines = {
      formatv("{0}, {1}, {2}; trains {3} with {4}", machine, plan.precision,
              countOf(plan.microBatches, "micro-batch", "micro-batches"),
              countOf(plan.trainableTensors, "tensor", "tensors"),
              countOf(plan.trainableElements, "element", "elements")),
      formatv("{0} a step: {1:N} generated, {2}, {3}",
              countOf(sum(&DeviceSummary::kernels), "kernel", "kernels"),
              sum(&DeviceSummary::generatedKernels),
              countOf(sum(&DeviceSummary::matmuls), "matrix product",
                      "matrix products"),
              countOf(sum(&DeviceSummary::fusedAttentions), "fused attention",
                      "fused attentions"))};
  if (StringRef sharded =
          StringSwitch<StringRef>(plan.sharding)
              .Case("optimizer", "the optimizer's state")
              .Case("gradients", "the optimizer's state and the gradients")
              .Case("weights",
                    "the optimizer's state, the gradients and the weights")
              .Default("");
      !sharded.empty())
    lines.push_back("the ranks shard " + sharded.str());
  if (uint64_t count = sum(&DeviceSummary::recomputedOps))
    lines.push_back(countOf(count, "op is", "ops are") +
                    " recomputed to save memory");
  if (first.headChunks > 1)
    lines.push_back(
        formatv("the output head runs in {0} chunks", first.headChunks));
  if (first.rowChunks > 1)
    lines.push_back(formatv("the MLPs run in {0} chunks", first.rowChunks));
  if (uint64_t bytes = sum(&DeviceSummary::hostBytes))
    lines.push_back(describeBytes(bytes) +
                    " lie in the host's pinned memory, and a step copies " +
                    describeBytes(sum(&DeviceSummary::copiedBytes)));
  if (uint64_t bytes = sum(&DeviceSummary::decodedBytes))
    lines.push_back(describeBytes(bytes) + " of weights are kept decoded");
  if (!first.generalAttentions.empty())
    lines.push_back(countOf(first.generalAttentions.size(), "attention takes",
                            "attentions take") +
                    " the general path; the first is " +
                    first.generalAttentions.front());
  if (plan.stages.size() > 1)
    lines.push_back(formatv("predicted with one {0} for each device: {1:F2} ms "
                            "a step, {2:P1} of it waiting",
                            plan.gpu.value_or(target::getDefaultCard().name),
                            plan.milliseconds, plan.bubble));
  else if (plan.gpu)
    lines.push_back(formatv("predicted for the {0}: {1:F2} ms a step",
                            *plan.gpu, plan.milliseconds));
  return lines;
}

static void writeLargest(const fb::ProgramT &step, raw_ostream &out) {
  Profile profile = computeProfile(step);
  if (profile.buffersAtPeak.empty())
    return;
  out << formatv(
      "\nLargest temporaries at the step's peak (command {0:N} of {1:N})\n",
      profile.peak + 1, profile.live.size());
  for (const Profile::Buffers &buffers :
       ArrayRef(profile.buffersAtPeak).take_front(kLargestShown))
    out << formatv("  {0}  {1}: {2} x {3}\n",
                   alignBytes(buffers.bytes * buffers.count), buffers.path,
                   buffers.count, buffers.type);
}

static void writeStages(const PlanSummary &plan, raw_ostream &out) {
  out << "\nStage  Device  Predicted time         Sent  Modules\n";
  for (auto [number, stage] : enumerate(plan.stages))
    out << formatv("{0,5}  {1,6}  {2,11:F2} ms  {3}  {4}\n", number,
                   stage.device, stage.milliseconds,
                   alignBytes(stage.sentBytes), describeModules(stage.modules));
}

static void writeMemory(const DeviceSummary &device, raw_ostream &out) {
  auto writeRow = [&](StringRef name, uint64_t bytes) {
    out << "  " << alignBytes(bytes) << "  " << name << "\n";
  };
  for (auto [name, bytes] : device.fixedParts)
    if (bytes > 0 || name != "links")
      writeRow(name, bytes);
  writeRow("arena, with at most " + describeBytes(device.peakLiveBytes) +
               " in use",
           device.arenaBytes);
  writeRow("total", device.totalBytes);
  if (device.budget)
    writeRow("budget", *device.budget);
}

void quipc::writeTable(const Report &report, raw_ostream &out) {
  out << report.fileName << "\n";
  for (const std::string &line : describeStep(report))
    out << "  " << line << "\n";
  bool isSplit = report.plan.devices.size() > 1;
  if (isSplit)
    writeStages(report.plan, out);
  for (auto [number, device] : enumerate(report.plan.devices)) {
    out << "\nMemory" << (isSplit ? " of device " + utostr(number) : "")
        << "\n";
    writeMemory(device, out);
    for (const auto &program : report.artifact.programs)
      if (program->name == "step" && program->device == number)
        writeLargest(*program, out);
  }
}
