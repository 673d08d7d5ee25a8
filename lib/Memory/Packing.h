//===- Packing.h - Offsets for blocks with lifetimes ------------*- C++ -*-===//
//
// Knows nothing of the IR. The same blocks always get the same offsets.
//
//===----------------------------------------------------------------------===//

#ifndef QUIPC_LIB_MEMORY_PACKING_H
#define QUIPC_LIB_MEMORY_PACKING_H

#include "llvm/ADT/ArrayRef.h"

#include <compare>
#include <vector>

namespace quipc::packing {

/// Memory that is in use from command `first` to command `last`, inclusive.
/// Every list of blocks is in order of `first`.
struct Block {
  auto operator<=>(const Block &) const = default;

  int64_t first, last, bytes;
};

struct Placement {
  /// One for each block. Each is a sum of blocks' sizes, and so as aligned as
  /// those are.
  std::vector<int64_t> offsets;
  int64_t height = 0;
};

/// The most bytes in use at once, which no placement can be lower than.
int64_t findPeak(llvm::ArrayRef<Block> blocks);

/// Searches, with bounded effort, until it is close to `goal` or under it.
Placement pack(llvm::ArrayRef<Block> blocks, int64_t goal);

/// Moves blocks, staying under `ceiling`, so that memory rests between its
/// uses. Reusing it at once orders commands that could run side by side.
void spreadOut(llvm::ArrayRef<Block> blocks,
               llvm::MutableArrayRef<int64_t> offsets, int64_t ceiling);

} // namespace quipc::packing

#endif // QUIPC_LIB_MEMORY_PACKING_H
