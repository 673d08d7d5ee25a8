//===- Grouping.h - Which roots share a kernel ------------------*- C++ -*-===//

#ifndef QUIPC_LIB_FUSION_GROUPING_H
#define QUIPC_LIB_FUSION_GROUPING_H

#include "dialects/Quip/QuipOps.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace quipc {

/// A kernel that reduces both ways keeps whole rows of column totals in
/// registers, and has a block per band.
inline constexpr int64_t kMostColumnsBothWays = 8192;

/// What a kernel walks over, and how often it computes each of its roots.
struct KernelDomain {
  int64_t rows = 1, columns = 1, chunk = 1;
  llvm::SmallVector<quip::Level> levels;
};

/// One kernel, or else one library call or read.
struct Group {
  /// In program order.
  llvm::SmallVector<mlir::Operation *> members;
  /// The roots of other groups that this one reads.
  llvm::SetVector<mlir::Value> inputs;
  /// Absent if it is not a kernel.
  std::optional<KernelDomain> domain;
};

/// Gives the groups in an order in which they can run.
std::vector<Group> groupRoots(mlir::func::FuncOp function);

} // namespace quipc

#endif // QUIPC_LIB_FUSION_GROUPING_H
