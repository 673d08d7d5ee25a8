// An archive must give a valid module, or else an error.

#include "ArchiveMutator.h"
#include "mlir/IR/Verifier.h"
#include "quipc/Import/Import.h"
#include "quipc/Import/StoredTensors.h"

using namespace quipc;

// LLVM's archives are not instrumented, so they would not undo the marks that
// its inline allocators and containers set here.
extern "C" __attribute__((visibility("default"))) const char *
__asan_default_options() {
  return "allow_user_poisoning=0:detect_container_overflow=0";
}

extern "C" size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t room);

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size,
                                          size_t room, unsigned seed) {
  std::string mutant =
      fuzz::mutateTree({reinterpret_cast<char *>(data), size}, seed);
  if (mutant.empty())
    return LLVMFuzzerMutate(data, size, room);
  if (mutant.size() > room)
    return size;
  llvm::copy(mutant, data);
  return mutant.size();
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  const std::string &path =
      fuzz::writeArchive({reinterpret_cast<const char *>(data), size});
  mlir::MLIRContext context(mlir::MLIRContext::Threading::DISABLED);
  std::string errors;
  context.getDiagEngine().registerHandler([&](mlir::Diagnostic &diagnostic) {
    if (diagnostic.getSeverity() == mlir::DiagnosticSeverity::Error)
      errors += diagnostic.str() + "\n";
  });
  mlir::OwningOpRef<mlir::ModuleOp> module =
      importArchive(context, path, {.precision = {}, .allowsPlain = true});
  if (module ? failed(mlir::verify(*module)) : errors.empty()) {
    llvm::errs() << "neither a valid module nor a refusal: " << errors;
    std::abort();
  }
  if (llvm::expectedToOptional(holdsStoredTensors(path)).value_or(false))
    llvm::consumeError(readStoredTensors(
        path, [](const StoredTensor &) { return llvm::Error::success(); }));
  return 0;
}
