//===- Roots.h - The ops whose values are computed once ---------*- C++ -*-===//
//
// Every other op is computed again wherever it is needed, from the roots before
// it. So the order of the roots is the schedule, and only they take memory.
//
//===----------------------------------------------------------------------===//

#ifndef QUIPC_LIB_FUSION_ROOTS_H
#define QUIPC_LIB_FUSION_ROOTS_H

#include "quipc/Support/Stages.h"
#include "quipc/Transforms/StepEditor.h"

namespace quipc {

inline bool isAlwaysRoot(mlir::Operation *op) {
  return llvm::isa<quip::ReadOp, quip::ReduceOp, quip::ScatterAddOp>(op) ||
         quip::isLibraryCall(op);
}
inline bool isRoot(mlir::Operation *op) {
  return isAlwaysRoot(op) || quip::kRoot.has(op);
}

/// The phase that `op` begins, if it receives from another device.
inline std::optional<int64_t> getPhaseBegun(mlir::Operation *op) {
  auto read = llvm::dyn_cast<quip::ReadOp>(op);
  return read ? read.getPhase() : std::nullopt;
}

/// The results of the roots that `op` is computed from.
llvm::SmallVector<mlir::Value> findRootInputs(mlir::Operation *op);

/// Builds a function anew, with its roots in another order.
class RootSequence {
public:
  explicit RootSequence(mlir::func::FuncOp function)
      : function(function), builder(function.front().getTerminator()) {}

  /// Adds a copy of `root`, which reads the latest copy of each of its inputs.
  mlir::Operation *append(mlir::Operation *root);
  /// Moves the writes over, and erases the old ops.
  void finish();

private:
  mlir::Operation *cloneOnLatest(mlir::Operation *op,
                                 llvm::DenseSet<mlir::Operation *> &visited);

  mlir::func::FuncOp function;
  mlir::OpBuilder builder;
  mlir::IRMapping latest;
};

} // namespace quipc

#endif // QUIPC_LIB_FUSION_ROOTS_H
