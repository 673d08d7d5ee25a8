//===- Masks.h - The masks in an attention's region -------------*- C++ -*-===//

#ifndef QUIPC_LIB_ATTENTION_MASKS_H
#define QUIPC_LIB_ATTENTION_MASKS_H

#include "Formulas.h"

namespace quipc {

/// A value of the region through which a mask acts. Where the mask is open, the
/// value is known without looking at the mask.
struct Gate {
  /// A select between a hiding constant and `getPassed`. Or else floats that
  /// need no gradient, and are 0 where open.
  mlir::Value value;
  quip::SelectOp select = {};
  /// The select's condition where the mask is open.
  bool opensOn = true;

  mlir::Value getPassed() { return select->getOperand(opensOn ? 1 : 2); }
  double getPenalty() {
    return *quip::matchNumber(select->getOperand(opensOn ? 2 : 1));
  }
};

class Masks {
public:
  /// Whole tensors are built before `op`. They are [batch, heads, queries,
  /// keys], with 1 for a batch or heads along which no term varies.
  explicit Masks(quip::AttentionOp op);

  /// Whether the gate is open, for each score.
  mlir::Value buildOpen(Gate gate);
  /// The same for all gates, and the op's band. Null if there are neither.
  mlir::Value buildOpen();
  /// What the region and the op's band add to each score.
  mlir::Value buildPenalties();
  /// Null if the op's band hides nothing.
  mlir::Value buildBand();

  /// The changed score, from `arguments` in place of the region's. Gates do not
  /// look at their masks if `isOpen` holds.
  mlir::Value buildChange(quip::TensorBuilder &inside,
                          mlir::ValueRange arguments, mlir::Value isOpen) const;

  /// Operands come before their users.
  llvm::SmallVector<Gate> gates;
  /// Whether the region needs a term even where all gates are open.
  bool hasBias = false;
  /// The terms without their broadcasts.
  llvm::SmallVector<mlir::Value> terms;

private:
  void findGates(mlir::Value value, llvm::DenseSet<mlir::Value> &seen);
  bool mayBeMask(mlir::Value floats) const;

  quip::AttentionOp op;
  /// Null without a region.
  mlir::Block *body = nullptr;
  Inserter b;
  quip::Shape shape;
  /// From the region's terms to whole tensors.
  mlir::IRMapping whole;
  llvm::DenseSet<mlir::Value> usesScore;
};

/// What `quip.fused_attention` has as `spans`, given where the mask is open and
/// where a key may be visible.
mlir::Value buildSpans(quip::TensorBuilder &b, mlir::Value open,
                       mlir::Value visible);

} // namespace quipc

#endif // QUIPC_LIB_ATTENTION_MASKS_H
