//===- LabelledRows.h - A head's rows, labelled ones first ------*- C++ -*-===//

#ifndef QUIPC_LIB_TRANSFORMS_LABELLEDROWS_H
#define QUIPC_LIB_TRANSFORMS_LABELLEDROWS_H

#include "quipc/Transforms/StepEditor.h"

namespace quipc {

/// Builds an order of a head's rows in which those that matter come first.
class LabelledRows {
public:
  /// The rows that matter are those in which the condition holds, or fails.
  struct Mask {
    explicit operator bool() const { return static_cast<bool>(condition); }
    bool operator==(const Mask &) const = default;

    mlir::Value condition;
    bool isNegated = false;
  };

  /// One that selects away all that is made of these values, which have a
  /// number for each row, or else none. Covered ops lead only to those values.
  static Mask findMask(mlir::ValueRange values,
                       llvm::function_ref<bool(mlir::Operation *)> isCovered);

  LabelledRows(Inserter &b, Mask given, int64_t rowsPerChunk);

  /// Both give a matrix zeros in the rows that do not matter, and likewise its
  /// gradient.
  mlir::Value moveToFront(mlir::Value matrix);
  mlir::Value moveBack(mlir::Value matrix);

  /// `product` for the rows of one chunk, as far as they matter.
  mlir::Value multiply(quip::MatmulOp product, mlir::Value lhs, int64_t first);

private:
  /// For each row, the row that it comes from, and whether that matters.
  struct Move {
    mlir::Value sources, matters;
  };

  mlir::Value move(mlir::Value matrix, Move there, Move back);

  Inserter &b;
  int64_t rowsPerChunk;
  Move forwards, backwards;
  mlir::Value counts;
};

} // namespace quipc

#endif // QUIPC_LIB_TRANSFORMS_LABELLEDROWS_H
