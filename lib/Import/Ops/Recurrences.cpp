//===- Recurrences.cpp - Ops that walk along a sequence -------------------===//

#include "Ops/Formulas.h"

#include "dialects/Quip/AlignmentOps.h"
#include "dialects/Quip/RecurrenceOps.h"

namespace quipc::importer {

static LogicalResult importRecurrence(Call &call) {
  RecurrenceOperands operands{call.value("query"), call.value("key"),
                              call.value("value"), call.value("decay"),
                              call.value("rate")};
  if (StringRef misfit = operands.findMisfit(); !misfit.empty())
    return call.error("it " + misfit);
  return call.give(call.b.create<RecurrenceOp>(
      operands.value.getType(), operands.query, operands.key, operands.value,
      operands.decay, operands.rate));
}

static LogicalResult importAlignments(Call &call) {
  Value scores = call.value("scores"), maySkip = call.value("may_skip");
  Dims shape = shapeOf(scores);
  if (shape.size() != 3 || !llvm::isInt<32>(shape[0]) ||
      isHalf(elementOf(scores)) || !isBoolType(elementOf(maySkip)) ||
      shapeOf(maySkip) != Dims{shape[0], shape[2]})
    return call.error("it needs scores of [batch, frames, places] in at least "
                      "32 bits, and a bool for each place");
  return call.give(call.b.create<SumAlignmentsOp>(
      scores.getType(), call.memory.stopGradient(call.b, scores), maySkip));
}

void addRecurrences(OpTable &table) {
  table.add("quipc::sum_alignments", "FloatTensor scores, Tensor may_skip",
            importAlignments);
  table.add("quipc::recurrence",
            "FloatTensor query, FloatTensor key, FloatTensor value, "
            "FloatTensor decay, FloatTensor? rate",
            importRecurrence);
}

} // namespace quipc::importer
