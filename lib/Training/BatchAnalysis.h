//===- BatchAnalysis.h - How values depend on a batch's rows ----*- C++ -*-===//

#ifndef QUIPC_LIB_TRAINING_BATCHANALYSIS_H
#define QUIPC_LIB_TRAINING_BATCHANALYSIS_H

#include "RowPlace.h"
#include "quipc/Transforms/StepEditor.h"

namespace quipc {

struct BatchDependence {
  enum class Kind : uint8_t {
    /// The same whatever the rows hold.
    Shared,
    /// From reductions over the rows that need no model, as a count of labels
    /// is. Those can be taken over the whole batch before the model runs.
    Count,
    /// From any other reduction over the rows.
    Total,
    /// Each element belongs to one row.
    Rows,
  };

  /// Whether every part of the batch can know the unsplit batch's value.
  bool isWhole() const { return kind <= Kind::Count; }

  Kind kind = Kind::Shared;
  /// For Rows: see RowPlace.
  int64_t stride = 0;
  bool needsModel = false;
  /// How many passes over the whole batch's inputs must come first.
  unsigned passes = 0;
};

/// Follows the rows through a function, and through the backward passes that
/// it holds. Rows that always stay together may count as one.
class BatchAnalysis {
public:
  BatchAnalysis(mlir::func::FuncOp function, int64_t rows, StepEditor &editor);

  BatchDependence get(mlir::Value value) const {
    return dependences.lookup(value);
  }
  /// How `value`'s own op combines the rows, if it turns them into a count or a
  /// total.
  std::optional<quip::ReduceKind> getReduction(mlir::Value value) const;

  int64_t rows;
  /// For each op that sees rows, in program order, their stride in each
  /// operand. An operand that is whole has one if the op takes it apart by
  /// rows.
  llvm::MapVector<mlir::Operation *, PerOperand> operandStrides;
  /// The first op that lets one row affect another. The analysis ends there.
  mlir::Operation *coupling = nullptr;

private:
  void analyze(mlir::Block &block);
  mlir::LogicalResult analyzeRead(quip::ReadOp read);
  mlir::LogicalResult analyzeOp(mlir::Operation *op);
  mlir::LogicalResult analyzeCustomGradient(quip::CustomGradientOp op);
  mlir::LogicalResult followRows(mlir::OpOperand &operand,
                                 BatchDependence &result);
  bool accept(mlir::Operation *op, const std::optional<PerOperand> &strides);

  StepEditor &editor;
  llvm::DenseMap<mlir::Value, BatchDependence> dependences;
};

} // namespace quipc

#endif // QUIPC_LIB_TRAINING_BATCHANALYSIS_H
