// A sum of matrix products, with one rounding and one pass over the result.
//
// A block stays on its multiprocessor. One thread loads, and two warp groups
// multiply 64 rows each. They store a finished tile while the tensor cores work
// on the next. The three warps beside the loading one may then run a generated
// kernel's share of that tile, its epilogue, which finds it in the second-level
// cache. A fourth group would leave too few registers for the widest product.

#ifndef QUIPC_KERNELS_PRODUCTS_H
#define QUIPC_KERNELS_PRODUCTS_H

#include "Instructions.h"

namespace quipc::hopper::products {

constexpr unsigned slots = 4;
constexpr int workerWarps = tileRows / warpRows,
              tilePanels = tileColumns / panelColumns;
constexpr int panelFragments = panelColumns / stepDepth,
              halfPanels = tilePanels / 2;
constexpr int followerWarps = groupWarps - 1;
/// Clusters walk down this many tiles of rows before they go on to the next
/// columns, so that those which run at one time share both operands.
constexpr int bandTiles = 8;

struct Shared {
  alignas(1024) Element lhs[slots][tileRows * tileDepth];
  Element rhs[slots][tilePanels][panelColumns * tileDepth];
  Element staged[workerWarps][halfPanels][storedRows * panelColumns];
  Pair biases[2][tilePanels][panelColumns / 2];
  // A turn of the first ring is a step of depth, and of the others a tile.
  Ring<slots> operandRing;
  Ring<2> biasRing;
  Ring<4> storedRing;
};
static_assert(sizeof(Shared) <= sharedBytes);

/// The rows of each rhs run along `RhsRows` in memory. The result's columns are
/// `Pieces` equal ranges, and a tile has the same columns of each.
template <Along RhsRows, int Pieces, bool HasEpilogue>
class Block {
public:
  explicit Block(const Arguments &args) : args(args) {}

  /// The epilogue gets the number of a tile, counted row by row, and of a
  /// thread.
  template <typename Epilogue>
  void run(Epilogue epilogue) {
    if (threadIdx.x == 0) {
      shared().operandRing.initialize(1, clusterBlocks * workerWarps);
      shared().biasRing.initialize(1, workerWarps);
      shared().storedRing.initialize(workerWarps, followerWarps);
    }
    syncCluster();
    awaitProducers();

    if (warpIndex < workerWarps) {
      growRegisters<184>();
      work();
      if (HasEpilogue && warpIndex < groupWarps)
        finishLastTile(epilogue);
    } else {
      shrinkRegisters<136>();
      if (warpIndex < workerWarps + followerWarps) {
        if (HasEpilogue)
          follow(epilogue);
      } else if (lane() == 0) {
        load();
      }
    }
    __syncwarp();
    // No block may end while another can still arrive at its barriers.
    syncCluster();
  }

private:
  static constexpr int piecePanels = tilePanels / Pieces;

  static Shared &shared() {
    extern __shared__ Shared productMemory[];
    return *productMemory;
  }
  static int rankInCluster() { return blockIdx.x % clusterBlocks; }

  int tilesInRow() const { return divideUp(args.columns, tileColumns); }
  int columnOf(int2 tile, int panel) const {
    return panel / piecePanels * (args.columns / Pieces) +
           (tile.x * piecePanels + panel % piecePanels) * panelColumns;
  }

  int clustersInColumn() const {
    return divideUp(args.rows, clusterBlocks * tileRows);
  }
  int countTiles() const { return clustersInColumn() * tilesInRow(); }
  /// Among those of all clusters.
  static int numberOf(unsigned ownTile) {
    return (blockIdx.x + ownTile * gridDim.x) / clusterBlocks;
  }

  template <typename Visit>
  void forEachTile(Visit visit) {
    int rows = clustersInColumn(), columns = tilesInRow();
    for (int tile; (tile = numberOf(tileTurn)) < countTiles(); ++tileTurn) {
      int firstRow = tile / (bandTiles * columns) * bandTiles,
          height = min(bandTiles, rows - firstRow);
      int inBand = tile - firstRow * columns;
      visit(int2{inBand / height, (firstRow + inBand % height) * clusterBlocks +
                                      rankInCluster()});
    }
  }

  //===--------------------------------------------------------------------===//
  // Loading
  //===--------------------------------------------------------------------===//

  void load() {
    forEachTile([&](int2 tile) {
      if (args.bias)
        loadBias(tile);
      for (int term = 0; term < args.terms; ++term)
        for (int depth = 0; depth < args.depths[term]; depth += tileDepth)
          loadOperands(tile, term, depth);
    });
  }

  void loadBias(int2 tile) {
    Barrier &full = shared().biasRing.full(tileTurn);
    shared().biasRing.awaitEmpty(tileTurn);
    int total = 0;
    for (int panel = 0; panel < tilePanels; ++panel) {
      int column = columnOf(tile, panel),
          bytes =
              min(args.columns - column, panelColumns) * int{sizeof(Element)};
      if (bytes <= 0)
        break;
      loadBytes(addressOf(shared().biases[tileTurn % 2][panel]),
                static_cast<const Element *>(args.bias) + column, bytes, full);
      total += bytes;
    }
    full.arriveAndExpect(total);
  }

  void loadOperands(int2 tile, int term, int depth) {
    unsigned slot = turn % slots;
    Barrier &full = shared().operandRing.full(turn);
    shared().operandRing.awaitEmpty(turn++);
    full.arriveAndExpect(sizeof(Shared::lhs[0]) + sizeof(Shared::rhs[0]));
    loadBox(addressOf(shared().lhs[slot]), args.lhs[term],
            int2{depth, tile.y * tileRows}, full);
#pragma unroll
    for (int share = 0; share < tilePanels / clusterBlocks; ++share) {
      int panel = share * clusterBlocks + rankInCluster(),
          column = columnOf(tile, panel);
      loadBoxForAll<clusterBlocks>(
          addressOf(shared().rhs[slot][panel]), args.rhs[term],
          RhsRows == Depth ? int2{depth, column} : int2{column, depth}, full);
    }
  }

