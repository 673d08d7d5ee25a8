//===- Fp8Operands.h - A function's values in 8 bits ------------*- C++ -*-===//

#ifndef QUIPC_LIB_PRODUCTS_FP8OPERANDS_H
#define QUIPC_LIB_PRODUCTS_FP8OPERANDS_H

#include "dialects/Quip/Fp8Ops.h"
#include "dialects/Quip/QuantOps.h"
#include "quipc/Transforms/StepEditor.h"

#include <map>

namespace quipc {

/// Stands for `bytes` times `scales`.
struct Scaled {
  /// Padded with zeros to whole vectors.
  mlir::Value bytes;
  /// A column, or one number.
  mlir::Value scales;
};

/// What all of a module's functions share.
class Fp8States {
public:
  explicit Fp8States(StepEditor &editor) : editor(editor) {}

  bool isTrained(mlir::Value weight);
  /// `refresh` writes it. Null if the matrix is not frozen.
  quip::StateOp getScale(quip::DecodeOp decode);
  /// For something of that type that is made of `weight`.
  quip::StateOp getCopy(quip::StateOp weight, mlir::Value like,
                        bool transposed);

  StepEditor &editor;

private:
  mlir::func::FuncOp refresh;
  std::map<StepEditor::FrozenKey, quip::StateOp> scales;
  llvm::DenseMap<std::tuple<quip::StateOp, mlir::Type, int>, quip::StateOp>
      copies;
};

/// Rounds each value once, for all its products. Ask in the order of the
/// function, with the op that needs the answer.
class Fp8Operands {
public:
  Fp8Operands(mlir::func::FuncOp function, Fp8States &states)
      : function(function), states(states) {}

  /// With a scale for each row.
  Scaled getRows(mlir::Value value);
  /// Null members if no product has asked for them.
  Scaled lookUpRows(mlir::Value value) const { return rows.lookup(value); }
  /// With one scale, and whole vectors both ways.
  Scaled getWeights(mlir::Value value, bool transposed, mlir::Operation *user);
  /// A `quip.transpose_fp8` or, with a `table`, a `quip.transpose_routed`.
  mlir::Value transpose(mlir::Value bytes, mlir::Value factors,
                        mlir::Operation *user, mlir::Value table = {},
                        int64_t groups = 0);

private:
  /// Null members unless `value` can be decoded straight to 8 bits.
  Scaled decode(mlir::Value value, bool transposed, mlir::Operation *user);
  Scaled roundWeights(mlir::Value value, bool transposed,
                      mlir::Operation *user);
  /// The same, once for all micro-batches.
  Scaled roundAhead(quip::StateOp weight, bool transposed,
                    mlir::Operation *user);

  mlir::func::FuncOp function, ahead;
  Fp8States &states;
  llvm::DenseMap<quip::StateOp, mlir::Value> readsAhead;
  llvm::DenseSet<quip::StateOp> writtenAhead;
  llvm::DenseMap<mlir::Value, Scaled> rows, weights;
  llvm::DenseMap<mlir::Value, mlir::Value> decodedScales;
  llvm::DenseMap<std::tuple<mlir::Value, mlir::Value, mlir::Value>, mlir::Value>
      transposes;
};

/// With zeros, to a multiple of `kFp8Multiple`.
mlir::Value padToVectors(quip::TensorBuilder &b, mlir::Value value,
                         int64_t dim);

} // namespace quipc

#endif // QUIPC_LIB_PRODUCTS_FP8OPERANDS_H
