//===- Indexing.h - Which elements an op reads ------------------*- C++ -*-===//

#ifndef QUIPC_ANALYSIS_INDEXING_H
#define QUIPC_ANALYSIS_INDEXING_H

#include "dialects/Quip/QuipOps.h"
#include "quipc/Analysis/IndexExpr.h"

namespace quipc {

/// The element of an operand that a view, concat or elementwise op reads for
/// the result's element `index`. For a concat it is in range only if that
/// operand is the one read.
Index getOperandIndex(mlir::Operation *op, unsigned operand,
                      llvm::ArrayRef<IndexExpr> index);

/// `view` as strides into the dense `base`, from which views lead to it.
std::optional<StridedLayout> getLayoutIn(mlir::Value view, mlir::Value base);

/// The same for an operand of a library call, if that op accepts those
/// strides.
std::optional<StridedLayout> getLibraryLayout(mlir::OpOperand &operand,
                                              mlir::Value base);

/// The value under any number of views, or of reshapes.
mlir::Value stripViews(mlir::Value value);
mlir::Value stripReshapes(mlir::Value value);

/// The value that a scatter, or a library op behind another of its kind, adds
/// to in place to give `result`, or null.
mlir::Value getAccumulator(mlir::Value result);

/// A reduction as a walk over rows x columns elements. If the innermost
/// dimension is reduced, each row gives a result. Otherwise each column of
/// every `chunk` rows does.
struct ReductionDomain {
  explicit ReductionDomain(quip::ReduceOp op);

  /// The input's element at a row-major position of the domain.
  Index getInputIndex(const IndexExpr &position) const;

  int64_t rows = 1, columns = 1, chunk = 1;
  bool reducesRows = true;
  /// The input's dimensions in the order of the walk, and their sizes.
  quip::Shape order, sizes;
};

/// Finds integer tensors that are linear in their indices, such as positions.
class LinearValues {
public:
  /// The element at `index`, if `value` is linear.
  std::optional<IndexExpr> evaluate(mlir::Value value,
                                    llvm::ArrayRef<IndexExpr> index);
  /// The same, with variable i for dimension i.
  std::optional<IndexExpr> getForm(mlir::Value value);

private:
  std::optional<IndexExpr> computeForm(mlir::Operation *op);
  std::optional<IndexExpr> computeConcat(quip::ConcatOp op);

  llvm::DenseMap<mlir::Value, std::optional<IndexExpr>> forms;
};

} // namespace quipc

#endif // QUIPC_ANALYSIS_INDEXING_H
