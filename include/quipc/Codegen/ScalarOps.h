//===- ScalarOps.h - Elementwise quip ops as arith and math -----*- C++ -*-===//

#ifndef QUIPC_CODEGEN_SCALAROPS_H
#define QUIPC_CODEGEN_SCALAROPS_H

#include "dialects/Quip/QuipOps.h"

namespace quipc {

/// Scalars are signless; the `Type` arguments are quip's element types, which
/// know their sign.
class ScalarBuilder : public mlir::ImplicitLocOpBuilder {
public:
  using ImplicitLocOpBuilder::ImplicitLocOpBuilder;

  static mlir::Type getScalarType(mlir::Type element);
  /// f32, f64 or i64: the type in which an element is computed.
  mlir::Type getWideType(mlir::Type element);

  mlir::Value buildConstant(quip::ConstantOp op);
  mlir::Value buildConversion(mlir::Value value, mlir::Type from,
                              mlir::Type to);
  mlir::Value buildElementwise(mlir::Operation *op,
                               llvm::ArrayRef<mlir::Value> operands);
  /// SplitMix64's output number `first + position` for the seed `key`.
  mlir::Value buildRandomBits(mlir::Value key, int64_t first,
                              mlir::Value position);
  mlir::Value buildNot(mlir::Value condition);

private:
  mlir::Value buildNumber(mlir::Type type, int64_t number);
  mlir::Value buildComparison(quip::Comparison comparison, mlir::Value lhs,
                              mlir::Value rhs);
  mlir::Value buildFloatOp(mlir::Operation *op, mlir::Value x, mlir::Value y);
  mlir::Value buildIntegerOp(mlir::Operation *op, mlir::Value x, mlir::Value y);
};

} // namespace quipc

#endif // QUIPC_CODEGEN_SCALAROPS_H
