//===- quipc-stock.cpp - Compiles the providers' stock kernels ------------===//
//
// Part of the build. Usage: quipc-stock NVRTC FOLDER
//
//===----------------------------------------------------------------------===//

#include "mlir/IR/Threading.h"
#include "quipc/Codegen/Emitters.h"
#include "quipc/Providers/Providers.h"

using namespace mlir;
using namespace quipc;

int main(int argc, char **argv) {
  if (argc != 3)
    return EXIT_FAILURE;
  llvm::ExitOnError check("quipc-stock: ");
  Nvrtc nvrtc = check(Nvrtc::load(argv[1]));
  CodeCache cache(argv[2]);

  DialectRegistry registry;
  registerProviders(registry);
  MLIRContext context(registry);
  OwningOpRef<ModuleOp> module = ModuleOp::create(UnknownLoc::get(&context));
  FailureOr<Providers> providers = Providers::of(*module);
  if (failed(providers))
    return EXIT_FAILURE;
  std::vector<StockKernel> kernels;
  for (const auto &[name, provider] : providers->byName)
    llvm::append_range(kernels, provider->listStockKernels());

  SmallVector<SourceFile> files = listKernelFiles();
  parallelForEach(&context, kernels, [&](const StockKernel &kernel) {
    check(nvrtc.addToStock({kernel.source, files, kernel.contracts},
                           nameArchitecture(target::getDefaultCard().capability,
                                            kernel.isSpecific),
                           cache));
  });
  return EXIT_SUCCESS;
}
