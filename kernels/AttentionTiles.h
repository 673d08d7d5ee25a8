// How attention's work is divided into jobs, how sums lie in the workspace, and
// how they leave the registers.

#ifndef QUIPC_KERNELS_ATTENTIONTILES_H
#define QUIPC_KERNELS_ATTENTIONTILES_H

#include "AttentionRules.h"
#include "Instructions.h"

namespace quipc::attention {

using namespace hopper;

constexpr float log2OfE = 1.4426950408889634F;

/// A tile of rows of one unit, which is a head or a part of one. Within a
/// round, tiles come in order, so that the longest jobs can start first.
struct Ticket {
  int unit, tile;

  Ticket(int number, int units, int tiles, int rounds) {
    int round = ((number / tiles + 1LL) * rounds - 1) / units;
    int first = 1LL * round * units / rounds,
        count = (round + 1LL) * units / rounds - first;
    int inRound = number - first * tiles;
    unit = first + inRound % count, tile = inRound / count;
  }
};

/// The `Rows` keys or else queries that a block owns, from `first` on.
template <bool AreKeys, int Rows>
struct Owned {
  int batch, head, part, first;

  static int countUnits(const Arguments &args) {
    return args.batches * (AreKeys ? args.keyHeads * args.parts : args.heads);
  }
  static int countTiles(const Arguments &args) {
    return divideUp(AreKeys ? args.keys : args.queries, Rows);
  }
  static int count(const Arguments &args) {
    return countUnits(args) * countTiles(args);
  }

  /// Under a causal mask, the first keys and the last queries take longest.
  static Owned find(const Arguments &args, int number) {
    int tiles = countTiles(args), parts = AreKeys ? args.parts : 1,
        heads = AreKeys ? args.keyHeads : args.heads;
    Ticket ticket(number, countUnits(args), tiles,
                  AreKeys ? args.keyRounds : args.queryRounds);
    return {ticket.unit / parts / heads, ticket.unit / parts % heads,
            ticket.unit % parts,
            (AreKeys ? ticket.tile : tiles - 1 - ticket.tile) * Rows};
  }
};

/// Among all heads' tiles of queries.
inline int tileOfQuery(const Arguments &args, int batch, int head, int query) {
  return (batch * args.heads + head) * args.queryTiles + query / tileQueries;
}

inline float *termsOfTile(const Arguments &args, int tile) {
  return args.rowTerms + 2LL * tileQueries * tile;
}

/// Where a query's term lies among its tile's, so that a thread finds those of
/// two times 8 columns side by side.
inline int placeOfTerm(int query) {
  return query / 16 * 16 + query % 8 / 2 * 4 + query / 8 % 2 * 2 + query % 2;
}

/// A warp's share of 64 rows of a panel, in the order of its registers.
struct WarpSums {
  static constexpr int fours = warpRows * panelColumns / 4 / warpThreads;
  float4 values[fours][warpThreads];
};

/// This warp's part of a tile of sums, which has 64 rows.
inline WarpSums *sumsOf(float *tiles, int tile) {
  return reinterpret_cast<WarpSums *>(tiles) +
         (static_cast<long long>(tile) * groupWarps +
          threadIdx.x / warpThreads % groupWarps) *
             (keySize / panelColumns);
}

/// This thread's `index`th four.
inline float4 *fourOf(WarpSums *sums, int index) {
  return &sums[index / WarpSums::fours].values[index % WarpSums::fours][lane()];
}

/// Among four neighbouring lanes, lane i's jth pair becomes lane j's ith.
inline void transposePairs(Pair (&pairs)[4]) {
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2) {
    bool isUpper = lane() & bit;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if (low & bit)
        continue;
      Pair given = isUpper ? pairs[low] : pairs[low | bit];
      Pair taken = __shfl_xor_sync(wholeWarp, given, bit);
      pairs[low] = isUpper ? taken : pairs[low];
      pairs[low | bit] = isUpper ? pairs[low | bit] : taken;
    }
  }
}

/// Where a warp writes 16 rows of a head, as far as they are below `length`,
/// and their columns below `size`.
struct Target {
  const Heads &tensor;
  int batch, head, firstRow, length, size, firstColumn = 0;

  /// The factors are for this thread's two rows.
  template <int Count>
  void store(const float (&sums)[Count], float upper, float lower) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      int row = firstRow + lane() / 4 + 8 * half;
      float factor = half ? lower : upper;
      Element *elements = rowOf<Element>(tensor, batch, row, head);
#pragma unroll
      for (int start = 0; start < 2 * Count; start += 32) {
        Pair pairs[4];
#pragma unroll
        for (int index = 0; index < 4; ++index) {
          int at = start / 2 + 4 * index + 2 * half;
          pairs[index] = pack(sums[at] * factor, sums[at + 1] * factor);
        }
        transposePairs(pairs);
        int column = firstColumn + start + lane() % 4 * 8;
        if (row < length && column < size)
          *reinterpret_cast<uint4 *>(elements + column) = {pairs[0], pairs[1],
                                                           pairs[2], pairs[3]};
      }
    }
  }

  template <int Count>
  void store(const float (&sums)[Count], float factor) const {
    store(sums, factor, factor);
  }
};

} // namespace quipc::attention

#endif // QUIPC_KERNELS_ATTENTIONTILES_H
