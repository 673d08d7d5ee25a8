// Grouped products of any type and alignment, without tensor cores. Prelude.h
// and QUIPC_ROUND come first.

#ifndef QUIPC_KERNELS_GROUPEDPLAIN_H
#define QUIPC_KERNELS_GROUPEDPLAIN_H

#include "GroupedTiles.h"

namespace quipc::grouped::plain {

constexpr int tileDepth = 16, ownSize = 4, threadsAcross = tileSize / ownSize;

template <const Form &form, typename Input, typename Result>
void multiplyTile(const Problem &problem) {
  using Real = decltype(unpack(Input()));
  __shared__ Real lhs[tileDepth][tileSize + 1], rhs[tileDepth][tileSize + 1];
  Job job;
  if (!findOwnJob<tileSize>(problem, form.isOuter, job))
    return;

  auto readRouted = [&](const void *matrix, long long stride, int share,
                        int place, int column, int columns) -> Real {
    if (place >= job.end || column >= columns)
      return 0;
    return unpack(static_cast<const Input *>(
        matrix)[problem.getRow(place) / share * stride + column]);
  };
  auto readLhs = [&](int depth, int width) {
    return readRouted(problem.lhs, problem.lhsStride, form.lhsShare,
                      job.begin + (form.isOuter ? depth : width),
                      form.isOuter ? job.top + width : depth,
                      problem.lhsColumns);
  };
  auto readRhs = [&](int depth, int width) -> Real {
    int column = job.left + width;
    if (form.isOuter)
      return readRouted(problem.rhs, problem.rhsStride, form.rhsShare,
                        job.begin + depth, column, problem.columns);
    if (depth >= problem.lhsColumns || column >= problem.columns)
      return 0;
    return unpack(static_cast<const Input *>(
        problem.rhs)[job.group * problem.groupStride +
                     (form.isTransposed ? column * problem.rhsStride + depth
                                        : depth * problem.rhsStride + column)]);
  };
  // Adjacent threads read adjacent elements.
  auto fill = [&](auto &tile, auto read, bool runsAlongDepth, int first) {
#pragma unroll
    for (int index = 0; index < tileDepth * tileSize / threads; ++index) {
      int at = index * threads + threadIdx.x;
      int depth = runsAlongDepth ? at % tileDepth : at / tileSize,
          width = runsAlongDepth ? at / tileDepth : at % tileSize;
      tile[depth][width] = read(first + depth, width);
    }
  };

  int top = threadIdx.x / threadsAcross, left = threadIdx.x % threadsAcross;
  int end = form.isOuter ? job.end - job.begin : problem.lhsColumns;
  Real sums[ownSize][ownSize] = {};
  for (int first = 0; first < end; first += tileDepth) {
    fill(lhs, readLhs, !form.isOuter, first);
    fill(rhs, readRhs, form.isTransposed, first);
    __syncthreads();
#pragma unroll
    for (int depth = 0; depth < tileDepth; ++depth)
#pragma unroll
      for (int at = 0; at < ownSize * ownSize; ++at)
        sums[at / ownSize][at % ownSize] +=
            lhs[depth][top + at / ownSize * threadsAcross] *
            rhs[depth][left + at % ownSize * threadsAcross];
    __syncthreads();
  }

#pragma unroll
  for (int at = 0; at < ownSize * ownSize; ++at) {
    long long row = findResultRow(problem, form.isOuter, job,
                                  top + at / ownSize * threadsAcross);
    int column = job.left + left + at % ownSize * threadsAcross;
    if (row < 0 || column >= problem.columns)
      continue;
    long long place = row * problem.columns + column;
    Real sum = sums[at / ownSize][at % ownSize];
    if (problem.addend)
      sum += unpack(static_cast<const Result *>(problem.addend)[place]);
    ::pack(static_cast<Result *>(problem.result)[place], QUIPC_ROUND(sum));
  }
}

} // namespace quipc::grouped::plain

#endif // QUIPC_KERNELS_GROUPEDPLAIN_H
