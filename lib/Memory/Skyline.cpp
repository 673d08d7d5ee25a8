//===- Skyline.cpp - A backtracking search for a placement ----------------===//
//
// Builds from the bottom up. Each move fills the lowest valley of the skyline
// with a block or gives it up, and is undone once the blocks left at some time
// no longer fit above it. A wrong early move is costly to undo, so the search
// often starts again with other preferences.
//
//===----------------------------------------------------------------------===//

#include "Skyline.h"
#include "llvm/ADT/STLExtras.h"

#include <random>

using namespace llvm;
using namespace quipc;
using namespace quipc::packing;

static constexpr int64_t kEffortPerStart = 1'500'000;
/// Higher than any ceiling, and safe to add to.
static constexpr int64_t kWall = std::numeric_limits<int64_t>::max() / 2;

namespace {
/// Sections of time, from `begin` up to but without `end`.
struct Span {
  int begin, end;
};

struct Piece {
  Span span;
  int64_t bytes;
  /// Higher ones are tried first.
  double preference = 0;
  /// Negative until it is placed.
  int64_t offset = -1;
};

class Search {
public:
  Search(MutableArrayRef<Piece> pieces, int sections, int64_t ceiling)
      : ceiling(ceiling), starting(sections), floors(sections),
        remaining(sections), lowest(sections) {
    for (Piece &piece : pieces) {
      piece.offset = -1;
      starting[piece.span.begin].push_back(&piece);
      for (int64_t &bytes : slice(remaining, piece.span))
        bytes += piece.bytes;
    }
    for (SmallVector<Piece *> &list : starting)
      sort(list, [](Piece *lhs, Piece *rhs) {
        return std::pair(-lhs->preference, lhs) <
               std::pair(-rhs->preference, rhs);
      });
  }

  /// Places all that is left in `span`. Parts that no piece joins are solved
  /// apart, so that a failure in one does not retry the others.
  bool solve(Span span) {
    SmallVector<Span> parts;
    forEachUnplaced(span, [&](Piece &piece) {
      if (parts.empty() || parts.back().end <= piece.span.begin)
        parts.push_back(piece.span);
      parts.back().end = std::max(parts.back().end, piece.span.end);
    });
    size_t placedBefore = placed.size();
    std::vector<int64_t> floorsBefore = slice(floors, span).vec();
    if (all_of(parts, [&](Span part) {
          return effort > 0 && raiseFloors(part) && fillLowestValley(part);
        }))
      return true;
    while (placed.size() > placedBefore)
      removeLast();
    copy(floorsBefore, floors.begin() + span.begin);
    return false;
  }

private:
  static MutableArrayRef<int64_t> slice(std::vector<int64_t> &values,
                                        Span span) {
    return MutableArrayRef(values).slice(span.begin, span.end - span.begin);
  }

  template <typename Visit>
  void forEachUnplaced(Span span, Visit visit) {
    for (int section = span.begin; section < span.end; ++section)
      for (Piece *piece : starting[section])
        if (piece->offset < 0)
          visit(*piece);
  }

  /// Gives up the room that no piece can reach. Says whether the rest suffices.
  bool raiseFloors(Span span) {
    fill(slice(lowest, span), kWall);
    forEachUnplaced(span, [&](Piece &piece) {
      int64_t floor = *max_element(slice(floors, piece.span));
      for (int64_t &bound : slice(lowest, piece.span))
        bound = std::min(bound, floor);
      effort -= piece.span.end - piece.span.begin + 4;
    });
    effort -= span.end - span.begin + 32;
    copy(slice(lowest, span), floors.begin() + span.begin);
    return fits(span);
  }

  bool fits(Span span) const {
    for (int section = span.begin; section < span.end; ++section)
      if (floors[section] + remaining[section] > ceiling)
        return false;
    return true;
  }

  bool fillLowestValley(Span span) {
    int begin = min_element(slice(floors, span)) - floors.data(), end = begin;
    int64_t floor = floors[begin];
    while (end < span.end && floors[end] == floor)
      ++end;
    int64_t left = begin > span.begin ? floors[begin - 1] : kWall,
            right = end < span.end ? floors[end] : kWall;

    // Each piece in turn is the first on this floor.
    for (int section = begin; section < end && effort > 0; ++section) {
      for (Piece *piece : starting[section]) {
        if (piece->offset >= 0 || piece->span.end > end)
          continue;
        fill(slice(floors, {begin, section}),
             std::min(left, floor + piece->bytes));
        place(*piece, floor);
        if (fits({begin, section}) && solve(span))
          return true;
        removeLast();
        fill(slice(floors, {begin, end}), floor);
      }
    }
    fill(slice(floors, {begin, end}), std::min(left, right));
    return fits({begin, end}) && solve(span);
  }

  void place(Piece &piece, int64_t offset) {
    piece.offset = offset;
    placed.push_back(&piece);
    fill(slice(floors, piece.span), offset + piece.bytes);
    for (int64_t &bytes : slice(remaining, piece.span))
      bytes -= piece.bytes;
  }

  /// Leaves the floors to the caller.
  void removeLast() {
    Piece &piece = *placed.pop_back_val();
    piece.offset = -1;
    for (int64_t &bytes : slice(remaining, piece.span))
      bytes += piece.bytes;
  }

  int64_t ceiling, effort = kEffortPerStart;
  SmallVector<Piece *> placed;
  // By section.
  std::vector<SmallVector<Piece *>> starting;
  std::vector<int64_t> floors, remaining, lowest;
};
} // namespace

/// The times at which the blocks in use are not a subset of another time's.
static std::vector<int64_t> findSections(ArrayRef<Block> blocks) {
  std::vector<int64_t> lasts, sections;
  for (const Block &block : blocks)
    lasts.push_back(block.last);
  sort(lasts);
  for (const Block &block : blocks) {
    if (sections.empty() || *lower_bound(lasts, sections.back()) < block.first)
      sections.emplace_back();
    sections.back() = block.first;
  }
  return sections;
}

std::optional<Placement> packing::searchSkyline(ArrayRef<Block> blocks,
                                                int64_t ceiling,
                                                int64_t effort) {
  std::vector<int64_t> times = findSections(blocks);
  int sections = times.size();
  std::vector<Piece> pieces;
  for (const Block &block : blocks)
    pieces.push_back(
        {{static_cast<int>(lower_bound(times, block.first) - times.begin()),
          static_cast<int>(upper_bound(times, block.last) - times.begin())},
         block.bytes});

  // The first starts prefer long, bulky and large pieces, with time running
  // either way. Later ones blur those preferences.
  constexpr int kPlainStarts = 6;
  // NOLINTNEXTLINE(bugprone-random-generator-seed): plans must be repeatable.
  std::minstd_rand random;
  for (int start = 0; start < effort / kEffortPerStart; ++start) {
    for (Piece &piece : pieces) {
      piece.span = {sections - piece.span.end, sections - piece.span.begin};
      double length = piece.span.end - piece.span.begin, bytes = piece.bytes;
      piece.preference = std::array{length + bytes / ceiling, length * bytes,
                                    bytes}[start % 3];
      if (start >= kPlainStarts)
        piece.preference *= 256 + random() % 768;
    }
    if (!Search(pieces, sections, ceiling).solve({0, sections}))
      continue;
    Placement placement;
    for (const Piece &piece : pieces) {
      placement.offsets.push_back(piece.offset);
      placement.height = std::max(placement.height, piece.offset + piece.bytes);
    }
    return placement;
  }
  return std::nullopt;
}