  //===--------------------------------------------------------------------===//
  // Multiplying and storing
  //===--------------------------------------------------------------------===//

  /// What is left to do for the tile before the present one.
  enum class Backlog { None, Announce, SecondHalf };

  void work() {
    forEachTile([&](int2 tile) {
      sumTile();
      clearBacklog();
      if (args.bias)
        addBias();
      heldTile = tile;
      hold(0);
      storeHeld(0);
      hold(halfPanels);
      backlog = Backlog::SecondHalf;
    });
    clearBacklog();
    awaitStoreSources();
  }

  void sumTile() {
    unsigned first = turn;
    for (int term = 0; term < args.terms; ++term)
      for (int left = args.depths[term]; left > 0; left -= tileDepth, ++turn) {
        Operand<Depth, tileRows> lhs{addressOf(shared().lhs[turn % slots]) +
                                     warpIndex / groupWarps * groupRows *
                                         panelRowBytes};
        Operand<RhsRows, tileDepth> rhs{addressOf(shared().rhs[turn % slots])};
        shared().operandRing.awaitFull(turn);
        if (left <= stepDepth)
          startProduct<1>(sums, lhs, rhs, turn != first);
        else
          startProduct<tileDepth / stepDepth>(sums, lhs, rhs, turn != first);
        awaitProducts<1>();
        if (turn != first)
          release(turn - 1);
        // By then the stores before have ended, so this does not wait.
        if ((turn - first) % 4 == 3)
          reduceBacklog();
      }
    awaitProducts<0>();
    pin(sums);
    release(turn - 1);
  }

  /// Each block's loads write into all blocks' slots.
  void release(unsigned done) {
    if (lane() < clusterBlocks)
      shared().operandRing.empty(done).arriveAt(lane());
  }

  void addBias() {
    shared().biasRing.awaitFull(tileTurn);
    const Pair *pairs = shared().biases[tileTurn % 2][0] + lane() % 4;
#pragma unroll
    for (int at = 0; at < sumCount; at += 4) {
      float2 bias = widen(pairs[at]);
      sums[at] += bias.x, sums[at + 1] += bias.y;
      sums[at + 2] += bias.x, sums[at + 3] += bias.y;
    }
    shared().biasRing.empty(tileTurn).arriveAsWarp();
  }

  void hold(int firstPanel) {
#pragma unroll
    for (int index = 0; index < halfPanels * panelFragments; ++index)
      held[index] = narrow(sums + 8 * (firstPanel * panelFragments + index));
  }

  void storeHeld(int firstPanel) {
    auto &staged = shared().staged[warpIndex];
    awaitStoreSources();
    __syncwarp();
#pragma unroll
    for (int index = 0; index < halfPanels * panelFragments; ++index)
      storeFragment(addressOf(staged[index / panelFragments]),
                    index % panelFragments, held[index]);
    publishShared();
    __syncwarp();
    if (lane() != 0)
      return;
#pragma unroll
    for (int panel = 0; panel < halfPanels; ++panel)
      storeBox(args.result,
               {columnOf(heldTile, firstPanel + panel),
                heldTile.y * tileRows + warpIndex * storedRows},
               addressOf(staged[panel]));
  }

  void reduceBacklog() {
    if (backlog == Backlog::SecondHalf) {
      storeHeld(halfPanels);
      backlog = HasEpilogue ? Backlog::Announce : Backlog::None;
    } else if (HasEpilogue && backlog == Backlog::Announce) {
      awaitStores();
      shared().storedRing.awaitEmpty(tileTurn - 1);
      shared().storedRing.full(tileTurn - 1).arriveAsWarp();
      backlog = Backlog::None;
    }
  }

  void clearBacklog() {
    while (backlog != Backlog::None)
      reduceBacklog();
  }

  /// A tile has work for four warps, and three take turns.
  template <typename Epilogue>
  void follow(Epilogue epilogue) {
    forEachTile([&](int2 tile) {
      if (numberOf(tileTurn + 1) >= countTiles())
        return;
      shared().storedRing.awaitFull(tileTurn);
      shared().storedRing.empty(tileTurn).arriveAsWarp();
#pragma unroll 1
      for (int share = (warpIndex - workerWarps + tileTurn) % followerWarps;
           share < groupWarps; share += followerWarps)
        runShare(epilogue, tile, share);
    });
  }

  /// The followers may still be busy with the tile before.
  template <typename Epilogue>
  void finishLastTile(Epilogue epilogue) {
    shared().storedRing.awaitFull(tileTurn - 1);
    runShare(epilogue, heldTile, warpIndex);
  }

  template <typename Epilogue>
  void runShare(Epilogue epilogue, int2 tile, int share) {
    epilogue(tile.y * tilesInRow() + tile.x, share * warpThreads + lane());
  }

  static constexpr int sumCount = groupRows * tileColumns / groupThreads;

  const Arguments &args;
  int warpIndex = warp();
  unsigned turn = 0, tileTurn = 0;
  /// Left undefined, they make CUDA 12's assembler wait after each product.
  float sums[sumCount] = {};
  /// Half of `heldTile`, which shared memory has no room for yet.
  Fragment held[halfPanels * panelFragments];
  int2 heldTile;
  Backlog backlog = Backlog::None;
};

} // namespace quipc::hopper::products

#endif // QUIPC_KERNELS_PRODUCTS_H
