//===- Pipeline.cpp - Every pass, in order --------------------------------===//

#include "quipc/Pipeline/Pipeline.h"
#include "Phases.h"
#include "SharedKernels.h"
#include "dialects/Quip/Fp8Ops.h"
#include "dialects/Quip/QuipOps.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/Verifier.h"
#include "mlir/Pass/PassManager.h"
#include "quipc/Passes.h"
#include "quipc/Providers/Providers.h"
#include "quipc/Sharding/Shards.h"
#include "quipc/Support/Names.h"
#include "quipc/Support/Stages.h"

namespace quipc {
#define GEN_PASS_REGISTRATION
#include "quipc/Passes.h.inc"
} // namespace quipc

using namespace mlir;
using namespace quipc;

/// Borrowing the gradients' memory chains kernels that could run side by side.
/// A step this small leaves a GPU idle, and takes less memory than its code.
static int64_t getBorrowingThreshold(const CompileOptions &options,
                                     MemoryLimits limits) {
  bool isSqueezed = limits.chunkBytes || limits.liveBytes;
  return options.backend == Backend::Cuda && !isSqueezed ? 16 << 20 : 0;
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
    passes.addPass(createFuseAttentionPass());
    passes.addPass(createSelectAttentionPass());
    passes.addPass(createLowerDropoutPass());
    addFunctionPass(createSimplifyPass());
    passes.addPass(createScaleLossPass());
    passes.addPass(createPartitionPass(
        {options.devices, options.placement, options.memoryBudgets}));
    passes.addPass(createMergeProductsPass());
    passes.addPass(createChooseFp8Pass());
    return;

  case Phase::Differentiate:
    passes.addPass(createChunkHeadPass({limits.chunkBytes.value_or(0)}));
    if (limits.chunkBytes) {
      passes.addPass(createChunkRowsPass({*limits.chunkBytes}));
      addFunctionPass(createSimplifyPass());
    }
    addFunctionPass(createChainProductsPass());
    passes.addPass(createDifferentiatePass({options.allowUnused}));
    passes.addPass(createShardStatePass());
    passes.addPass(createSplitDevicesPass());
    return;

    // From here on, the passes run on each device's module.

  case Phase::Optimize:
    passes.addPass(
        createAddOptimizerPass({options.clipGradNorm, options.skipNonfinite,
                                limits.state.keepsCopies}));
    addFunctionPass(createSimplifyPass());
    addFunctionPass(createChainProductsPass());
    passes.addPass(createLowerAccumulationPass());
    addFunctionPass(createDecomposePass());
    addFunctionPass(createSimplifyPass());
    passes.addPass(createLowerFp8Pass());
    if (!options.includesPtx)
      passes.addPass(createLowerFixedPointPass());
    passes.addPass(createHoistInvariantsPass({limits.decodedBytes}));
    addFunctionPass(createSplitReductionsPass());
    addFunctionPass(createChooseRootsPass());
    passes.addPass(createPlaceOnHostPass(
        {limits.state.idleBytes, limits.state.optimizerBytes,
         limits.state.frozenBytes, options.hostBudget / options.devices}));
    passes.addPass(createSchedulePass());
    return;

  case Phase::Fuse:
    if (limits.liveBytes)
      passes.addPass(createRematerializePass(
          {*limits.liveBytes, limits.fusesChains, limits.parkedBytes}));
    addFunctionPass(createFusePass());
    passes.addPass(createPlaceGathersPass());
    return;

  case Phase::Pack:
    passes.addPass(createLayOutStatePass());
    passes.addPass(createConvertQuipToExecPass());
    passes.addPass(createFuseEpiloguesPass());
    passes.addPass(createExpandProgramsPass());
    passes.addPass(createParkBuffersPass(
        {limits.liveBytes.value_or(0), limits.parkedBytes}));
    passes.addPass(
        createPackBuffersPass({getBorrowingThreshold(options, limits)}));
    return;

  case Phase::Order:
    passes.addPass(createSelectKernelsPass());
    addFunctionPass(createOrderHazardsPass());
    addFunctionPass(createVerifyRacesPass());
    return;
  }
}

