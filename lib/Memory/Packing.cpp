//===- Packing.cpp - Offsets for blocks with lifetimes --------------------===//
//
// Each block in turn takes the lowest gap that is free for its whole life, so
// the search is for an order. It tries a few natural ones, then repairs the
// best by moving forward the blocks that ended up too high. A small
// problem that still has holes goes on to a backtracking search.
//
//===----------------------------------------------------------------------===//

#include "Packing.h"
#include "RangeSet.h"
#include "Skyline.h"
#include "llvm/Support/MathExtras.h"

#include <numeric>
#include <random>

using namespace llvm;
using namespace quipc;
using namespace quipc::packing;

/// A height within this fraction of the goal ends the search.
static constexpr int64_t kCloseEnough = 256;
/// Repairs end after this many rounds, or after placing this many blocks.
static constexpr size_t kMaxRounds = 50, kMaxPlacements = 150'000;
static constexpr size_t kMostBlocksToBacktrack = 1000;
static constexpr int kBisections = 4;
/// Ten million steps take some tens of milliseconds.
static constexpr int64_t kEffortPerPercent = 10'000'000;

namespace {
using Order = std::vector<unsigned>;
using Addresses = RangeSet<int64_t>;

/// Finds gaps with a segment tree over time, so that a block looks at a
/// logarithmic number of merged sets and not at every block that it meets.
class FirstFit {
public:
  explicit FirstFit(ArrayRef<Block> blocks) : blocks(blocks) {
    // Blocks that meet do so where one of them starts.
    std::vector<int64_t> starts;
    for (const Block &block : blocks)
      if (starts.empty() || starts.back() != block.first)
        starts.push_back(block.first);
    size_t leaves = PowerOf2Ceil(starts.size());
    nodes.resize(2 * leaves);
    for (const Block &block : blocks)
      spans.emplace_back(
          leaves + (lower_bound(starts, block.first) - starts.begin()),
          leaves + (upper_bound(starts, block.last) - starts.begin()));
  }

  Placement place(const Order &order) {
    for (Node &node : nodes) {
      node.throughout.clear();
      node.sometime.clear();
    }
    Placement placement{std::vector<int64_t>(blocks.size())};
    for (unsigned block : order) {
      int64_t offset = placement.offsets[block] = place(block);
      placement.height =
          std::max(placement.height, offset + blocks[block].bytes);
    }
    return placement;
  }

private:
  struct Node {
    /// Taken for all of this node's time, but not for all of its parent's.
    Addresses throughout;
    /// Taken in this node's time, by it or by a node under it.
    Addresses sometime;
  };

  int64_t place(unsigned block) {
    // The largest nodes inside the lifetime, and those that it partly covers.
    SmallVector<Node *, 32> inside, around;
    auto [begin, end] = spans[block];
    for (size_t low = begin, high = end; low < high; low /= 2, high /= 2) {
      if (low % 2)
        inside.push_back(&nodes[low++]);
      if (high % 2)
        inside.push_back(&nodes[--high]);
    }
    for (unsigned level = Log2_64(begin); level > 0; --level) {
      size_t low = begin >> level, high = (end - 1) >> level;
      bool cutsLow = low << level != begin,
           cutsHigh = (high + 1) << level != end;
      if (cutsLow)
        around.push_back(&nodes[low]);
      if (cutsHigh && !(cutsLow && low == high))
        around.push_back(&nodes[high]);
    }

    SmallVector<ArrayRef<Addresses::Range>, 64> taken;
    for (Node *node : around)
      if (!node->throughout.getRanges().empty())
        taken.push_back(node->throughout.getRanges());
    for (Node *node : inside)
      taken.push_back(node->sometime.getRanges());
    int64_t bytes = blocks[block].bytes,
            offset = Addresses::findGap(taken, bytes);

    for (Node *node : around)
      node->sometime.insert(offset, offset + bytes);
    for (Node *node : inside) {
      node->sometime.insert(offset, offset + bytes);
      node->throughout.insert(offset, offset + bytes);
    }
    return offset;
  }

