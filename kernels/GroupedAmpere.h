// Grouped products of 16-bit numbers on any card, with `mma.sync`.
//
// A block takes one tile, and each of its four warps a quarter of that.

#ifndef QUIPC_KERNELS_GROUPEDAMPERE_H
#define QUIPC_KERNELS_GROUPEDAMPERE_H

#include "GroupedTiles.h"

namespace quipc::grouped::ampere {

constexpr int operandBytes = tileSize * tileDepth * sizeof(Element);
constexpr int ownChunks = operandBytes / chunkBytes / threads;
constexpr int warpSize = tileSize / 2, warpFragments = warpSize / 16;

/// One step of an operand in shared memory.
template <Along Rows>
struct Stage {
  static constexpr int rowChunks =
      (Rows == Depth ? tileDepth : tileSize) / chunkColumns;

  static int ownRow(int index) {
    return threadIdx.x / rowChunks + index * (threads / rowChunks);
  }
  static int ownColumn() { return threadIdx.x % rowChunks * chunkColumns; }

  /// Swizzled, so that eight rows of a chunk lie in different banks.
  Address find(int row, int column) const {
    int twist = Rows == Depth ? row / 2 % 4 : row % 8;
    return start +
           (row * rowChunks + (column / chunkColumns ^ twist)) * chunkBytes;
  }

  /// This thread's chunk of `row`, which is null or has `end` columns.
  void fill(int index, const Element *row, int first, int end,
            const void *anywhere) const {
    int column = first + ownColumn();
    bool exists = row && column < end;
    startChunk(find(ownRow(index), ownColumn()),
               exists ? row + column : static_cast<const Element *>(anywhere),
               exists);
  }

  /// 16 × 16 elements, as the lhs of an instruction.
  Fragment read(int width, int depth) const {
    width += lane() / 8 % 2 * 8;
    depth += lane() / 16 * 8;
    return loadMatrices<Rows>(Rows == Depth ? find(width + lane() % 8, depth)
                                            : find(depth + lane() % 8, width));
  }

  Address start;
};

/// With `IsWide`, the result is f32.
template <const Form &form, bool IsWide>
class Block {
public:
  explicit Block(const Problem &problem) : problem(problem) {}

  void run() {
    if (!findOwnJob<tileSize>(problem, form.isOuter, job))
      return;
    int steps = divideUp(
        form.isOuter ? job.end - job.begin : problem.lhsColumns, tileDepth);
    findRows(job.begin);
#pragma unroll
    for (int step = 0; step < slots - 1; ++step)
      load(step, step < steps);
    for (int step = 0; step < steps; ++step) {
      asm volatile("cp.async.wait_group %0;" ::"n"(slots - 2) : "memory");
      __syncthreads();
      Operands first = read(step, 0);
      load(step + slots - 1, step + slots - 1 < steps);
      Operands second = read(step, stepDepth);
      add(first);
      add(second);
    }
    store();
  }

private:
  using Lhs = Stage<form.isOuter ? Width : Depth>;
  using Rhs = Stage<form.isTransposed ? Depth : Width>;
  struct Operands {
    Fragment lhs[warpFragments], rhs[warpFragments];
  };

  static Address findSlot(unsigned step) {
    extern __shared__ uint4 ampereMemory[];
    return addressOf(ampereMemory) + step % slots * 2 * operandBytes;
  }
  static int warpTop() { return threadIdx.x / warpThreads / 2 * warpSize; }
  static int warpLeft() { return threadIdx.x / warpThreads % 2 * warpSize; }

  void findRows(int begin) {
#pragma unroll
    for (int index = 0; index < ownChunks; ++index) {
      int place = begin + Lhs::ownRow(index);
      rows[index] = place < job.end ? problem.getRow(place) : -1;
    }
  }

  template <int Share>
  const Element *findOwnRow(const void *matrix, long long stride, int index) {
    return rows[index] < 0 ? nullptr
                           : findRow<Share>(matrix, stride, rows[index]);
  }

