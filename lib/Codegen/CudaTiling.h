//===- CudaTiling.h - How threads share a kernel's positions ----*- C++ -*-===//

#ifndef QUIPC_LIB_CODEGEN_CUDATILING_H
#define QUIPC_LIB_CODEGEN_CUDATILING_H

#include <cstdint>

namespace quipc {

/// What a tiling has to respect.
struct KernelShape {
  int64_t rows, columns, chunk;
  /// The size of the narrowest element that is read or written along the
  /// columns.
  int64_t elementBytes;
  /// What each row reads for itself.
  int64_t rowBytes;
  bool reducesRows, reducesColumns, accumulates, accumulatesInOrder;
  /// Whether it has Hadamard transforms, some on tensor cores, some of 32 bits
  /// or more.
  bool transformsRows, usesTensorCores, transformsWideRows;
  /// A transform's row may have several pieces of `columns`.
  int64_t longestTransform, transforms, columnSums;
  /// Whether it has one running sum, and at most one more sweep.
  bool isOneSoftmax;
};

/// A block has `height` x `width` threads, and covers `blockRows` rows of one
/// of `tiles` ranges of columns. A thread takes `steps` vectors of `lanes`
/// adjacent elements from each of its rows.
struct CudaTiling {
  explicit CudaTiling(const KernelShape &shape);

  int64_t getTileColumns() const { return lanes * width * steps; }

  int64_t lanes = 1, width = 1, height = 1, steps = 1, tiles = 1, blockRows = 1;
  /// Ordered accumulation gives each target to one of this many blocks.
  int64_t owners = 1;
  int64_t blocks = 1;
  /// Registers must be left for this many blocks on a multiprocessor; 0 leaves
  /// that to the compiler.
  int64_t blocksAtOnce = 0;
  /// The registers that a transform may take for its sums.
  int64_t spareRegisters = 0;
  /// Whether a row is short enough to stay in registers between sweeps.
  bool keepsRow = true;
  /// Whether a block has the cache fetch its next row while it finishes one.
  bool prefetches = false;
  /// Likewise, as soon as it starts on one.
  bool prefetchesEarly = false;
  /// How many steps are unrolled; 0 for all.
  int64_t unrolledSteps = 0;

private:
  void tileHeldRows(const KernelShape &shape);
  void tileRows(const KernelShape &shape);
  void tileColumns(const KernelShape &shape);
};

} // namespace quipc

#endif // QUIPC_LIB_CODEGEN_CUDATILING_H
