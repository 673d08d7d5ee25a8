//===- Interfaces.h - What passes ask of an op ------------------*- C++ -*-===//

#ifndef QUIPC_DIALECTS_QUIP_INTERFACES_H
#define QUIPC_DIALECTS_QUIP_INTERFACES_H

#include "dialects/Quip/StridedLayout.h"
#include "mlir/IR/OpDefinition.h"

namespace quipc::quip {

/// Linear in each of its first two operands, and in a third that it adds.
template <typename OpT>
struct Bilinear : mlir::OpTrait::TraitBase<OpT, Bilinear> {};

/// A library op that waits for other devices or ranks. It runs exactly where it
/// stands, and always in its operand's memory.
template <typename OpT>
struct Collective : mlir::OpTrait::TraitBase<OpT, Collective> {};

/// It takes several instructions for each element.
template <typename OpT>
struct SpecialFunction : mlir::OpTrait::TraitBase<OpT, SpecialFunction> {};

/// An entry for each operand. None stands for an operand that is read whole.
using PerOperand = llvm::SmallVector<std::optional<int64_t>, 4>;
inline constexpr std::nullopt_t kWhole = std::nullopt;

/// An op as an einsum: each factor is one index, with the dimension at which
/// the operands and the first result have it. Along a dimension that is in no
/// factor, the op needs all positions at once.
struct DimensionRule {
  struct Factor {
    PerOperand operands;
    /// None if the op adds up along it, or takes an extreme.
    std::optional<int64_t> result;
  };

  /// Every dimension of the result but `except` is that of all operands.
  static DimensionRule aligned(mlir::Operation *op,
                               std::optional<int64_t> except = std::nullopt);

  DimensionRule &keep(PerOperand operands, int64_t result) {
    factors.push_back({std::move(operands), result});
    return *this;
  }
  DimensionRule &reduce(PerOperand operands) {
    factors.push_back({std::move(operands), std::nullopt});
    return *this;
  }

  /// The operands' dimensions, if each position along `dim` of the result needs
  /// only that position of them.
  std::optional<PerOperand> findKept(int64_t dim) const;
  /// The same, if the op reduces along that dimension of that operand.
  std::optional<PerOperand> findReduced(unsigned operand, int64_t dim) const;

  llvm::SmallVector<Factor, 4> factors;
};

/// For an op that `checkDimensionRules` accepts.
DimensionRule getDimensionRule(mlir::Operation *op);
/// Fails with a message if an op inside `parent` has no rule.
mlir::LogicalResult checkDimensionRules(mlir::Operation *parent);

struct Arithmetic {
  /// A multiplication and its addition count as two.
  double flops;
  /// The type that is multiplied.
  mlir::Type element;
  /// Its speed, as a share of that of a large GEMM in that type.
  double efficiency = 1;
};

/// As "[2, 3] x [3, 4]".
std::string describeShapes(mlir::ValueRange tensors, llvm::StringRef separator);

} // namespace quipc::quip

#include "dialects/Quip/Interfaces.h.inc"

#endif // QUIPC_DIALECTS_QUIP_INTERFACES_H