static LogicalResult run(PassManager &passes, ModuleOp module,
                         const CompileOptions &options) {
  // Checking the IR after every pass would take as long as the passes do.
  passes.enableVerifier(false);
  return options.runPasses(passes, module);
}

LogicalResult quipc::runPhases(ModuleOp module, const CompileOptions &options,
                               MemoryLimits limits, Phase first, Phase last) {
  PassManager passes(module.getContext());
  for (Phase phase : llvm::enum_seq_inclusive(
           first, last, llvm::force_iteration_on_noniterable_enum))
    addPasses(passes, phase, options, limits);
  return success(succeeded(run(passes, module, options)) &&
                 succeeded(verify(module)));
}

static void setTarget(ModuleOp module, const CompileOptions &options) {
  Builder builder(module);
  quip::kTarget.set(
      module, quip::TargetAttr::get(
                  module.getContext(), options.card.name, options.backend,
                  options.deterministic,
                  llvm::map_to_vector(options.providers, [&](StringRef name) {
                    return builder.getStringAttr(name);
                  })));
  if (options.ranks > 1)
    quip::kRanks.set(module, options.ranks);
  if (options.sharding)
    setSharding(module, *options.sharding);
  if (options.hostLinkRate > 0)
    quip::kHostLinkRate.set(module, options.hostLinkRate);
}

static void dropGradientPrograms(ModuleOp module, ArrayRef<std::string> kept) {
  for (quip::ProgramOp program :
       llvm::make_early_inc_range(module.getOps<quip::ProgramOp>())) {
    auto [kind, variant] = program.getName().split(kVariantSeparator);
    if (kind == kGradientsProgram && !variant.empty() &&
        !llvm::is_contained(kept, variant))
      program.erase();
  }
}

LogicalResult quipc::runPipeline(ModuleOp module, const CompileOptions &options,
                                 Phase last) {
  quip::PrecisionAttr precision = quip::kPrecision.get(module);
  if (!options.skipNonfinite && precision &&
      precision.getValue() == quip::Precision::Fp16)
    return emitError(UnknownLoc::get(module.getContext()),
                     "fp16 finds its loss scale by skipping steps that "
                     "overflow, so it needs skip_nonfinite");
  setTarget(module, options);
  if (failed(runPhases(module, options, {}, Phase::Import,
                       std::min(last, Phase::Prepare))))
    return failure();
  if (last <= Phase::Prepare)
    return success();
  // After an earlier plan, this is just a mode of the loss that skips them.
  if (precision && precision.getValue() == quip::Precision::Fp8 &&
      quip::kFp8Weights.get(module).empty() && options.stateLayouts.empty())
    return emitError(UnknownLoc::get(module.getContext()))
           << "the precision fp8 would have no effect, as the model has no "
              "layer of at least "
           << quip::kLeastFp8Size << " x " << quip::kLeastFp8Size
           << " that can use it, which heads, routers, adapters and computed "
              "weights cannot: use the precision bf16";
  if (options.gradientVariants)
    dropGradientPrograms(module, *options.gradientVariants);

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
    shareKernels(module);
  }
  for (auto [device, limits] :
       llvm::zip_equal(getDeviceModules(module), fitted->limits))
    if (next <= last && failed(runPhases(device, options, limits, next, last)))
      return failure();
  if (last < Phase::Order)
    return success();
  PassManager passes(module.getContext());
  passes.addPass(createVerifyLinksPass());
  return run(passes, module, options);
}

void quipc::registerDialects(DialectRegistry &registry) {
  registry.insert<quip::QuipDialect, qexec::ExecDialect, func::FuncDialect,
                  arith::ArithDialect, math::MathDialect>();
  registerVjpRules(registry);
  registerProviders(registry);
}

void quipc::registerPasses() { registerQuipcPasses(); }