  void load(int step, bool exists) {
    Lhs lhs{findSlot(step)};
    Rhs rhs{findSlot(step) + operandBytes};
    int depth = step * tileDepth;
#pragma unroll
    for (int index = 0; index < ownChunks && exists; ++index) {
      lhs.fill(index,
               findOwnRow<form.lhsShare>(problem.lhs, problem.lhsStride, index),
               form.isOuter ? job.top : depth, problem.lhsColumns, problem.lhs);
      if (form.isOuter)
        rhs.fill(
            index,
            findOwnRow<form.rhsShare>(problem.rhs, problem.rhsStride, index),
            job.left, problem.columns, problem.rhs);
      else if (form.isTransposed)
        rhs.fill(index,
                 findWeights(job.left + Rhs::ownRow(index), problem.columns),
                 depth, problem.lhsColumns, problem.rhs);
      else
        rhs.fill(index,
                 findWeights(depth + Rhs::ownRow(index), problem.lhsColumns),
                 job.left, problem.columns, problem.rhs);
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
    if (form.isOuter)
      findRows(job.begin + depth + tileDepth);
  }

  const Element *findWeights(int row, int end) const {
    return row < end ? findRow<1>(problem.rhs, problem.rhsStride, row) +
                           job.group * problem.groupStride
                     : nullptr;
  }

  Operands read(int step, int depth) const {
    Operands operands;
#pragma unroll
    for (int index = 0; index < warpFragments; ++index) {
      operands.lhs[index] =
          Lhs{findSlot(step)}.read(warpTop() + 16 * index, depth);
      operands.rhs[index] = Rhs{findSlot(step) + operandBytes}.read(
          warpLeft() + 16 * index, depth);
    }
    return operands;
  }

  void add(const Operands &operands) {
#pragma unroll
    for (int down = 0; down < warpFragments; ++down)
#pragma unroll
      for (int across = 0; across < 2 * warpFragments; ++across) {
        const Pair *lhs = operands.lhs[down].pairs,
                   *rhs = operands.rhs[across / 2].pairs + across % 2;
        float *own = sums[down][across];
        asm("mma.sync.aligned.m16n8k16.row.col.f32." QUIPC_ELEMENT
            "." QUIPC_ELEMENT ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7},"
            " {%8, %9}, {%0, %1, %2, %3};"
            : "+f"(own[0]), "+f"(own[1]), "+f"(own[2]), "+f"(own[3])
            : "r"(lhs[0]), "r"(lhs[1]), "r"(lhs[2]), "r"(lhs[3]), "r"(rhs[0]),
              "r"(rhs[2]));
      }
  }

  void store() {
#pragma unroll
    for (int half = 0; half < 2 * warpFragments; ++half) {
      long long row = findResultRow(problem, form.isOuter, job,
                                    warpTop() + 8 * half + lane() / 4);
#pragma unroll
      for (int across = 0; across < 2 * warpFragments; ++across) {
        int column = job.left + warpLeft() + 8 * across + lane() % 4 * 2;
        const float *own = sums[half / 2][across] + half % 2 * 2;
        if (row >= 0 && column < problem.columns)
          storePair((row * problem.columns + column) / 2, own[0], own[1]);
      }
    }
  }

  void storePair(long long at, float first, float second) {
    if constexpr (IsWide) {
      float2 old = problem.addend
                       ? static_cast<const float2 *>(problem.addend)[at]
                       : float2{};
      static_cast<float2 *>(problem.result)[at] = {old.x + first,
                                                   old.y + second};
    } else {
      static_cast<Pair *>(problem.result)[at] = hopper::pack(first, second);
    }
  }

  const Problem &problem;
  Job job;
  /// Those that this thread loads next, or -1.
  int rows[ownChunks];
  float sums[warpFragments][2 * warpFragments][4] = {};
};

} // namespace quipc::grouped::ampere

#endif // QUIPC_KERNELS_GROUPEDAMPERE_H
