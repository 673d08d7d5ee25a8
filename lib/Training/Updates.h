//===- Updates.h - Applies an optimizer's rule to its tensors ---*- C++ -*-===//

#ifndef QUIPC_LIB_TRAINING_UPDATES_H
#define QUIPC_LIB_TRAINING_UPDATES_H

#include "quipc/Optimizers/Optimizers.h"
#include "quipc/Sharding/Shards.h"

namespace quipc::updates {

/// Where some weights, their gradient and their copies lie.
using Places = llvm::DenseMap<quip::Role, quip::StateOp>;
/// The optimizer's state, by slot.
using Slots = llvm::MapVector<llvm::StringRef, quip::StateOp>;

/// What a rule updates at once.
struct Piece {
  Places places;
  Slots slots;
};

struct Group {
  quip::GroupAttr described;
  /// Null if its rules are traced.
  const Optimizer *builtIn;
};

/// Parameters of one group and type, with the same kind of 16-bit copy or none.
struct Family {
  /// Gives what `copy` is to hold for those weights.
  mlir::Value round(Inserter &b, mlir::Value weights, quip::StateOp copy) const;
  /// The slabs, if their elements match, and else each parameter's piece.
  llvm::SmallVector<Piece> listAlignedPieces() const;

  llvm::SmallVector<quip::StateOp> parameters;
  Places slabs;
  Slots slots;
  /// Each parameter's part of those.
  llvm::MapVector<quip::StateOp, Piece> pieces;
  quip::StateOp stepCounts;
  mlir::FloatAttr factor;
  /// Whether the gradients are, and with them the optimizer's state.
  bool isSharded = false;
};

/// What all updates of a group share.
struct Step {
  StepEditor &editor;
  Inserter &b;
  ShardBuilder &shards;
  Group group;
  llvm::function_ref<mlir::Value(llvm::StringRef name)> get;
  /// Scalars. The gradients are multiplied by `factor`, unless it is null.
  mlir::Value applies, factor;
};

mlir::LogicalResult updateFamily(const Step &step, const Family &family);

} // namespace quipc::updates

#endif // QUIPC_LIB_TRAINING_UPDATES_H
