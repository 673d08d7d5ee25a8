//===- HadamardMatrix.h - QuIP#'s Hadamard matrices -------------*- C++ -*-===//
//
// A matrix is the Kronecker product of a dense factor and Sylvester's matrix.
// Checkpoints do not store the factors, so these must match entry for entry.
//
//===----------------------------------------------------------------------===//

#ifndef QUIPC_DIALECTS_QUIP_HADAMARDMATRIX_H
#define QUIPC_DIALECTS_QUIP_HADAMARDMATRIX_H

#include "llvm/ADT/StringRef.h"

#include <optional>
#include <vector>

namespace quipc::quip {

inline constexpr llvm::StringLiteral kHadamardSizes =
    "a power of two times 1, 12, 20, 28, 36, 52, 60, 108, 116, 124, 140, 156 "
    "or 172";

/// The order of the dense factor, if there is a matrix of this size.
std::optional<int64_t> getFactorOrder(int64_t size);

/// The signs of the entries, which all have the magnitude 1 / sqrt(size).
class HadamardMatrix {
public:
  HadamardMatrix(int64_t size, bool transposed);

  bool isNegative(int64_t row, int64_t column) const;

private:
  int64_t order, sylvesterSize;
  std::vector<bool> factorIsNegative;
};

} // namespace quipc::quip

#endif // QUIPC_DIALECTS_QUIP_HADAMARDMATRIX_H
