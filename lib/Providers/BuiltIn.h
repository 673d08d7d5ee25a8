//===- BuiltIn.h - The providers that lib/Target names ----------*- C++ -*-===//

#ifndef QUIPC_LIB_PROVIDERS_BUILTIN_H
#define QUIPC_LIB_PROVIDERS_BUILTIN_H

#include "quipc/Providers/Providers.h"

namespace quipc {

// Each is in the file of its name.
void registerAlignment(mlir::DialectRegistry &registry);
void registerAttention(mlir::DialectRegistry &registry);
void registerBlas(mlir::DialectRegistry &registry);
void registerDnn(mlir::DialectRegistry &registry);
void registerFp8Operands(mlir::DialectRegistry &registry);
void registerGrouped(mlir::DialectRegistry &registry);
void registerHopperGemm(mlir::DialectRegistry &registry);
void registerHopperGrouped(mlir::DialectRegistry &registry);
void registerRecurrence(mlir::DialectRegistry &registry);
void registerSort(mlir::DialectRegistry &registry);

/// The text of a file of kernels/, which a kernel for the CPU cannot include.
std::string readKernelFile(llvm::StringRef name);

/// The offer of a call in the runtime's library, if the op is of these kinds.
template <typename... OpTs>
std::vector<Offer> offerLibraryCall(Steps steps) {
  bool isOwn =
      llvm::isa<OpTs...>(*llvm::cast<qexec::CallOp>(steps.front()).getOp());
  return std::vector<Offer>(isOwn ? 1 : 0);
}

} // namespace quipc

#endif // QUIPC_LIB_PROVIDERS_BUILTIN_H
