// The part of a chunk's work that needs no state, with a block for each chunk.
// docs/internals/recurrences.md has the formulas.

#ifndef QUIPC_KERNELS_RECURRENCEPREPARE_H
#define QUIPC_KERNELS_RECURRENCEPREPARE_H

#include "RecurrencePanels.h"

namespace quipc::recurrence::chunked {

/// The transpose of L, in f32.
using Overlaps = float[panelSize][panelSize];

/// Writes one column of (I + L)⁻¹ into the upper triangle, as a row.
inline void invert(const Overlaps &overlaps, int own, Panel triangles) {
  float column[panelSize];
#pragma unroll
  for (int row = 0; row < panelSize; ++row)
    column[row] = row == own;
#pragma unroll
  for (int known = 0; known < panelSize - 1; ++known)
#pragma unroll
    for (int top = (known + 1) / 4 * 4; top < panelSize; top += 4) {
      float4 four = *reinterpret_cast<const float4 *>(&overlaps[known][top]);
      float factors[] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int row = top; row < top + 4; ++row)
        if (row > known)
          column[row] -= factors[row - top] * column[known];
    }
#pragma unroll
  for (int row = 1; row < panelSize; ++row)
    if (row > own)
      asm volatile("st.shared.b16 [%0], %1;" ::"r"(triangles.find(own, row)),
                   "h"(Element(pack(column[row], 0)))
                   : "memory");
}

/// Fills in the triangles and the factors of the chunk's record.
template <const Form &form>
void prepare(const Problem &problem) {
  __shared__ Decays decays;
  auto chunk = Chunk<form>::getOwn(problem);
  Panel operands = getFirstPanel(), triangles = operands + 2;
  decays.compute(chunk);
  if (threadIdx.x < sizeof(Factors) / sizeof(uint4))
    reinterpret_cast<uint4 *>(chunk.record +
                              chunk.layout.factors)[threadIdx.x] =
        reinterpret_cast<uint4 *>(static_cast<Factors *>(&decays))[threadIdx.x];

  Strip byQuery, byKey;
  chunk.compareKeys(operands, byQuery, byKey);
  auto &overlaps = *reinterpret_cast<Overlaps *>(getSharedMemory());
  Strip::forEach([&](int block, int index) {
    int late = warpTop() + Strip::getRow(index),
        early = Strip::getColumn(block, index);
    float left = decays.between(late, early);
    byQuery.at[block][index] *= left;
    if (form.isDelta)
      overlaps[early][late] =
          byKey.at[block][index] * left * decays.rate[early];
  });
  if (!form.isDelta)
    return Fragments(byQuery).save(chunk.record);

  triangles.write(byQuery);
  __syncthreads();
  if (threadIdx.x < panelSize)
    invert(overlaps, threadIdx.x, triangles);
  __syncthreads();
  triangles.readStrip<Depth>().save(chunk.record);
}

} // namespace quipc::recurrence::chunked

#endif // QUIPC_KERNELS_RECURRENCEPREPARE_H
