//===- Plan.cpp - What a step trains and needs ----------------------------===//

#include "Plan.h"
#include "dialects/Quip/QuipOps.h"
#include "quipc/Support/Annotations.h"
#include "quipc/Support/Manifest.h"

using namespace mlir;
using namespace quipc;
namespace json = llvm::json;

static int64_t getCount(ModuleOp module, StringRef name, int64_t otherwise) {
  auto count = module->getAttrOfType<IntegerAttr>(name);
  return count ? count.getValue().getSExtValue() : otherwise;
}

MemoryUse quipc::measureMemory(ModuleOp module, Target target) {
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
  use.inputs = segments[kInputsSegment] * (target == Target::Cuda ? 2 : 1);
  use.arena = getCount(module, kArenaBytesAttr, 0);
  return use;
}

static json::Object describeDevice(ModuleOp module,
                                   const CompileOptions &options) {
  json::Array general;
  if (auto attentions =
          module->getAttrOfType<ArrayAttr>(kGeneralAttentionsAttr))
    for (auto attention : attentions.getAsRange<DictionaryAttr>())
      general.push_back(json::Object{
          {"location", attention.getAs<StringAttr>("location").str()},
          {"reason", attention.getAs<StringAttr>("reason").str()}});

  MemoryUse use = measureMemory(module, options.target);
  auto step = module.lookupSymbol<func::FuncOp>(kStepProgram);
  return json::Object{
      {"target", options.target == Target::Cuda ? "cuda" : "cpu"},
      {"memory_budget", options.memoryBudgets.empty()
                            ? std::nullopt
                            : std::optional(options.memoryBudgets[0])},
      {"total_bytes", use.getTotal()},
      {"parameter_bytes", use.parameters},
      {"gradient_bytes", use.gradients},
      {"optimizer_bytes", use.optimizer},
      {"frozen_bytes", use.frozen},
      {"derived_bytes", use.derived},
      {"input_bytes", use.inputs},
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

std::string quipc::describePlan(ModuleOp module,
                                const CompileOptions &options) {
  json::Array trainable;
  for (quip::StateOp state : module.getOps<quip::StateOp>())
    if (state.getRole() == quip::Role::Parameter)
      trainable.push_back(json::Object{
          {"name", state.getDisplayName()},
          {"shape", json::Array(state.getType().getShape())},
          {"dtype", llvm::formatv("{0}", state.getType().getElementType())}});
  json::Value plan = json::Object{
      {"precision", module->getAttrOfType<StringAttr>(kPrecisionAttr).str()},
      {"micro_batches", getCount(module, kMicroBatchesAttr, 1)},
      {"dropout", module->hasAttr(kDropoutAttr)},
      {"trainable", std::move(trainable)},
      {"devices", json::Array{describeDevice(module, options)}}};
  return llvm::formatv("{0}", plan);
}
