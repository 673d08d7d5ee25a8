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

} // namespace quipc

#endif // QUIPC_CODEGEN_EMITTERS_H
