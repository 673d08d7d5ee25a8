//===- IndexExpr.h - Index arithmetic that knows its ranges -----*- C++ -*-===//
//
// MLIR's affine expressions do not know how large a dimension is, so they
// cannot see that a reshape undoes another, or that eight lanes read adjacent
// elements.
//
//===----------------------------------------------------------------------===//

#ifndef QUIPC_ANALYSIS_INDEXEXPR_H
#define QUIPC_ANALYSIS_INDEXEXPR_H

#include "mlir/IR/AffineExpr.h"
#include "llvm/ADT/STLFunctionalExtras.h"
#include "llvm/ADT/SmallVector.h"

#include <compare>
#include <memory>

namespace quipc {

/// A constant plus multiples of digits, in a canonical form: expressions that
/// compare equal are equal, and equal ones nearly always compare so.
class IndexExpr {
public:
  /// (base / divisor) % modulus, where the base is a variable or an expression
  /// and is never negative. A modulus of 0 is none.
  struct Digit {
    std::shared_ptr<const IndexExpr> expression;
    unsigned variable = 0;
    int64_t baseExtent = 0;
    int64_t divisor = 1;
    int64_t modulus = 0;

    bool isVariable() const {
      return !expression && divisor == 1 && modulus == 0;
    }
  };
  struct Term {
    Digit digit;
    int64_t factor;
  };

  IndexExpr(int64_t constant = 0) : constant(constant) {}
  /// A variable in [0, extent).
  static IndexExpr variable(unsigned number, int64_t extent);
  /// Dimension i of `expression` stands for `dims[i]`.
  static IndexExpr fromAffine(mlir::AffineExpr expression,
                              llvm::ArrayRef<IndexExpr> dims);
  /// `dims` gives the dimension that stands for a variable.
  mlir::AffineExpr toAffine(mlir::MLIRContext *context,
                            llvm::function_ref<unsigned(unsigned)> dims) const;

  IndexExpr operator+(const IndexExpr &other) const;
  IndexExpr operator-(const IndexExpr &other) const {
    return *this + other * -1;
  }
  IndexExpr operator*(int64_t factor) const;
  /// The quotient and the remainder.
  std::pair<IndexExpr, IndexExpr> divide(int64_t divisor) const;
  IndexExpr floorDiv(int64_t divisor) const { return divide(divisor).first; }
  IndexExpr mod(int64_t divisor) const { return divide(divisor).second; }

  std::strong_ordering operator<=>(const IndexExpr &other) const;
  bool operator==(const IndexExpr &other) const {
    return std::is_eq(*this <=> other);
  }

  int64_t getConstant() const { return constant; }
  llvm::ArrayRef<Term> getTerms() const { return terms; }
  bool isConstant() const { return terms.empty(); }
  /// Bounds, which are reached if all digits are variables.
  int64_t getMin() const;
  int64_t getMax() const;
  bool uses(unsigned variable) const;
  bool isMultipleOf(int64_t number) const;

private:
  static IndexExpr fromDigit(Digit digit);
  std::pair<IndexExpr, IndexExpr> splitMultiples(int64_t unit) const;
  IndexExpr joinDigits() const;

  llvm::SmallVector<Term, 2> terms;
  int64_t constant;
};

/// One expression per dimension.
using Index = llvm::SmallVector<IndexExpr, 4>;

IndexExpr linearize(llvm::ArrayRef<IndexExpr> index,
                    llvm::ArrayRef<int64_t> shape);
Index delinearize(const IndexExpr &position, llvm::ArrayRef<int64_t> shape);
/// Variable i for dimension i.
Index getVariables(llvm::ArrayRef<int64_t> shape);

} // namespace quipc

#endif // QUIPC_ANALYSIS_INDEXEXPR_H