  ArrayRef<Block> blocks;
  /// Each block's leaves.
  std::vector<std::pair<size_t, size_t>> spans;
  /// The children of node n are 2n and 2n + 1.
  std::vector<Node> nodes;
};
} // namespace

template <typename Key>
static Order sortBy(size_t count, Key key) {
  Order order(count);
  std::iota(order.begin(), order.end(), 0);
  sort(order, [&](unsigned lhs, unsigned rhs) {
    return std::pair(key(lhs), lhs) < std::pair(key(rhs), rhs);
  });
  return order;
}

int64_t packing::findPeak(ArrayRef<Block> blocks) {
  std::vector<std::pair<int64_t, int64_t>> changes;
  for (const Block &block : blocks) {
    changes.emplace_back(block.first, block.bytes);
    changes.emplace_back(block.last + 1, -block.bytes);
  }
  sort(changes);
  int64_t live = 0, peak = 0;
  for (auto [time, bytes] : changes)
    peak = std::max(peak, live += bytes);
  return peak;
}

using Priority = std::pair<double, double>;
static constexpr std::array<Priority (*)(const Block &), 4> kPriorities = {
    // Saved activations nest, and so stack without holes.
    [](const Block &block) -> Priority {
      return {block.first - block.last, -block.bytes};
    },
    [](const Block &block) -> Priority {
      return {-block.bytes, block.first - block.last};
    },
    [](const Block &block) -> Priority {
      return {static_cast<double>(block.first - block.last - 1) *
                  static_cast<double>(block.bytes),
              0};
    },
    [](const Block &block) -> Priority { return {-block.last, -block.bytes}; }};

static bool isCloseEnough(const Placement &placement, int64_t goal) {
  return placement.height - goal <= goal / kCloseEnough;
}

static Placement searchOrders(ArrayRef<Block> blocks, int64_t goal) {
  FirstFit firstFit(blocks);
  Placement best{{}, std::numeric_limits<int64_t>::max()};
  Order order;
  for (auto priority : kPriorities) {
    Order tried = sortBy(
        blocks.size(), [&](unsigned block) { return priority(blocks[block]); });
    if (Placement placement = firstFit.place(tried);
        placement.height < best.height) {
      best = std::move(placement);
      order = std::move(tried);
    }
    if (isCloseEnough(best, goal))
      return best;
  }

  // The standard fixes this generator's sequence.
  // NOLINTNEXTLINE(bugprone-random-generator-seed): plans must be repeatable.
  std::minstd_rand random;
  Placement latest = best;
  std::vector<uint64_t> ranks(blocks.size());
  for (size_t rounds = std::min(kMaxRounds, kMaxPlacements / blocks.size());
       rounds > 0 && !isCloseEnough(best, goal); --rounds) {
    int64_t tooHigh = goal + (best.height - goal) / 2;
    for (auto [rank, block] : enumerate(order))
      ranks[block] = latest.offsets[block] + blocks[block].bytes > tooHigh
                         ? random() % (rank + 1)
                         : rank + 1;
    order = sortBy(blocks.size(), [&](unsigned block) { return ranks[block]; });
    latest = firstFit.place(order);
    if (latest.height < best.height)
      best = latest;
  }
  return best;
}

Placement packing::pack(ArrayRef<Block> blocks, int64_t goal) {
  Placement best = searchOrders(blocks, goal);
  if (isCloseEnough(best, goal) || blocks.size() > kMostBlocksToBacktrack)
    return best;

  // Effort follows what there is to gain.
  double percentWasted = 100.0 * (best.height - goal) / goal;
  int64_t effort = std::min<int64_t>(percentWasted, 16) * kEffortPerPercent;
  if (std::optional<Placement> found = searchSkyline(blocks, goal, effort))
    return *found;

  // The goal may be out of reach, so bisect between it and the best so far.
  int64_t missed = goal;
  for (int round = 0; round < kBisections && !isCloseEnough(best, goal);
       ++round) {
    int64_t ceiling = std::midpoint(missed, best.height);
    if (std::optional<Placement> found =
            searchSkyline(blocks, ceiling, effort / 2))
      best = std::move(*found);
    else
      missed = ceiling;
  }
  return best;
}
