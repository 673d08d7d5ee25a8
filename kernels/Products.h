// A sum of matrix products, with one rounding and one pass over the result.
// Each has operands of 16 bits, or of 8 bits with scales. Or there is one
// product, of whole numbers.
//
// A block stays on its multiprocessor. One thread loads, and two warp groups
// multiply 64 rows each. They store a finished tile while the tensor cores work
// on the next. The three warps beside the loading one may then run a generated
// kernel's share of that tile, its epilogue, which finds it in the second-level
// cache. A fourth group would leave too few registers for the widest product.
//
// Any warp with nothing else to do decodes or transposes for later kernels.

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
  /// Elements fill the first half.
  unsigned biases[2][tileColumns];
  // A turn of the first ring is a step of depth, and of the others a tile.
  Ring<slots> operandRing;
  Ring<2> biasRing;
  Ring<4> storedRing;
  unsigned drawnChunks;
};
static_assert(sizeof(Shared) <= sharedBytes);

/// What the 8-bit terms hold.
enum class Bytes { None, Fp8, FixedPoint };

/// The rows of each 16-bit rhs run along `RhsRows` in memory. The result's
/// columns are `Pieces` equal ranges, and a tile has the same columns of each.
template <Along RhsRows, int Pieces, bool HasEpilogue, Bytes Kind>
class Block {
public:
  explicit Block(const Arguments &args) : args(args) {}

  /// The epilogue gets the number of a tile, counted row by row, and of a
  /// thread. A `helper` gets a SideJob, and the number of one of its chunks.
  template <typename Epilogue, typename... Helper>
  void run(Epilogue epilogue, Helper... helper) {
    if (threadIdx.x == 0) {
      shared().drawnChunks = 0;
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
          follow(epilogue, helper...);
      } else if (lane() == 0) {
        load();
      }
    }
    __syncwarp();
    while (runNextChunk(helper...))
      ;
    // No block may end while another can still arrive at its barriers.
    syncCluster();
  }

