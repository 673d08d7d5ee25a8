//===- KernelLibrary.h - Fusions as scalar kernels --------------*- C++ -*-===//

#ifndef QUIPC_LIB_LOWERING_KERNELLIBRARY_H
#define QUIPC_LIB_LOWERING_KERNELLIBRARY_H

#include "dialects/Exec/ExecOps.h"
#include "dialects/Quip/QuipOps.h"

#include <deque>

namespace quipc {

struct Kernel {
  /// An operand of the fusion, and the element at which the kernel's argument
  /// starts.
  struct Input {
    unsigned operand;
    int64_t start = 0;
  };

  qexec::KernelOp op;
  llvm::SmallVector<Input> inputs;
  /// (result, operand): the result may take that operand's memory.
  llvm::DenseSet<std::pair<unsigned, unsigned>> mayOverwrite;
};

/// For a fusion that scatters, the operand that it adds to.
std::optional<unsigned> getScatterTarget(quip::FusionOp fusion);

/// Builds one kernel for all fusions that are alike. They must outlive the
/// library.
class KernelLibrary {
public:
  KernelLibrary(mlir::SymbolTable &symbols, bool deterministic)
      : symbols(symbols), deterministic(deterministic) {}

  /// Null after an error. Threads may share it for fusions that it has seen.
  const Kernel *get(quip::FusionOp fusion);

private:
  /// Gives an earlier kernel in place of `built`, if one is the same.
  qexec::KernelOp share(qexec::KernelOp built);
  mlir::SymbolTable &symbols;
  bool deterministic;
  std::deque<Kernel> kernels;
  /// Each variant counts its own, so that a new one leaves the others' names,
  /// and with them their entries in the cache, as they are.
  llvm::StringMap<size_t> counts;
  llvm::DenseMap<
      llvm::hash_code,
      llvm::SmallVector<std::pair<quip::FusionOp, const Kernel *>, 1>>
      known;
  llvm::DenseMap<llvm::hash_code, llvm::SmallVector<qexec::KernelOp, 1>>
      distinct;
  llvm::DenseMap<mlir::Operation *, const Kernel *> assigned;
};

} // namespace quipc

#endif // QUIPC_LIB_LOWERING_KERNELLIBRARY_H
