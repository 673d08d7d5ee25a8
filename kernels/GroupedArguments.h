// What lib/Providers passes to the kernels of grouped products, on any target.

#ifndef QUIPC_KERNELS_GROUPEDARGUMENTS_H
#define QUIPC_KERNELS_GROUPEDARGUMENTS_H

namespace quipc::grouped {

/// One of two products. Strides count elements, and the result is dense.
///
///   by row:  result[r] = lhs[r] × rhs[the group of r], or × its transpose
///   outer:   result[g] = addend[g] + Σ lhs[r]ᵀ × rhs[r] over the rows of g
///
/// With 8 bits, the products are scaled. The operands of an outer one are then
/// transposed copies, as Fp8Arguments.h describes.
struct Problem {
  const void *lhs, *rhs, *addend;
  void *result;
  /// As `quip.sort_rows` gives it.
  const int *table;
  /// Instead of a table: the one group has this many rows, from the first on.
  const long long *count;
  long long lhsStride, rhsStride, groupStride;
  int groups, rows, lhsColumns, columns;
  /// For each row of the lhs in memory, unless it is outer; and for all.
  const float *scales, *scale;

  constexpr int getStart(int group) const {
    if (table)
      return table[group];
    return group == 0 || *count < 0 ? 0
           : *count < rows          ? static_cast<int>(*count)
                                    : rows;
  }
  constexpr int getRow(int place) const {
    return table ? table[groups + 1 + place] : place;
  }
};

/// What a kernel is compiled for.
struct Form {
  bool isOuter, isTransposed, isRouted;
  /// This many adjacent rows of the operand are one row in memory.
  int lhsShare, rhsShare;
  bool isFp8;

  /// Whether each row in memory is one step of the sums.
  constexpr bool hasRowsAsDepth() const { return isOuter && !isFp8; }
};

constexpr float getScale(const Problem &problem, Form form, int row) {
  return *problem.scale *
         (form.isOuter ? 1 : problem.scales[row / form.lhsShare]);
}

/// It takes a block for each group.
struct Sorting {
  const long long *choices;
  int *table;
  long long rows;
};
constexpr int sortingThreads = 1024;

namespace plain {
constexpr int tileSize = 64, threads = 256;
} // namespace plain

namespace ampere {
constexpr int tileSize = 128, tileDepth = 32, slots = 3, threads = 128;
constexpr int sharedBytes = slots * 2 * tileSize * tileDepth * 2;
} // namespace ampere

namespace host {
constexpr int tileRows = 192, tileColumns = 128;
} // namespace host

} // namespace quipc::grouped

#endif // QUIPC_KERNELS_GROUPEDARGUMENTS_H
