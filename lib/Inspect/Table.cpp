//===- Table.cpp - The plan as text ---------------------------------------===//

#include "Report.h"
#include "llvm/Support/FormatVariadic.h"

using namespace llvm;
using namespace quipc;

static constexpr size_t kLargestShown = 5;

static std::string countOf(uint64_t count, StringRef one, StringRef many) {
  return formatv("{0:N} {1}", count, count == 1 ? one : many);
}

static std::string describeBytes(uint64_t bytes) {
  constexpr std::array kUnits = {"B  ", "KiB", "MiB", "GiB",
                                 "TiB", "PiB", "EiB"};
  unsigned unit = Log2_64(bytes | 1) / 10;
  if (unit == 0)
    return formatv("{0} {1}", bytes, kUnits[0]);
  return formatv(
      "{0:F2} {1}",
      std::ldexp(static_cast<double>(bytes), -10 * static_cast<int>(unit)),
      kUnits[unit]);
}

std::vector<std::string> quipc::describeStep(const Report &report) {
  const PlanSummary &plan = report.plan;
  std::string target = plan.target;
  if (report.artifact.target == fb::Target::Cuda)
    target += formatv(" (sm_{0})", report.artifact.gpu_arch);
  std::vector<std::string> lines = {
      formatv("{0}, {1}, {2}; trains {3} with {4}", target, plan.precision,
              countOf(plan.microBatches, "micro-batch", "micro-batches"),
              countOf(plan.trainableTensors, "tensor", "tensors"),
              countOf(plan.trainableElements, "element", "elements")),
      formatv("{0} a step: {1:N} generated, {2}, {3}",
              countOf(plan.kernels, "kernel", "kernels"), plan.generatedKernels,
              countOf(plan.matmuls, "matrix product", "matrix products"),
              countOf(plan.fusedAttentions, "fused attention",
                      "fused attentions"))};
  if (plan.recomputedOps > 0)
    lines.push_back(countOf(plan.recomputedOps, "op is", "ops are") +
                    " recomputed to save memory");
  if (plan.headChunks > 1)
    lines.push_back(
        formatv("the output head runs in {0} chunks", plan.headChunks));
  if (!plan.generalAttentions.empty())
    lines.push_back(countOf(plan.generalAttentions.size(), "attention takes",
                            "attentions take") +
                    " the general path; the first is " +
                    plan.generalAttentions.front());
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
    out << formatv("  {0,11}  {1}: {2} x {3}\n",
                   describeBytes(buffers.bytes * buffers.count), buffers.path,
                   buffers.count, buffers.type);
}

void quipc::writeTable(const Report &report, raw_ostream &out) {
  out << report.fileName << "\n";
  for (const std::string &line : describeStep(report))
    out << "  " << line << "\n";

  const PlanSummary &plan = report.plan;
  auto writeRow = [&](StringRef name, uint64_t bytes) {
    out << formatv("  {0,11}  {1}\n", describeBytes(bytes), name);
  };
  out << "\nMemory\n";
  for (auto [name, bytes] : plan.fixedParts)
    writeRow(name, bytes);
  writeRow("arena, with at most " +
               StringRef(describeBytes(plan.peakLiveBytes)).rtrim().str() +
               " in use",
           plan.arenaBytes);
  writeRow("total", plan.totalBytes);
  if (plan.budget)
    writeRow("budget", *plan.budget);

  for (const auto &program : report.artifact.programs)
    if (program->name == "step")
      writeLargest(*program, out);
}
