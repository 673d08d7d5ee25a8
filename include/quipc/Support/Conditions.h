//===- Conditions.h - The user's checks of tensors --------------*- C++ -*-===//

#ifndef QUIPC_SUPPORT_CONDITIONS_H
#define QUIPC_SUPPORT_CONDITIONS_H

#include "dialects/Quip/QuipOps.h"
#include "quipc/Support/Location.h"

namespace quipc {

/// Such a check must stay, although nothing uses its result.
inline bool checksCondition(mlir::Operation &op) {
  return mlir::isa<quip::CheckIndexOp>(op) && getConditionMessage(op.getLoc());
}

} // namespace quipc

#endif // QUIPC_SUPPORT_CONDITIONS_H
