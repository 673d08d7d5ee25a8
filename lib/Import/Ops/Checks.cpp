//===- Checks.cpp - Conditions that a step's tensors must meet ------------===//

#include "Ops/Formulas.h"

namespace quipc::importer {

/// A condition is an index that must be 1. Its location carries the message.
static LogicalResult importCheck(Call &call) {
  TensorBuilder &b = call.b;
  Value condition = call.value("condition");
  Value checked = checkIndices(b, condition, 1, 2);
  if (auto check = checked.getDefiningOp<CheckIndexOp>())
    check->setLoc(
        mlir::FusedLoc::get(check.getContext(), {check.getLoc()},
                            b.builder.getStringAttr(call.text("message"))));
  return call.give(condition);
}

void addChecks(OpTable &table) {
  table.add("quipc::check", "Mask condition, String message", importCheck);
}

} // namespace quipc::importer
