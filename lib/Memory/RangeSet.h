//===- RangeSet.h - A set of integers, as runs ------------------*- C++ -*-===//

#ifndef QUIPC_LIB_MEMORY_RANGESET_H
#define QUIPC_LIB_MEMORY_RANGESET_H

#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/STLExtras.h"

#include <vector>

namespace quipc {

/// Its size follows the number of gaps, however many members lie between them.
template <typename Int>
class RangeSet {
public:
  /// From `begin` up to but without `end`.
  struct Range {
    Int begin, end;
  };

  /// In rising order, and apart.
  llvm::ArrayRef<Range> getRanges() const { return ranges; }

  bool contains(Int member) const {
    auto range = findEndingAfter(ranges, member);
    return range != ranges.end() && range->begin <= member;
  }

  void clear() { ranges.clear(); }

  void insert(Int begin, Int end) {
    auto first = findEndingAfter(ranges, begin - 1), stop = first;
    for (; stop != ranges.end() && stop->begin <= end; ++stop) {
      begin = std::min(begin, stop->begin);
      end = std::max(end, stop->end);
    }
    if (first == stop) {
      ranges.insert(first, {begin, end});
      return;
    }
    *first = {begin, end};
    ranges.erase(first + 1, stop);
  }

  void insert(const RangeSet &other) {
    std::vector<Range> both(ranges.size() + other.ranges.size());
    std::merge(ranges.begin(), ranges.end(), other.ranges.begin(),
               other.ranges.end(), both.begin(),
               [](Range lhs, Range rhs) { return lhs.begin < rhs.begin; });
    ranges.clear();
    for (Range range : both) {
      if (!ranges.empty() && range.begin <= ranges.back().end)
        ranges.back().end = std::max(ranges.back().end, range.end);
      else
        ranges.push_back(range);
    }
  }

  /// All of these must be members.
  void erase(Int begin, Int end) {
    auto range = findEndingAfter(ranges, begin);
    Range whole = *range;
    range = ranges.erase(range);
    if (end < whole.end)
      range = ranges.insert(range, {end, whole.end});
    if (whole.begin < begin)
      ranges.insert(range, {whole.begin, begin});
  }

  /// The lowest start of `size` integers in a row that none of `sets` holds.
  /// Uses the sets up.
  static Int findGap(llvm::MutableArrayRef<llvm::ArrayRef<Range>> sets,
                     Int size) {
    Int start = 0;
    for (bool moved = true; moved;) {
      moved = false;
      for (llvm::ArrayRef<Range> &set : sets) {
        if (!set.empty() && set.front().end <= start)
          set = {findEndingAfter(set, start), set.end()};
        while (!set.empty() && set.front().begin < start + size) {
          start = set.consume_front().end;
          moved = true;
        }
      }
    }
    return start;
  }

private:
  template <typename Ranges>
  static auto findEndingAfter(Ranges &sorted, Int bound) {
    return llvm::partition_point(
        sorted, [&](Range range) { return range.end <= bound; });
  }

  std::vector<Range> ranges;
};

} // namespace quipc

#endif // QUIPC_LIB_MEMORY_RANGESET_H
