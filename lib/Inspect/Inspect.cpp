//===- Inspect.cpp - Reads an artifact and its plan -----------------------===//

#include "quipc/Inspect/Inspect.h"
#include "Report.h"
#include "quipc/Format/Verifier.h"
#include "quipc/Support/JsonText.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/Path.h"

#include <numeric>

using namespace llvm;
using namespace quipc;

namespace {
struct TrainableTensor {
  std::vector<uint64_t> shape;
};

struct GeneralAttention {
  std::string location, reason;
};

bool fromJSON(const json::Value &value, TrainableTensor &tensor,
              json::Path path) {
  json::ObjectMapper fields(value, path);
  return fields && fields.map("shape", tensor.shape);
}

bool fromJSON(const json::Value &value, GeneralAttention &attention,
              json::Path path) {
  json::ObjectMapper fields(value, path);
  return fields && fields.map("location", attention.location) &&
         fields.map("reason", attention.reason);
}

} // namespace

// json::ObjectMapper finds these by their arguments' namespace.
namespace quipc {
static bool fromJSON(const json::Value &value, StageSummary &stage,
                     json::Path path) {
  json::ObjectMapper fields(value, path);
  return fields && fields.map("device", stage.device) &&
         fields.map("modules", stage.modules) &&
         fields.map("predicted_ms", stage.milliseconds) &&
         fields.map("sent_bytes", stage.sentBytes);
}

static bool fromJSON(const json::Value &value, SpanSummary &span,
                     json::Path path) {
  json::ObjectMapper fields(value, path);
  return fields && fields.map("device", span.device) &&
         fields.map("kind", span.kind) &&
         fields.map("micro_batch", span.microBatch) &&
         fields.map("begin_ms", span.begin) && fields.map("end_ms", span.end);
}

static bool fromJSON(const json::Value &value, DeviceSummary &plan,
                     json::Path path) {
  constexpr std::pair<StringLiteral, StringLiteral> kFixedParts[] = {
      {"frozen_bytes", "frozen tensors"},
      {"parameter_bytes", "parameters"},
      {"gradient_bytes", "gradients"},
      {"optimizer_bytes", "optimizer state"},
      {"derived_bytes", "derived tensors"},
      {"input_bytes", "inputs"},
      {"link_bytes", "links"}};
  json::ObjectMapper fields(value, path);
  for (auto [key, name] : kFixedParts) {
    plan.fixedParts.push_back({name, 0});
    if (!fields || !fields.map(key, plan.fixedParts.back().bytes))
      return false;
  }
  // The plans of format version 1 may lack it.
  DeviceSummary::Part overhead{"code and graphs", 0};
  if (!fields.mapOptional("overhead_bytes", overhead.bytes))
    return false;
  if (overhead.bytes > 0)
    plan.fixedParts.push_back(overhead);
  std::vector<GeneralAttention> attentions;
  bool isValid = fields.map("target", plan.target) &&
                 fields.map("arena_bytes", plan.arenaBytes) &&
                 fields.map("peak_live_bytes", plan.peakLiveBytes) &&
                 fields.map("total_bytes", plan.totalBytes) &&
                 fields.map("memory_budget", plan.budget) &&
                 fields.map("kernels", plan.kernels) &&
                 fields.map("generated_kernels", plan.generatedKernels) &&
                 fields.map("matmuls", plan.matmuls) &&
                 fields.map("fused_attentions", plan.fusedAttentions) &&
                 fields.map("recomputed_ops", plan.recomputedOps) &&
                 fields.map("head_chunks", plan.headChunks) &&
                 fields.mapOptional("row_chunks", plan.rowChunks) &&
                 fields.mapOptional("host_bytes", plan.hostBytes) &&
                 fields.mapOptional("copied_bytes", plan.copiedBytes) &&
                 fields.map("decoded_bytes", plan.decodedBytes) &&
                 fields.map("general_attentions", attentions);
  for (const GeneralAttention &attention : attentions)
    plan.generalAttentions.push_back(attention.location + ": " +
                                     attention.reason);
  return isValid;
}
} // namespace quipc

static Expected<PlanSummary> summarize(const json::Value &value,
                                       size_t devices) {
  json::Path::Root root("plan");
  json::ObjectMapper fields(value, root);
  PlanSummary plan;
  std::vector<TrainableTensor> trainable;
  if (!fields || !fields.map("devices", plan.devices))
    return root.getError();
  if (plan.devices.size() != devices)
    return createStringError("it must describe each device");
  if (!fields.map("precision", plan.precision) ||
      !fields.map("gpu", plan.gpu) ||
      !fields.mapOptional("sharding", plan.sharding) ||
      !fields.map("micro_batches", plan.microBatches) ||
      !fields.map("trainable", trainable) ||
      !fields.map("predicted_ms", plan.milliseconds) ||
      !fields.map("bubble", plan.bubble) ||
      !fields.map("stages", plan.stages) ||
      !fields.map("timeline", plan.timeline))
    return root.getError();
  plan.trainableTensors = trainable.size();
  for (const TrainableTensor &tensor : trainable)
    plan.trainableElements +=
        std::accumulate(tensor.shape.begin(), tensor.shape.end(), uint64_t{1},
                        std::multiplies());
  return plan;
}

Expected<std::string> quipc::inspect(MemoryBufferRef file,
                                     ReportFormat format) {
  std::string defect;
  std::unique_ptr<fb::ArtifactT> artifact =
      fb::readArtifact(file.getBufferStart(), file.getBufferSize(), defect);
  if (!artifact)
    return createStringError(defect);
  return inspect(*artifact, file.getBufferIdentifier(), format);
}

Expected<std::string> quipc::inspect(const fb::ArtifactT &artifact,
                                     StringRef path, ReportFormat format) {
  Expected<json::Value> value = parseJson(artifact.plan);
  Expected<PlanSummary> plan =
      value ? summarize(*value, artifact.devices) : value.takeError();
  if (!plan)
    return createStringError("its plan is damaged: " +
                             toString(plan.takeError()));

  std::string text;
  raw_string_ostream out(text);
  Report report = {sys::path::filename(path), artifact, *plan};
  if (format == ReportFormat::Json)
    out << formatv("{0:2}\n", *value);
  else if (format == ReportFormat::Html)
    writePage(report, out);
  else
    writeTable(report, out);
  return text;
}
