//===- Pipeline.cpp - Every pass, in order --------------------------------===//

#include "quipc/Pipeline/Pipeline.h"
#include "dialects/Quip/QuipOps.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Pass/PassManager.h"
#include "quipc/Passes.h"
#include "quipc/Support/Manifest.h"

using namespace mlir;
using namespace quipc;

static void addPasses(PassManager &passes, const CompileOptions &options,
                      Phase last) {
  auto addFunctionPass = [&](std::unique_ptr<Pass> pass) {
    passes.addNestedPass<func::FuncOp>(std::move(pass));
  };
  if (last == Phase::Import)
    return;

  passes.addPass(createDeclareProgramsPass({options.verificationProgram}));
  passes.addPass(createLowerIndexChecksPass());
  addFunctionPass(createSimplifyPass());
  passes.addPass(createWeighMicroBatchesPass({options.sumsMicroBatches}));
  passes.addPass(createSelectAttentionPass({options.gpuArch}));
  passes.addPass(createLowerDropoutPass());
  addFunctionPass(createSimplifyPass());
  passes.addPass(createDifferentiatePass({options.allowUnused}));
  if (last == Phase::Differentiate)
    return;

  passes.addPass(
      createAddOptimizerPass({options.clipGradNorm, options.skipNonfinite}));
  addFunctionPass(createSimplifyPass());
  passes.addPass(createLowerAccumulationPass());
  addFunctionPass(createDecomposePass());
  addFunctionPass(createSimplifyPass());
  passes.addPass(createHoistInvariantsPass());
  if (last == Phase::Optimize)
    return;

  addFunctionPass(createSplitReductionsPass());
  addFunctionPass(createFusePass());
  if (last == Phase::Fuse)
    return;

  passes.addPass(createLayOutStatePass());
  passes.addPass(createConvertQuipToExecPass({options.deterministic}));
  passes.addPass(createExpandProgramsPass());
  passes.addPass(createPackBuffersPass());
  addFunctionPass(createOrderHazardsPass());
  addFunctionPass(createVerifyRacesPass());
}

LogicalResult quipc::runPipeline(ModuleOp module, const CompileOptions &options,
                                 Phase last) {
  PassManager passes(module.getContext());
  addPasses(passes, options, last);
  return passes.run(module);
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
