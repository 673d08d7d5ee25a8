//===- Pipeline.cpp - Every pass, in order --------------------------------===//

#include "quipc/Pipeline/Pipeline.h"
#include "Phases.h"
#include "SharedKernels.h"
#include "dialects/Quip/QuipOps.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/Verifier.h"
#include "mlir/Pass/PassManager.h"
#include "quipc/Passes.h"
#include "quipc/Support/Manifest.h"
#include "quipc/Support/Roofline.h"
#include "quipc/Support/Stages.h"

using namespace mlir;
using namespace quipc;

/// Borrowing the gradients' memory chains kernels that could run side by side.
/// A step this small leaves a GPU idle, and takes less memory than its code.
static int64_t getBorrowingThreshold(const CompileOptions &options,
                                     MemoryLimits limits) {
  bool isSqueezed = limits.chunkBytes || limits.liveBytes;
  return options.target == Target::Cuda && !isSqueezed ? 16 << 20 : 0;
}

static void addPasses(PassManager &passes, Phase phase,
                      const CompileOptions &options, MemoryLimits limits) {
  auto addFunctionPass = [&](std::unique_ptr<Pass> pass) {
    passes.addNestedPass<func::FuncOp>(std::move(pass));
  };
  switch (phase) {
  case Phase::Import:
    return;

  case Phase::Prepare:
    passes.addPass(createDeclareProgramsPass({options.verificationProgram}));
    passes.addPass(createWeighMicroBatchesPass());
    passes.addPass(createLowerIndexChecksPass());
    addFunctionPass(createSimplifyPass());
    passes.addPass(createSelectAttentionPass({options.deterministic}));
    passes.addPass(createLowerDropoutPass());
    addFunctionPass(createSimplifyPass());
    passes.addPass(createScaleLossPass());
    passes.addPass(createPartitionPass(
        {options.devices, options.placement, options.memoryBudgets}));
    passes.addPass(createMergeProductsPass());
    return;

  case Phase::Differentiate:
    if (limits.chunkBytes) {
      passes.addPass(createChunkHeadPass({*limits.chunkBytes}));
      addFunctionPass(createSimplifyPass());
    }
    addFunctionPass(createChainProductsPass());
    passes.addPass(createDifferentiatePass({options.allowUnused}));
    passes.addPass(createSplitDevicesPass());
    return;

    // From here on, the passes run on each device's module.

  case Phase::Optimize:
    passes.addPass(
        createAddOptimizerPass({options.clipGradNorm, options.skipNonfinite}));
    addFunctionPass(createSimplifyPass());
    addFunctionPass(createChainProductsPass());
    passes.addPass(createLowerAccumulationPass());
    addFunctionPass(createDecomposePass());
    addFunctionPass(createSimplifyPass());
    passes.addPass(createHoistInvariantsPass({limits.decodedBytes}));
    addFunctionPass(createSplitReductionsPass());
    addFunctionPass(createChooseRootsPass());
    passes.addPass(createSchedulePass());
    return;

  case Phase::Fuse:
    if (limits.liveBytes)
      passes.addPass(
          createRematerializePass({*limits.liveBytes, limits.fusesChains}));
    addFunctionPass(createFusePass());
    return;

  case Phase::Pack:
    passes.addPass(createLayOutStatePass());
    passes.addPass(createConvertQuipToExecPass({options.deterministic}));
    if (options.card.getGeneration().hasOwnKernels && !options.deterministic)
      passes.addPass(createJoinProductsPass());
    passes.addPass(createExpandProgramsPass());
    passes.addPass(
        createPackBuffersPass({getBorrowingThreshold(options, limits)}));
    return;

  case Phase::Order:
    addFunctionPass(createOrderHazardsPass());
    addFunctionPass(createVerifyRacesPass());
    return;
  }
}

LogicalResult quipc::runPhases(ModuleOp module, const CompileOptions &options,
                               MemoryLimits limits, Phase first, Phase last) {
  // Checking the IR after every pass would take as long as the passes do.
  PassManager passes(module.getContext());
  passes.enableVerifier(false);
  for (Phase phase : llvm::enum_seq_inclusive(
           first, last, llvm::force_iteration_on_noniterable_enum))
    addPasses(passes, phase, options, limits);
  return success(succeeded(passes.run(module)) && succeeded(verify(module)));
}

static LogicalResult verifyLinks(ModuleOp module) {
  PassManager passes(module.getContext());
  passes.enableVerifier(false);
  passes.addPass(createVerifyLinksPass());
  return passes.run(module);
}

LogicalResult quipc::runPipeline(ModuleOp module, const CompileOptions &options,
                                 Phase last) {
  auto precision = module->getAttrOfType<StringAttr>(kPrecisionAttr);
  if (!options.skipNonfinite && precision && precision == "fp16")
    return emitError(UnknownLoc::get(module.getContext()),
                     "fp16 finds its loss scale by skipping steps that "
                     "overflow, so it needs skip_nonfinite");
  module->setAttr(kCardAttr, Builder(module).getStringAttr(options.card.name));
  if (options.ranks > 1)
    module->setAttr(kRanksAttr,
                    Builder(module).getI64IntegerAttr(options.ranks));
  if (failed(runPhases(module, options, {}, Phase::Import,
                       std::min(last, Phase::Prepare))))
    return failure();
  if (last <= Phase::Prepare)
    return success();

  FailureOr<FittedModule> fitted =
      FittedModule{SmallVector<MemoryLimits>(options.devices), {}};
  if (last >= Phase::Pack || !options.memoryBudgets.empty())
    fitted = fitBudget(module, options);
  if (failed(fitted))
    return failure();
  // The search has done all the work that does not stop early.
  Phase next = Phase::Order;
  if (last < Phase::Pack) {
    next = Phase::Optimize;
    if (failed(runPhases(module, options, fitted->limits.front(),
                         Phase::Differentiate, Phase::Differentiate)))
      return failure();
  } else {
    takeModule(module, *fitted->packed);
  }
  for (auto [device, limits] :
       llvm::zip_equal(getDeviceModules(module), fitted->limits))
    if (next <= last && failed(runPhases(device, options, limits, next, last)))
      return failure();
  if (last < Phase::Order)
    return success();
  shareKernels(module);
  return verifyLinks(module);
}

void quipc::registerDialects(DialectRegistry &registry) {
  registry.insert<quip::QuipDialect, qexec::ExecDialect, func::FuncDialect,
                  arith::ArithDialect, math::MathDialect>();
  registerVjpRules(registry);
}

void quipc::setDefaultOptimizer(ModuleOp module, StringRef kind) {
  Builder builder(module.getContext());
  SmallVector<Attribute> parameters;
  for (quip::StateOp state : module.getOps<quip::StateOp>())
    if (state.getRole() == quip::Role::Parameter)
      parameters.push_back(SymbolRefAttr::get(state));
  DictionaryAttr group = builder.getDictionaryAttr(
      {{"parameters", builder.getArrayAttr(parameters)},
       {"lr", builder.getF64FloatAttr(1e-3)},
       {"beta1", builder.getF64FloatAttr(0.9)},
       {"beta2", builder.getF64FloatAttr(0.999)},
       {"eps", builder.getF64FloatAttr(1e-8)},
       {"weight_decay", builder.getF64FloatAttr(kind == "adamw" ? 0.01 : 0)}});
  module->setAttr(
      kOptimizerAttr,
      builder.getDictionaryAttr({{"kind", builder.getStringAttr(kind)},
                                 {"groups", builder.getArrayAttr(group)}}));
}
