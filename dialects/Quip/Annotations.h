//===- Annotations.h - Typed keys of discardable attributes -----*- C++ -*-===//

#ifndef QUIPC_DIALECTS_QUIP_ANNOTATIONS_H
#define QUIPC_DIALECTS_QUIP_ANNOTATIONS_H

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/IR/BuiltinOps.h"
#include "quipc/Target/Cards.h"

#include "dialects/Quip/QuipEnums.h.inc"

#define GET_ATTRDEF_CLASSES
#include "dialects/Quip/QuipAttrs.h.inc"

namespace quipc::quip {
namespace annotation {

/// An attribute of one type, on ops of one type.
template <typename OpT, typename AttrT>
struct Single {
  /// Null if it is absent.
  AttrT get(OpT op) const {
    return llvm::cast_if_present<AttrT>(op->getDiscardableAttr(name));
  }
  bool has(OpT op) const { return static_cast<bool>(get(op)); }
  void set(OpT op, AttrT value) const { op->setDiscardableAttr(name, value); }
  /// Whether it was there.
  bool remove(OpT op) const {
    return static_cast<bool>(op->removeDiscardableAttr(name));
  }
  void copy(OpT from, OpT to) const {
    if (AttrT value = get(from))
      set(to, value);
  }

  static bool fits(mlir::Operation *op) {
    if constexpr (std::is_pointer_v<OpT>)
      return true;
    else
      return llvm::isa<OpT>(op);
  }
  static bool fits(mlir::Attribute value) { return llvm::isa<AttrT>(value); }

  llvm::StringLiteral name;
};

template <typename OpT>
struct Flag : Single<OpT, mlir::UnitAttr> {
  void set(OpT op) const {
    op->setDiscardableAttr(this->name, mlir::UnitAttr::get(op->getContext()));
  }
};

template <typename OpT>
struct Count : Single<OpT, mlir::IntegerAttr> {
  using Base = Single<OpT, mlir::IntegerAttr>;

  int64_t getOr(OpT op, int64_t otherwise) const {
    mlir::IntegerAttr count = Base::get(op);
    return count ? count.getValue().getSExtValue() : otherwise;
  }
  void set(OpT op, int64_t count) const {
    Base::set(op, mlir::Builder(op->getContext()).getI64IntegerAttr(count));
  }

  static bool fits(mlir::Operation *op) { return Base::fits(op); }
  static bool fits(mlir::Attribute value) {
    auto count = llvm::dyn_cast<mlir::IntegerAttr>(value);
    return count && count.getType().isSignlessInteger(64) &&
           count.getInt() >= 0;
  }
};

template <typename OpT, typename ItemT>
struct List : Single<OpT, mlir::ArrayAttr> {
  using Base = Single<OpT, mlir::ArrayAttr>;

  /// Empty if it is absent.
  llvm::SmallVector<ItemT> get(OpT op) const {
    mlir::ArrayAttr items = Base::get(op);
    return items ? llvm::SmallVector<ItemT>(items.getAsRange<ItemT>())
                 : llvm::SmallVector<ItemT>();
  }
  void set(OpT op, llvm::ArrayRef<ItemT> items) const {
    Base::set(op,
              mlir::ArrayAttr::get(op->getContext(),
                                   llvm::to_vector_of<mlir::Attribute>(items)));
  }

  static bool fits(mlir::Operation *op) { return Base::fits(op); }
  static bool fits(mlir::Attribute value) {
    auto items = llvm::dyn_cast<mlir::ArrayAttr>(value);
    return items && llvm::all_of(items, llvm::IsaPred<ItemT>);
  }
};

} // namespace annotation

#define ANNOTATION(constant, text, ...)                                        \
  inline constexpr annotation::__VA_ARGS__ constant{llvm::StringLiteral(text)};
#include "dialects/Quip/Annotations.def"

/// Fails with a message unless Annotations.def allows it.
mlir::LogicalResult verifyAnnotation(mlir::Operation *op,
                                     mlir::NamedAttribute attribute);

} // namespace quipc::quip

#endif // QUIPC_DIALECTS_QUIP_ANNOTATIONS_H
