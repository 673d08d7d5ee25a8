//===- quipc-example.cpp - A compiler with one more op, for MLIR text -----===//

#include "Example.h"
#include "mlir/Parser/Parser.h"
#include "mlir/Pass/PassInstrumentation.h"
#include "quipc/Pipeline/Pipeline.h"
#include "quipc/Target/Cuda.h"
#include "llvm/Support/CommandLine.h"

using namespace mlir;
using namespace quipc;
namespace cl = llvm::cl;

static cl::opt<std::string> input(cl::Positional, cl::Required);
static cl::list<std::string> providers("provider");
static cl::opt<bool> isForGpu("cuda"), keepsOnHost("workspaces-on-host");
static cl::opt<int64_t> devices("devices", cl::init(1)), budget("budget");

namespace {
struct MoveWorkspacesToHost : PassInstrumentation {
  void runBeforePass(Pass *pass, Operation *module) override {
    if (pass->getArgument() == "qexec-pack-buffers")
      module->walk([](qexec::CallOp call) {
        qexec::getBufferOf(call.getWorkspace()).setSpace(qexec::Space::Host);
      });
  }
};
} // namespace

int main(int argc, char **argv) {
  cl::ParseCommandLineOptions(argc, argv, "Writes an artifact to stdout\n");
  DialectRegistry registry;
  registerDialects(registry);
  registry.insert<example::ExampleDialect>();
  example::registerProvider(registry);
  MLIRContext context(registry);
  context.loadAllAvailableDialects();
  context.printOpOnDiagnostic(false);

  CompileOptions options;
  options.backend = isForGpu ? Backend::Cuda : Backend::Cpu;
  options.providers = llvm::to_vector(providers);
  options.devices = devices;
  if (budget)
    options.memoryBudgets.assign(devices, budget);
  options.nvrtcPath = target::chooseCudaRelease()->nvrtc;
  options.runPasses = [](PassManager &passes, Operation *module) {
    if (keepsOnHost)
      passes.addInstrumentation(std::make_unique<MoveWorkspacesToHost>());
    return passes.run(module);
  };
  OwningOpRef<ModuleOp> module = parseSourceFile<ModuleOp>(input, &context);
  return !module || failed(runPipeline(*module, options)) ||
         failed(writeArtifact(*module, options, llvm::outs()));
}
