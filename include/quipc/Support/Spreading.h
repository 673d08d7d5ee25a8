//===- Spreading.h - Picks evenly from a sequence ---------------*- C++ -*-===//

#ifndef QUIPC_SUPPORT_SPREADING_H
#define QUIPC_SUPPORT_SPREADING_H

#include "llvm/ADT/ArrayRef.h"
#include "llvm/Support/MathExtras.h"

#include <vector>

namespace quipc {

/// Reorders `items` so that any number of the first lie evenly apart in the old
/// order. Work that they bring then falls on all layers alike.
template <typename Item>
void spreadEvenly(llvm::MutableArrayRef<Item> items) {
  std::vector<Item> old(items.begin(), items.end());
  unsigned bits = llvm::Log2_64_Ceil(std::max<size_t>(items.size(), 2));
  Item *next = items.begin();
  for (uint64_t number = 0; next != items.end(); ++number)
    if (uint64_t place = llvm::reverseBits(number) >> (64 - bits);
        place < old.size())
      *next++ = std::move(old[place]);
}

} // namespace quipc

#endif // QUIPC_SUPPORT_SPREADING_H
