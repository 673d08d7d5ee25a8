//===- Emitters.h - Kernels as source text ----------------------*- C++ -*-===//

#ifndef QUIPC_CODEGEN_EMITTERS_H
#define QUIPC_CODEGEN_EMITTERS_H

#include "dialects/Exec/ExecOps.h"
#include "quipc/Codegen/Toolchain.h"

namespace quipc {

using quip::Backend;

/// One function, named as its kernel. It holds no text from the user's model.
struct KernelSource {
  std::string text;
  /// As the artifact's Kernel describes.
  int64_t blocks, threads, sharedBytes = 0;
  /// Whether it is faster if compiled for sm_90a.
  bool usesWarpGroups = false;
};

/// What must stand before the kernels.
std::string getPrelude(Backend backend);

mlir::FailureOr<KernelSource> emitKernel(qexec::KernelOp kernel,
                                         Backend backend);

/// What an external kernel may include: the files of kernels/, and either the
/// GPU's "Prelude.h", or "Scalars.h", its part for both back ends.
llvm::SmallVector<SourceFile> listKernelFiles();

/// The device function `tile_NAME`, which runs `kernel` on a tile of a GEMM's
/// result, as kernels/Products.h divides it. The kernel's positions are those
/// of one of that many `pieces` of the result's `columns`.
struct EpilogueSource {
  std::string text;
  /// Its parameters p0, p1 and so on. The numbers of the tile and of the thread
  /// follow them.
  std::string parameters;
};
mlir::FailureOr<EpilogueSource> emitEpilogue(qexec::KernelOp kernel,
                                             int64_t columns, int64_t pieces);

/// The kernel that `command` launches, if that decodes a weight.
qexec::KernelOp findDecode(mlir::Operation *command,
                           mlir::SymbolTable &symbols);
/// The device function `runChunk`, with which a warp does a share of such a
/// kernel's work, as kernels/Products.h divides it. Weights of many sizes may
/// have the same text.
std::string emitChunkDecoder(qexec::KernelOp kernel);

/// Statements that compute an attention's region from its arguments, which are
/// the expressions `arguments`, and assign what it yields to `results`.
mlir::FailureOr<std::string>
emitScoreChange(mlir::Region &change, llvm::ArrayRef<std::string> arguments,
                llvm::ArrayRef<llvm::StringRef> results);
/// As the prelude names it.
llvm::StringRef getMemoryType(mlir::Type element);

} // namespace quipc

#endif // QUIPC_CODEGEN_EMITTERS_H
