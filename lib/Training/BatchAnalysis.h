//===- BatchAnalysis.h - How values depend on a batch's rows ----*- C++ -*-===//

#ifndef QUIPC_LIB_TRAINING_BATCHANALYSIS_H
#define QUIPC_LIB_TRAINING_BATCHANALYSIS_H

#include "quipc/Transforms/StepEditor.h"

namespace quipc {

struct BatchDependence {
  enum class Kind : uint8_t {
    /// The same for every batch.
    Shared,
    /// Reduced over the rows from the inputs alone, as a count of labels is. It
    /// can
    /// be computed for the whole batch before the model runs.
    Count,
    /// Any other reduction over the rows.
    Total,
    /// Each element belongs to one row.
    Rows,
  };

  Kind kind = Kind::Shared;
  /// For Rows: in row-major order, the elements run through the rows this
  /// often.
  int64_t sweeps = 1;
  bool isFromInputs = true;
  bool usesCount = false;
};

/// Covers the values that a loss depends on.
class BatchAnalysis {
public:
  BatchAnalysis(mlir::Value loss, StepEditor &editor);

  BatchDependence get(mlir::Value value) const {
    return dependences.lookup(value);
  }
  /// Whether `op` turns rows into a count or a total.
  bool reducesRows(mlir::Operation *op) const;

  /// In program order.
  llvm::SmallVector<mlir::Operation *> ops;
  /// The first op that lets one row affect another, or null.
  mlir::Operation *coupling = nullptr;
  /// The rows of one micro-batch.
  int64_t rows = 1;

private:
  BatchDependence analyze(mlir::Operation *op, StepEditor &editor);
  std::optional<int64_t> followRows(mlir::OpOperand &operand) const;
  std::optional<int64_t> findRowDim(mlir::Value value) const;

  llvm::DenseMap<mlir::Value, BatchDependence> dependences;
};

} // namespace quipc

#endif // QUIPC_LIB_TRAINING_BATCHANALYSIS_H
