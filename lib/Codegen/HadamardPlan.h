//===- HadamardPlan.h - How a block transforms a row ------------*- C++ -*-===//

#ifndef QUIPC_LIB_CODEGEN_HADAMARDPLAN_H
#define QUIPC_LIB_CODEGEN_HADAMARDPLAN_H

#include "dialects/Exec/QuantOps.h"

namespace quipc {

/// The parameters of a struct of HadamardPrelude.inc, and its table of signs.
struct HadamardPlan {
  /// For the CPU.
  explicit HadamardPlan(qexec::HadamardOp op);
  /// For `width` threads, which can each spare `registers` for sums.
  HadamardPlan(qexec::HadamardOp op, int64_t width, int64_t registers);

  static bool usesTensorCores(qexec::HadamardOp op);

  /// As an initializer.
  std::string printSigns() const;
  int64_t getSharedBytes() const;

  /// The row is a matrix of `pieces` x `piece` elements of type `element`.
  int64_t pieces = 1, piece = 1;
  mlir::Type element;
  bool transposed;
  /// The tiles of 16 x 8 that a warp computes at once; 0 without tensor cores.
  int64_t tall = 0, wide = 0;
  /// Whether pairs of pieces are mixed first, which halves the last product.
  bool isSparse = false;
};

/// GroupHadamard's table for that many threads, as an initializer.
std::string printGroupSigns(qexec::HadamardOp op, int64_t threads);

} // namespace quipc

#endif // QUIPC_LIB_CODEGEN_HADAMARDPLAN_H
