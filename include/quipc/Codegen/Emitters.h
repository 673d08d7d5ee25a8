//===- Emitters.h - Kernels as source text ----------------------*- C++ -*-===//

#ifndef QUIPC_CODEGEN_EMITTERS_H
#define QUIPC_CODEGEN_EMITTERS_H

#include "dialects/Exec/ExecOps.h"

namespace quipc {

enum class Target : uint8_t { Cpu, Cuda };

/// One function, named as its kernel. It holds no text from the user's model.
struct KernelSource {
  std::string text;
  /// As the artifact's Kernel describes.
  int64_t blocks, threads, sharedBytes = 0;
};

/// What must stand before the kernels.
std::string getPrelude(Target target);

mlir::FailureOr<KernelSource> emitKernel(qexec::KernelOp kernel, Target target);

/// For a kernel with an `Epilogue`: a device function that also takes the
/// numbers of a tile and of a thread, and does their work.
mlir::FailureOr<KernelSource> emitEpilogue(qexec::KernelOp kernel);
/// The whole text, for sm_90a, of the product that calls that function.
mlir::FailureOr<std::string> emitJoinedProgram(qexec::KernelOp kernel,
                                               llvm::StringRef symbol);

} // namespace quipc

#endif // QUIPC_CODEGEN_EMITTERS_H
