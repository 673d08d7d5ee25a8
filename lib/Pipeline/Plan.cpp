//===- Plan.cpp - What a step trains and needs ----------------------------===//

#include "Plan.h"
#include "dialects/Quip/QuipOps.h"
#include "quipc/Support/Annotations.h"
#include "quipc/Support/Manifest.h"

using namespace mlir;
using namespace quipc;
namespace json = llvm::json;

static json::Object describeMemory(ModuleOp module,
                                   const fb::ArtifactT &artifact) {
  std::map<fb::SegmentKind, int64_t> segments;
  for (const auto &segment : artifact.segments)
    segments[segment->kind] += static_cast<int64_t>(segment->bytes);
  std::map<quip::Role, int64_t> roles;
  for (quip::StateOp state : module.getOps<quip::StateOp>())
    roles[state.getRole()] += quip::bytesOf(state.getType());

  using Kind = fb::SegmentKind;
  int64_t parameters =
      roles[quip::Role::Parameter] + roles[quip::Role::WorkingCopy];
  int64_t gradients = roles[quip::Role::Gradient];
  // A GPU receives the next batch beside the present one.
  int64_t inputs =
      segments[Kind::Inputs] * (artifact.target == fb::Target::Cuda ? 2 : 1);
  int64_t derived = segments[Kind::Derived] + segments[Kind::Status];
  return json::Object{
      {"total_bytes", segments[Kind::State] + segments[Kind::Module] + derived +
                          inputs + segments[Kind::Arena]},
      {"parameter_bytes", parameters},
      {"gradient_bytes", gradients},
      {"optimizer_bytes", segments[Kind::State] - parameters - gradients},
      {"frozen_bytes", segments[Kind::Module]},
      {"derived_bytes", derived},
      {"input_bytes", inputs},
      {"arena_bytes", segments[Kind::Arena]},
      {"peak_live_bytes",
       module->getAttrOfType<IntegerAttr>(kPeakLiveBytesAttr).getInt()}};
}

static json::Object describeDevice(ModuleOp module,
                                   const fb::ArtifactT &artifact) {
  json::Object device = describeMemory(module, artifact);
  device["target"] = StringRef(fb::EnumNameTarget(artifact.target)).lower();

  const auto &step = *llvm::find_if(artifact.programs, [](const auto &program) {
    return program->name == kStepProgram;
  });
  auto count = [&](fb::Operation kind) {
    return llvm::count_if(step->commands, [&](const auto &command) {
      return command->operation.type == kind;
    });
  };
  device["kernels"] = step->commands.size();
  device["generated_kernels"] = count(fb::Operation::Launch);
  device["matmuls"] = count(fb::Operation::Matmul);
  device["fused_attentions"] =
      llvm::count_if(step->commands, [](const auto &command) {
        const fb::AttentionT *attention = command->operation.AsAttention();
        return attention && !attention->grad_output;
      });

  json::Array general;
  if (auto attentions =
          module->getAttrOfType<ArrayAttr>(kGeneralAttentionsAttr))
    for (auto attention : attentions.getAsRange<DictionaryAttr>())
      general.push_back(json::Object{
          {"location", attention.getAs<StringAttr>("location").str()},
          {"reason", attention.getAs<StringAttr>("reason").str()}});
  device["general_attentions"] = std::move(general);
  return device;
}

std::string quipc::describePlan(ModuleOp module,
                                const fb::ArtifactT &artifact) {
  json::Array trainable;
  for (const auto &tensor : artifact.tensors)
    if (tensor->role == fb::Role::Parameter)
      trainable.push_back(json::Object{
          {"name", tensor->name},
          {"shape", tensor->shape},
          {"dtype", StringRef(fb::EnumNameDType(tensor->dtype)).lower()}});
  json::Value plan = json::Object{
      {"precision", module->getAttrOfType<StringAttr>(kPrecisionAttr).str()},
      {"micro_batches", module->getAttrOfType<IntegerAttr>(kMicroBatchesAttr)
                            .getValue()
                            .getSExtValue()},
      {"dropout", module->hasAttr(kDropoutAttr)},
      {"trainable", std::move(trainable)},
      {"devices", json::Array{describeDevice(module, artifact)}}};
  return llvm::formatv("{0}", plan);
}
