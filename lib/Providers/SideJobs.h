//===- SideJobs.h - Work for a GEMM's spare warps ---------------*- C++ -*-===//

#ifndef QUIPC_LIB_PROVIDERS_SIDEJOBS_H
#define QUIPC_LIB_PROVIDERS_SIDEJOBS_H

#include "dialects/Exec/ExecOps.h"

namespace quipc {

/// A command that makes one matrix, as `hopper::products::SideJob` describes.
struct SideJob {
  int64_t countElements() const {
    return llvm::cast<mlir::MemRefType>(matrix.getType()).getNumElements();
  }

  /// For the kernel's name.
  llvm::StringRef kind = {};
  /// Defines the device function `runChunk`. A kernel's jobs share one.
  std::string text = {};
  llvm::SmallVector<mlir::Value> inputs;
  mlir::Value matrix;
  int64_t chunks = 0, rows = 0, columns = 0;
};

/// None unless the call transposes or decodes 8 bits.
std::optional<SideJob> describeFp8Job(qexec::CallOp call);

} // namespace quipc

#endif // QUIPC_LIB_PROVIDERS_SIDEJOBS_H