private:
  static constexpr int piecePanels = tilePanels / Pieces;
  static constexpr bool hasFp8 = Kind == Bytes::Fp8,
                        isFixedPoint = Kind == Bytes::FixedPoint;

  static Shared &shared() {
    extern __shared__ Shared productMemory[];
    return *productMemory;
  }
  static int rankInCluster() { return blockIdx.x % clusterBlocks; }

  int byteTerms() const { return Kind == Bytes::None ? 0 : args.byteTerms; }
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
        for (int depth = 0; depth < args.depths[term];
             depth += term < byteTerms() ? 2 * tileDepth : tileDepth)
          loadOperands(tile, term, depth);
    });
  }

  void loadBias(int2 tile) {
    Barrier &full = shared().biasRing.full(tileTurn);
    shared().biasRing.awaitEmpty(tileTurn);
    constexpr int each = isFixedPoint ? sizeof(int) : sizeof(Element);
    int total = 0;
    for (int panel = 0; panel < tilePanels; ++panel) {
      int column = columnOf(tile, panel),
          bytes = min(args.columns - column, panelColumns) * each;
      if (bytes <= 0)
        break;
      loadBytes(addressOf(shared().biases[tileTurn % 2]) +
                    panel * panelColumns * each,
                static_cast<const char *>(args.bias) + column * each, bytes,
                full);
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
          RhsRows == Depth || term < byteTerms() ? int2{depth, column}
                                                 : int2{column, depth},
          full);
    }
  }

  //===--------------------------------------------------------------------===//
  // Multiplying and storing
  //===--------------------------------------------------------------------===//

  /// What is left to do for the tile before the present one.
  enum class Backlog { None, Announce, SecondHalf };

  void work() {
    forEachTile([&](int2 tile) {
      if (hasFp8) {
        int term = 0;
        do
          sumFp8Term(tile, term);
        while (++term < byteTerms());
      }
      if (isFixedPoint)
        sumWholeNumbers(tile);
      else if (!hasFp8 || args.terms > byteTerms())
        sumHalfTerms();
      clearBacklog();
      if (hasFp8 && args.addend)
        addMatrix(tile);
      if (!isFixedPoint && args.bias)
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

  Address ownLhs() const {
    return addressOf(shared().lhs[turn % slots]) +
           warpIndex / groupWarps * groupRows * panelRowBytes;
  }
  Address ownRhs() const { return addressOf(shared().rhs[turn % slots]); }
  /// The thread's other row is 8 below.
  int upperRow(int2 tile) const {
    return tile.y * tileRows + warpIndex * warpRows + lane() / 4;
  }

  void sumHalfTerms() {
    unsigned first = turn;
    for (int term = byteTerms(); term < args.terms; ++term)
      for (int left = args.depths[term]; left > 0; left -= tileDepth, ++turn) {
        Operand<Depth, tileRows> lhs{ownLhs()};
        Operand<RhsRows, tileDepth> rhs{ownRhs()};
        bool adds = hasFp8 || turn != first;
        shared().operandRing.awaitFull(turn);
        if (left <= stepDepth)
          startProduct<1>(sums, lhs, rhs, adds);
        else
          startProduct<tileDepth / stepDepth>(sums, lhs, rhs, adds);
        finishStepBefore(first);
      }
    finishLastStep(sums);
  }

  /// Leaves the sums in units of the next term's scales.
  void sumFp8Term(int2 tile, int term) {
    float2 own = loadScales(tile, term), next = term + 1 < byteTerms()
                                                    ? loadScales(tile, term + 1)
                                                    : float2{1, 1};
    sumByteTerm(sums, term);
    scaleRows(sums, {__fdividef(own.x, next.x), __fdividef(own.y, next.y)});
  }

  template <typename Sums>
  void sumByteTerm(Sums &totals, int term) {
    unsigned first = turn;
    int left = args.depths[term];
    do {
      shared().operandRing.awaitFull(turn);
      startProduct<tileDepth / stepDepth>(
          totals, ByteOperand<tileRows>{ownLhs()},
          ByteOperand<tileDepth>{ownRhs()}, term != 0 || turn != first);
      finishStepBefore(first);
      ++turn;
    } while ((left -= 2 * tileDepth) > 0);
    finishLastStep(totals);
  }

  void sumWholeNumbers(int2 tile) {
    int upper = min(upperRow(tile), args.rows - 1),
        lower = min(upper + 8, args.rows - 1);
    float2 scales = {args.scales[0].ofRows[upper],
                     args.scales[0].ofRows[lower]},
           offsets = {args.rowOffsets[upper], args.rowOffsets[lower]};
    unsigned whole[sumCount] = {};
#pragma unroll 1
    for (int term = 0; term < 2; ++term) {
      sumByteTerm(whole, term);
      if (term == 1)
        break;
#pragma unroll
      for (unsigned &sum : whole)
        sum <<= 8;
      pin(whole);
    }
    shared().biasRing.awaitFull(tileTurn);
    const auto *pairs =
        reinterpret_cast<const uint2 *>(shared().biases[tileTurn % 2]) +
        lane() % 4;
#pragma unroll
    for (int at = 0; at < sumCount; ++at) {
      uint2 pair = pairs[at / 4 * 4];
      int sum = static_cast<int>(whole[at] + (at % 2 == 0 ? pair.x : pair.y));
      sums[at] = __fmaf_rn(sum, at % 4 < 2 ? scales.x : scales.y,
                           at % 4 < 2 ? offsets.x : offsets.y);
    }
    shared().biasRing.empty(tileTurn).arriveAsWarp();
  }

  float2 loadScales(int2 tile, int term) const {
    auto [ofRows, ofAll] = args.scales[term];
    int row = upperRow(tile), last = args.rows - 1;
    return {ofRows[min(row, last)] * *ofAll,
            ofRows[min(row + 8, last)] * *ofAll};
  }

  void finishStepBefore(unsigned first) {
    awaitProducts<1>();
    if (turn != first)
      release(turn - 1);
    // By then the stores before have ended, so this does not wait.
    if ((turn - first) % 4 == 3)
      reduceBacklog();
  }

  template <typename Sums>
  void finishLastStep(Sums &totals) {
    awaitProducts<0>();
    pin(totals);
    release(turn - 1);
  }

  /// Each block's loads write into all blocks' slots.
  void release(unsigned done) {
    if (lane() < clusterBlocks)
      shared().operandRing.empty(done).arriveAt(lane());
  }

  void addBias() {
    shared().biasRing.awaitFull(tileTurn);
    const Pair *pairs = shared().biases[tileTurn % 2] + lane() % 4;
#pragma unroll
    for (int at = 0; at < sumCount; at += 4) {
      float2 bias = widen(pairs[at]);
      sums[at] += bias.x, sums[at + 1] += bias.y;
      sums[at + 2] += bias.x, sums[at + 3] += bias.y;
    }
    shared().biasRing.empty(tileTurn).arriveAsWarp();
  }

  /// The tensor cores wait for these loads, so a product is better made a term.
  void addMatrix(int2 tile) {
#pragma unroll
    for (int at = 0; at < sumCount; at += 2) {
      long long row = upperRow(tile) + at % 4 * 4;
      int column = columnOf(tile, at / 4 * 8 / panelColumns) +
                   at / 4 * 8 % panelColumns + lane() % 4 * 2;
      float2 pair =
          widen(row < args.rows && column < args.columns
                    ? static_cast<const Pair *>(
                          args.addend)[(row * args.columns + column) / 2]
                    : Pair{0});
      sums[at] += pair.x, sums[at + 1] += pair.y;
    }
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
  template <typename Epilogue, typename... Helper>
  void follow(Epilogue epilogue, Helper... helper) {
    forEachTile([&](int2 tile) {
      if (numberOf(tileTurn + 1) >= countTiles())
        return;
      while (sizeof...(helper) != 0 &&
             !__any_sync(wholeWarp, shared().storedRing.isFull(tileTurn)) &&
             runNextChunk(helper...))
        ;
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

  //===--------------------------------------------------------------------===//
  // Side jobs
  //===--------------------------------------------------------------------===//

  static bool runNextChunk() { return false; }

  /// False if the block has none left.
  template <typename Helper>
  bool runNextChunk(Helper helper) {
    unsigned drawn = lane() == 0 ? atomicAdd(&shared().drawnChunks, 1) : 0,
             chunk = blockIdx.x + __shfl_sync(wholeWarp, drawn, 0) * gridDim.x;
    if (chunk >= args.chunks)
      return false;
    int number = 0;
#pragma unroll
    for (int later = 1; later < mostJobs; ++later)
      number += later < args.jobCount && chunk >= args.jobs[later].firstChunk;
    helper(args.jobs[number], chunk - args.jobs[number].firstChunk);
    return true;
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
