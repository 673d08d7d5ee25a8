//===- GroupedOps.h - Products of rows that fall into groups ----*- C++ -*-===//

#ifndef QUIPC_DIALECTS_QUIP_GROUPEDOPS_H
#define QUIPC_DIALECTS_QUIP_GROUPEDOPS_H

#include "dialects/Quip/QuipOps.h"

#define GET_OP_CLASSES
#include "dialects/Quip/GroupedOps.h.inc"

namespace quipc::quip {

inline constexpr int64_t kCountGranule = 64;

inline bool isGroupedProduct(mlir::Operation *op) {
  return llvm::isa_and_nonnull<GroupedMatmulOp, GroupedOuterOp>(op);
}

} // namespace quipc::quip

#endif // QUIPC_DIALECTS_QUIP_GROUPEDOPS_H
