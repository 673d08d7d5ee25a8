//===- Totals.h - Whole-batch values from those of the parts ----*- C++ -*-===//

#ifndef QUIPC_LIB_TRAINING_TOTALS_H
#define QUIPC_LIB_TRAINING_TOTALS_H

#include "SplitRows.h"

#include <deque>

namespace quipc {

/// Functions that run over all parts' inputs before a loss function does.
class Counters {
public:
  /// They count for `function`, and run before `first`.
  Counters(mlir::func::FuncOp function, mlir::func::FuncOp first,
           StepEditor &editor)
      : function(function), first(first), editor(editor) {}

  /// A new state that combines `value` over all parts. Later passes may read
  /// what earlier ones have counted; the first is pass 1.
  quip::StateOp count(mlir::Value value, quip::ReduceKind kind, unsigned pass);
  /// The state of a random key that is the same for all parts, from pass 1.
  quip::StateOp getCommonKey();

private:
  struct Pass {
    mlir::func::FuncOp function;
    mlir::IRMapping clones;
  };
  Pass &getPass(unsigned pass);
  quip::StateOp addState(mlir::Value value);

  mlir::func::FuncOp function, first;
  StepEditor &editor;
  std::deque<Pass> passes;
  quip::StateOp key;
  unsigned states = 0;
};

/// Rewrites what a part's function computes from reductions over its rows.
class Totals {
public:
  Totals(mlir::func::FuncOp function, const BatchAnalysis &batch,
         const Division &division, StepEditor &editor)
      : function(function), batch(batch), division(division), editor(editor) {}

  /// Gives counts, and draws that belong to no row, the whole batch's values.
  void countFirst();

  /// The op that keeps `value` from being a sum over the parts, or null.
  mlir::Operation *findNonlinear(mlir::Value value);
  /// A value whose sum over the parts is the whole batch's `value`.
  mlir::Value getShare(mlir::Value value);

  /// Does `write` once, after all parts have run. Its value may be any function
  /// of totals, and gets no gradient.
  void defer(quip::WriteOp write);

private:
  llvm::SmallVector<unsigned, 2> findTerms(mlir::Operation *op) const;
  mlir::Value buildShare(mlir::Value value);
  mlir::Value weigh(mlir::Value value, quip::ReduceKind &kind);
  mlir::Value buildDeferred(mlir::Value value, quip::WriteOp write,
                            mlir::IRMapping &clones);

  mlir::func::FuncOp function, finish;
  const BatchAnalysis &batch;
  const Division &division;
  StepEditor &editor;
  llvm::DenseSet<mlir::Value> linear;
  llvm::DenseMap<mlir::Value, mlir::Value> shares;
  unsigned states = 0;
};

} // namespace quipc

#endif // QUIPC_LIB_TRAINING_TOTALS_H
