//===- SplitRows.h - Shrinks a batch's function to one part's ---*- C++ -*-===//

#ifndef QUIPC_LIB_TRAINING_SPLITROWS_H
#define QUIPC_LIB_TRAINING_SPLITROWS_H

#include "BatchAnalysis.h"

namespace quipc {

/// How a batch's rows go to its parts. Rows that always stay together count as
/// one.
struct Division {
  /// For a function that was traced for one part, all parts are full.
  Division(mlir::func::FuncOp function, StepEditor &editor);

  int64_t countParts() const { return microBatches * ranks; }
  int64_t countRows() const { return rankRows * ranks; }
  /// Whether a rank's last micro-batch is filled up with rows that do not
  /// count.
  bool hasFiller() const { return microBatches * partRows != rankRows; }

  int64_t microBatches, ranks, rankRows, partRows = 1;
};

/// Makes `function`, of the unsplit batch, see the rows of one part. Reductions
/// over the rows then cover only those. All else keeps the unsplit batch's
/// value, so every number that came from its size stays right.
void splitRows(mlir::func::FuncOp function, const BatchAnalysis &batch,
               const Division &division, StepEditor &editor);

/// The ops whose results a write needs. Dead ones must stay while an analysis
/// refers to them.
llvm::DenseSet<mlir::Operation *> findLiveOps(mlir::func::FuncOp function);

/// The type of an input in one part.
mlir::RankedTensorType getPartOfInput(quip::StateOp input,
                                      const Division &division);

} // namespace quipc

#endif // QUIPC_LIB_TRAINING_SPLITROWS_H
