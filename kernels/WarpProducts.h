// The copies and tensor cores that every supported GPU has.

#ifndef QUIPC_KERNELS_WARPPRODUCTS_H
#define QUIPC_KERNELS_WARPPRODUCTS_H

#include "Instructions.h"

namespace quipc::hopper {

/// Starts to copy 16 bytes. Stores zeros, and reads nothing, unless it
/// `exists`.
inline void startChunk(Address target, const void *source, bool exists) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target),
               "l"(source), "r"(exists ? 16 : 0)
               : "memory");
}

/// Four matrices of 8 × 8. Each lane names one of their rows.
template <Along Rows>
Fragment loadMatrices(Address row) {
  Fragment f;
  if constexpr (Rows == Depth)
    asm volatile(
        "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
        : "=r"(f.pairs[0]), "=r"(f.pairs[1]), "=r"(f.pairs[2]), "=r"(f.pairs[3])
        : "r"(row)
        : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16"
                 " {%0, %1, %2, %3}, [%4];"
                 : "=r"(f.pairs[0]), "=r"(f.pairs[1]), "=r"(f.pairs[2]),
                   "=r"(f.pairs[3])
                 : "r"(row)
                 : "memory");
  return f;
}

/// This lane's pair in the transpose of a matrix of 8 × 8.
inline Pair transpose(Pair pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

/// Adds lhs × rhsᵀ to this lane's eight sums of a block of 16 × 16. The
/// middle two matrices of `rhs` have changed places, so that an instruction's
/// registers are neighbours.
inline void addBlock(float *sums, const Fragment &lhs, const Fragment &rhs) {
#pragma unroll
  for (int half = 0; half < 2; ++half, sums += 4)
    asm("mma.sync.aligned.m16n8k16.row.col.f32." QUIPC_ELEMENT "." QUIPC_ELEMENT
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(lhs.pairs[0]), "r"(lhs.pairs[1]), "r"(lhs.pairs[2]),
          "r"(lhs.pairs[3]), "r"(rhs.pairs[2 * half]),
          "r"(rhs.pairs[2 * half + 1]));
}

} // namespace quipc::hopper

#endif // QUIPC_KERNELS_WARPPRODUCTS_H
