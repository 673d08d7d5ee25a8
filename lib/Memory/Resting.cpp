//===- Resting.cpp - Delays the reuse of memory, at no cost in height -----===//
//
// A sweep through time. The placement is valid before and after each move.
//
//===----------------------------------------------------------------------===//

#include "Packing.h"
#include "RangeSet.h"

#include <queue>

using namespace llvm;
using namespace quipc;
using namespace quipc::packing;

/// After this many commands, data flow has usually ordered the two uses anyway.
/// Where there is no room for that, a shorter rest still helps.
static constexpr std::array<int64_t, 5> kRestingTimes = {32, 16, 8, 4, 2};
/// Moving a block costs time in proportion to its life.
static constexpr int64_t kLongestMoved = 256;

void packing::spreadOut(ArrayRef<Block> blocks,
                        MutableArrayRef<int64_t> offsets, int64_t ceiling) {
  using Addresses = RangeSet<int64_t>;
  auto getEnd = [&](size_t block) {
    return offsets[block] + blocks[block].bytes;
  };

  // Of the blocks before the present one: those in use, by when they end, and
  // the others, in the order in which they ended.
  Addresses inUse;
  std::priority_queue<std::pair<int64_t, size_t>> endings;
  std::vector<size_t> ended;
  for (auto [number, block] : enumerate(blocks)) {
    for (; !endings.empty() && -endings.top().first < block.first;
         endings.pop()) {
      ended.push_back(endings.top().second);
      inUse.erase(offsets[ended.back()], getEnd(ended.back()));
    }

    // Widens the rest for as long as there is a place.
    Addresses near;
    size_t earlier = ended.size(), later = number + 1;
    for (int64_t rest : reverse(kRestingTimes)) {
      if (block.last - block.first > kLongestMoved)
        break;
      for (;
           earlier > 0 && blocks[ended[earlier - 1]].last + rest >= block.first;
           --earlier)
        near.insert(offsets[ended[earlier - 1]], getEnd(ended[earlier - 1]));
      for (; later < blocks.size() && blocks[later].first <= block.last + rest;
           ++later)
        near.insert(offsets[later], getEnd(later));
      std::array taken = {inUse.getRanges(), near.getRanges()};
      int64_t offset = Addresses::findGap(taken, block.bytes);
      if (offset + block.bytes > ceiling)
        break;
      offsets[number] = offset;
    }

    inUse.insert(offsets[number], getEnd(number));
    endings.emplace(-block.last, number);
  }
}
