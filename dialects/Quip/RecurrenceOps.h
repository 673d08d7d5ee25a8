//===- RecurrenceOps.h - Linear attention with decay ------------*- C++ -*-===//

#ifndef QUIPC_DIALECTS_QUIP_RECURRENCEOPS_H
#define QUIPC_DIALECTS_QUIP_RECURRENCEOPS_H

#include "dialects/Quip/QuipOps.h"

namespace quipc::quip {

/// What both passes of a recurrence take.
struct RecurrenceOperands {
  /// What keeps them from being one, or empty.
  llvm::StringRef findMisfit() const;

  int64_t countSequences() const { return shapeOf(value)[0] * getHeads(); }
  int64_t getLength() const { return shapeOf(value)[1]; }
  int64_t getHeads() const { return shapeOf(value)[2]; }
  int64_t getKeySize() const { return shapeOf(key)[3]; }
  int64_t getValueSize() const { return shapeOf(value)[3]; }
  bool decaysByKey() const { return shapeOf(decay)[3] > 1; }
  /// Whether chunks of tokens can be multiplied on tensor cores.
  bool isChunkable() const;
  /// That of the gradients of queries and keys.
  mlir::RankedTensorType getTypeOfKeysByHead() const;

  mlir::Value query, key, value, decay, rate;
};

} // namespace quipc::quip

#define GET_OP_CLASSES
#include "dialects/Quip/RecurrenceOps.h.inc"

#endif // QUIPC_DIALECTS_QUIP_RECURRENCEOPS_H
