//===- QuipOps.h - The quip dialect -----------------------------*- C++ -*-===//

#ifndef QUIPC_DIALECTS_QUIP_QUIPOPS_H
#define QUIPC_DIALECTS_QUIP_QUIPOPS_H

#include "dialects/Quip/Annotations.h"
#include "dialects/Quip/Interfaces.h"
#include "mlir/Bytecode/BytecodeOpInterface.h"
#include "mlir/IR/Builders.h"
#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/OpImplementation.h"
#include "mlir/IR/SymbolTable.h"
#include "mlir/Interfaces/InferTypeOpInterface.h"
#include "mlir/Interfaces/SideEffectInterfaces.h"
#include "quipc/Target/Libraries.h"

#include "dialects/Quip/QuipDialect.h.inc"

#define GET_OP_CLASSES
#include "dialects/Quip/QuipOps.h.inc"

namespace quipc::quip {

using Shape = llvm::SmallVector<int64_t, 4>;

inline mlir::RankedTensorType typeOf(mlir::Value value) {
  return llvm::cast<mlir::RankedTensorType>(value.getType());
}
inline llvm::ArrayRef<int64_t> shapeOf(mlir::Value value) {
  return typeOf(value).getShape();
}
inline int64_t rankOf(mlir::Value value) { return typeOf(value).getRank(); }
inline int64_t sizeOf(mlir::Value value) {
  return typeOf(value).getNumElements();
}
inline mlir::Type elementOf(mlir::Value value) {
  return typeOf(value).getElementType();
}
inline bool isFloat(mlir::Value value) {
  return llvm::isa<mlir::FloatType>(elementOf(value));
}
inline bool isHalf(mlir::Type element) {
  return element.isBF16() || element.isF16();
}

inline bool isUnsigned(mlir::Type element) {
  return element.isUnsignedInteger() || element.isInteger(1);
}

/// An i1 takes a byte.
inline int64_t elementBytes(mlir::Type element) {
  return (element.getIntOrFloatBitWidth() + 7) / 8;
}
inline int64_t bytesOf(mlir::ShapedType type) {
  return type.getNumElements() * elementBytes(type.getElementType());
}
inline int64_t bytesOf(mlir::Value value) { return bytesOf(typeOf(value)); }

/// Whether every value of element type `from` is exact in `to`.
bool isExactConversion(mlir::Type from, mlir::Type to);

/// A constant of `type` filled with `number`, rounded to the element type.
mlir::DenseElementsAttr getSplat(mlir::ShapedType type, double number);
mlir::DenseElementsAttr getIntegerSplat(mlir::ShapedType type, int64_t number);

/// The number that fills `value`, if it is a constant.
std::optional<double> matchNumber(mlir::Value value);
std::optional<int64_t> matchInteger(mlir::Value value);

/// Whether `op` only renumbers the elements of its one operand.
inline bool isView(mlir::Operation *op) {
  return llvm::isa_and_nonnull<ReshapeOp, BroadcastOp, TransposeOp, SliceOp>(
      op);
}

inline bool isLibraryCall(mlir::Operation *op) {
  return llvm::isa_and_nonnull<LibraryOpInterface>(op);
}

} // namespace quipc::quip

#endif // QUIPC_DIALECTS_QUIP_QUIPOPS_H
