// Grouped products of 16-bit or 8-bit numbers on sm_90.
//
// A block stays on its multiprocessor. One warp group loads: it gathers routed
// rows itself, and leaves the rest to the copy engine. Two others multiply 64
// rows each. They hold a finished tile in registers, and store it piece by
// piece while the tensor cores work on the next.

#ifndef QUIPC_KERNELS_GROUPEDHOPPER_H
#define QUIPC_KERNELS_GROUPEDHOPPER_H

#include "Fp8Arguments.h"
#include "GroupedHopperArguments.h"
#include "GroupedHopperResults.h"

namespace quipc::grouped::sm90 {

constexpr unsigned slots = 4;
constexpr int workerWarps = tileRows / warpRows;
constexpr int panelBytes = tileDepth * panelRowBytes,
              lhsPanels = tileRows / panelColumns,
              rhsPanels = tileColumns / panelColumns;
constexpr int gatheredRows = groupThreads / rowChunks;
constexpr int mostParts = 16, fewestPartSteps = 16;

struct Shared {
  alignas(1024) char lhs[slots][lhsPanels][panelBytes];
  char rhs[slots][rhsPanels][panelBytes];
  char staged[workerWarps][warpRows * panelRowBytes];
  int starts[mostGroups + 1], firstTiles[mostGroups + 1];
  Ring<slots> ring;
  /// The numbers of the tiles that the block has drawn.
  int drawn[2];
  Ring<2> drawnRing;
};
static_assert(sizeof(Shared) <= hopper::sharedBytes);

/// Few experts have more rows of tiles than a tall band, so most read their
/// weights once. Of a shallow lhs, such a band stays in the cache.
inline int countBandTiles(const Problem &problem, Form form) {
  constexpr int mostShallowDepth = 1024;
  return form.isRouted ||
                 (!form.isOuter && problem.lhsColumns <= mostShallowDepth)
             ? 2 * bandTiles
             : bandTiles;
}

/// Of the ways that fit in `slots`, the one whose last round ends first.
inline Split chooseSplit(int tiles, int clusters, int steps, int slots) {
  int left = tiles % clusters, best = 1;
  for (int parts = 2; parts <= mostParts && parts * left <= slots &&
                      parts * fewestPartSteps <= steps;
       ++parts)
    if (divideUp(left * parts, clusters) * best <
        divideUp(left * best, clusters) * parts)
      best = parts;
  return best == 1 ? Split{tiles, 0, 1} : Split{tiles - left, left, best};
}

inline float *findSlot(const Arguments &args, int slot) {
  return reinterpret_cast<float *>(args.split) +
         (splitBytes + slot * slotBytes) / 4;
}

/// With `IsWide`, the result is f32. With `Splits`, `finishSplit` must follow.
/// The last tile of a row multiplies only `LastPanels` panels.
template <const Form &form, bool IsWide, bool Splits, int LastPanels>
class Block {
public:
  explicit Block(const Arguments &args) : args(args), problem(args.problem) {}

  void run() {
    if (threadIdx.x == 0) {
      shared().ring.initialize(!form.isRouted ? 1
                               : form.isOuter
                                   ? (form.isFp8 ? rhsPanels : groupThreads)
                                   : groupThreads + rhsPanels,
                               clusterBlocks * workerWarps);
      shared().drawnRing.initialize(1, threads / warpThreads);
    }
    awaitProducers();
    if (warpIndex == 0)
      listGroups();
    syncCluster();

    if (warpIndex < workerWarps) {
      growRegisters<224>();
      work();
    } else {
      shrinkRegisters<56>();
      if constexpr (!form.isRouted) {
        if (threadIdx.x % groupThreads == 0)
          forEachJob([&](const Part &job) { loadBoxes(job); });
      } else if constexpr (form.isOuter && form.isFp8) {
        forEachJob([&](const Part &job) { loadTransposes(job); });
      } else if constexpr (form.isOuter) {
        forEachJob([&](const Part &job) {
          if (job.top + tileRows <= problem.lhsColumns &&
              job.left + tileColumns <= problem.columns)
            gatherBoth</*IsWhole=*/true>(job);
          else
            gatherBoth</*IsWhole=*/false>(job);
        });
      } else {
        forEachJob([&](const Part &job) { gatherLhs(job); });
      }
    }
    __syncwarp();
    // No block may end while another can still arrive at its barriers.
    syncCluster();
  }

private:
  static constexpr int clusterBlocks = getClusterBlocks(form.isRouted),
                       clusterRows = clusterBlocks * tileRows;
  static constexpr Along lhsRows = form.hasRowsAsDepth() ? Width : Depth,
                         rhsRows = form.isTransposed ? Depth : Width;
  /// The numbers in an `Element`, and in a slot's depth.
  static constexpr int packed = form.isFp8 ? 2 : 1,
                       slotDepth = packed * tileDepth;

  static Shared &shared() {
    extern __shared__ Shared groupedMemory[];
    return *groupedMemory;
  }
  static int rankInCluster() { return blockIdx.x % clusterBlocks; }
  /// One lane of the warp. Behind any other test, a copy becomes a loop.
  static bool isElected() {
    int is;
    asm volatile("{ .reg .pred is; elect.sync _|is, 0xffffffff;"
                 "selp.b32 %0, 1, 0, is; }"
                 : "=r"(is));
    return is;
  }

  //===--------------------------------------------------------------------===//
  // Tiles
  //===--------------------------------------------------------------------===//

  struct Part : Job {
    int firstStep, steps;
    /// Where its sums go, or -1 if it is a whole tile.
    int slot;
  };

  void listGroups() {
    int tiles = 0;
    for (int first = 0; first <= problem.groups; first += warpThreads) {
      int group = first + lane(),
          begin = problem.getStart(min(group, problem.groups)),
          end = problem.getStart(min(group + 1, problem.groups));
      int own = divideUp(form.isOuter ? problem.lhsColumns : end - begin,
                         clusterRows),
          reached = tiles + sumUpToLane(own);
      if (group <= problem.groups) {
        shared().starts[group] = begin;
        shared().firstTiles[group] = reached - own;
      }
      tiles = __shfl_sync(wholeWarp, reached, warpThreads - 1);
    }
  }

  /// The last one that starts at this row of tiles or before.
  int findGroup(int tileRow) const {
    if (!form.isRouted)
      return 0;
    int group = 0;
    for (int first = 1; first < problem.groups; first += warpThreads)
      group += __popc(__ballot_sync(
          wholeWarp,
          shared().firstTiles[min(first + lane(), problem.groups)] <= tileRow));
    return group;
  }

  /// A group's tiles are adjacent, so that they find its operands in the cache.
  Part describe(int number, int columns) const {
    Part job{};
    job.group = findGroup(number / columns);
    int firstRow = shared().firstTiles[job.group];
    int2 tile = locateTile(number - firstRow * columns,
                           shared().firstTiles[job.group + 1] - firstRow,
                           columns, countBandTiles(problem, form));
    job.left = tile.x * tileColumns;
    job.begin = shared().starts[job.group];
    job.end = shared().starts[job.group + 1];
    job.slot = -1;
    int top = tile.y * clusterRows + rankInCluster() * tileRows;
    if (form.isOuter) {
      job.top = top;
      // An empty group takes one step of zeros, unless its sums are in place.
      job.steps = max(divideUp(job.end - job.begin, slotDepth),
                      int{problem.addend != problem.result});
    } else {
      job.begin += top;
      job.end = min(job.end, job.begin + tileRows);
      job.steps = divideUp(problem.lhsColumns, slotDepth);
    }
    return job;
  }

  /// Tiles differ in height, so blocks with fixed shares would drift apart, and
  /// those that share weights would each fetch them from memory.
  int drawTile() {
    Ring<2> &ring = shared().drawnRing;
    int &drawn = shared().drawn[ring.slot(draws)];
    if (threadIdx.x == workerWarps * warpThreads) {
      ring.awaitEmpty(draws);
      drawn = gridDim.x + atomicAdd(args.drawnTiles, 1);
      ring.full(draws).arrive();
    }
    __syncwarp();
    ring.awaitFull(draws);
    int number = __shfl_sync(wholeWarp, drawn, 0);
    ring.empty(draws++).arriveAsWarp();
    return number;
  }

  template <typename Visit>
  void forEachJob(Visit visit) {
    int rows = shared().firstTiles[problem.groups],
        columns = divideUp(problem.columns, tileColumns),
        clusters = gridDim.x / clusterBlocks;
    Split split{rows * columns, 0, 1};
    if constexpr (Splits) {
      split = chooseSplit(rows * columns, clusters,
                          divideUp(problem.lhsColumns, tileDepth), args.slots);
      if (blockIdx.x == 0 && threadIdx.x == 0)
        *args.split = split;
    }
    for (int number = blockIdx.x / clusterBlocks;
         number < split.wholeTiles + split.splitTiles * split.parts;
         number = drawsTiles(form) ? drawTile() : number + clusters) {
      int slot = number - split.wholeTiles;
      bool isPart = Splits && slot >= 0;
      Part job =
          describe(isPart ? split.wholeTiles + slot % split.splitTiles : number,
                   columns);
      if (isPart) {
        int part = slot / split.splitTiles;
        job.slot = slot;
        job.firstStep = job.steps * part / split.parts;
        job.steps = job.steps * (part + 1) / split.parts - job.firstStep;
      }
      if (job.steps > 0)
        visit(job);
    }
  }

  //===--------------------------------------------------------------------===//
  // Loading
  //===--------------------------------------------------------------------===//

  static int2 orient(Along rows, int depth, int column) {
    return rows == Depth ? int2{depth, column} : int2{column, depth};
  }

  void loadBoxes(const Part &job) {
    for (int step = 0; step < job.steps; ++step, ++turn) {
      // Beyond the tensor's end are zeros.
      int depth = form.isOuter && job.end == 0
                      ? problem.rows
                      : (job.firstStep + step) * tileDepth;
      Barrier &full = shared().ring.full(turn);
      shared().ring.awaitEmpty(turn);
      full.arriveAndExpect((lhsPanels + rhsPanels) * panelBytes);
#pragma unroll
      for (int panel = 0; panel < lhsPanels; ++panel)
        loadBox(
            addressOf(shared().lhs[turn % slots][panel]), args.lhs,
            orient(lhsRows, depth,
                   (form.isOuter ? job.top : job.begin) + panel * panelColumns),
            full);
#pragma unroll
      for (int share = 0; share < rhsPanels / clusterBlocks; ++share) {
        int panel = share * clusterBlocks + rankInCluster();
        loadBoxForAll<clusterBlocks>(
            addressOf(shared().rhs[turn % slots][panel]), args.rhs,
            orient(rhsRows, depth, job.left + panel * panelColumns), full);
      }
    }
  }

  /// Each warp has one panel of the rhs, and the first ones also of the lhs.
  void loadTransposes(const Part &job) {
    static_assert(2 * tileDepth == fp8::tileRows);
    int panel = warpIndex - workerWarps,
        first = fp8::findFirstTile(job.group, job.begin);
    for (int step = 0; step < job.steps; ++step, ++turn) {
      shared().ring.awaitEmpty(turn);
      if (!isElected())
        continue;
      Barrier &full = shared().ring.full(turn);
      int depth = (first + step) * slotDepth;
      full.arriveAndExpect((panel < lhsPanels ? 2 : 1) * panelBytes);
      loadBox(addressOf(shared().rhs[turn % slots][panel]), args.rhs,
              int2{depth, job.left + panel * panelColumns}, full);
      if (panel < lhsPanels)
        loadBox(addressOf(shared().lhs[turn % slots][panel]), args.lhs,
                int2{depth, job.top + panel * panelColumns}, full);
    }
  }

  // A thread gathers the same chunk of every 16th row.

  static int ownRow() { return threadIdx.x % groupThreads / rowChunks; }
  static int ownColumn() { return threadIdx.x % rowChunks * chunkColumns; }
  static Address ownChunk(const void *panel, int index) {
    return addressOf(panel) +
           (ownRow() + index * gatheredRows) * panelRowBytes +
           (threadIdx.x % rowChunks ^ ownRow() % 8) * chunkBytes;
  }
  /// -1 from `end` on.
  int findOwnRow(int begin, int end, int index) const {
    int place = begin + ownRow() + index * gatheredRows;
    return place < end ? problem.table[problem.groups + 1 + place] : -1;
  }
  void arriveAfterChunks() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(
                     addressOf(&shared().ring.full(turn)))
                 : "memory");
  }

  /// A copy that waits for its address holds up those behind it, so all
  /// addresses are made before the slot is free.
  template <int Share>
  static const Element *findSource(const void *matrix, long long stride,
                                   int row, int column) {
    const Element *source =
        findRow<Share>(matrix, stride, max(row, 0)) + column + ownColumn();
    asm volatile("" : "+l"(source));
    return source;
  }

  void gatherLhs(const Part &job) {
    constexpr int count = tileRows / gatheredRows;
    int rows[count],
        own = divideUp(job.end - job.begin - ownRow(), gatheredRows);
#pragma unroll
    for (int index = 0; index < count; ++index)
      rows[index] = findOwnRow(job.begin, job.end, index);
    for (int depth = 0; depth < problem.lhsColumns;
         depth += slotDepth, ++turn) {
      const Element *sources[count];
#pragma unroll
      for (int index = 0; index < count; ++index)
        sources[index] =
            findSource<form.lhsShare>(problem.lhs, problem.lhsStride / packed,
                                      rows[index], depth / packed);
      shared().ring.awaitEmpty(turn);
      loadWeights(job, depth);
      int present = depth + packed * ownColumn() < problem.lhsColumns ? own : 0;
#pragma unroll
      for (int index = 0; index < count; ++index)
        startChunk(ownChunk(shared().lhs[turn % slots], index), sources[index],
                   index < present);
      arriveAfterChunks();
    }
  }

  /// Each warp has one panel.
  void loadWeights(const Part &job, int depth) {
    static_assert(rhsPanels == groupWarps);
    if (!isElected())
      return;
    int panel = warpIndex - workerWarps,
        column = job.left + panel * panelColumns;
    Barrier &full = shared().ring.full(turn);
    full.arriveAndExpect(column < problem.columns ? panelBytes : 0);
    if (int2 at = orient(rhsRows, depth, column); column < problem.columns)
      loadBox(addressOf(shared().rhs[turn % slots][panel]), args.rhs,
              int4{at.x, at.y, job.group, 0}, full);
  }

  /// Columns beyond `width` reach no element of the result, and stay as they
  /// are.
  template <bool IsWhole, int Panels>
  static void gatherPanels(char (&panels)[Panels][panelBytes], int index,
                           const Element *source, int width, bool exists) {
#pragma unroll
    for (int panel = 0; panel < Panels; ++panel)
      if (IsWhole || ownColumn() + panel * panelColumns < width)
        startChunk(ownChunk(panels[panel], index),
                   source + panel * panelColumns, exists);
  }

  /// Looking rows up takes longer than a step. So each of the threads that
  /// share rows looks up those of another step.
  template <bool IsWhole>
  void gatherBoth(const Part &job) {
    constexpr int count = tileDepth / gatheredRows;
    int ahead[count];
    for (int step = 0; step < job.steps; ++step, ++turn) {
#pragma unroll
      for (int index = 0; index < count && step % rowChunks == 0; ++index)
        ahead[index] =
            findOwnRow(job.begin + (step + lane() % rowChunks) * tileDepth,
                       job.end, index);
      int rows[count];
      const Element *lhs[count], *rhs[count];
#pragma unroll
      for (int index = 0; index < count; ++index) {
        rows[index] = __shfl_sync(wholeWarp, ahead[index], step, rowChunks);
        lhs[index] = findSource<form.lhsShare>(problem.lhs, problem.lhsStride,
                                               rows[index], job.top);
        rhs[index] = findSource<form.rhsShare>(problem.rhs, problem.rhsStride,
                                               rows[index], job.left);
      }
      shared().ring.awaitEmpty(turn);
#pragma unroll
      for (int index = 0; index < count; ++index) {
        gatherPanels<IsWhole>(shared().lhs[turn % slots], index, lhs[index],
                              problem.lhsColumns - job.top, rows[index] >= 0);
        gatherPanels<IsWhole>(shared().rhs[turn % slots], index, rhs[index],
                              problem.columns - job.left, rows[index] >= 0);
      }
      arriveAfterChunks();
    }
  }

  //===--------------------------------------------------------------------===//
  // Multiplying
  //===--------------------------------------------------------------------===//

  void work() {
    forEachJob([&](const Part &job) {
      int height =
          form.isOuter ? problem.lhsColumns - job.top : job.end - job.begin;
      // The shuffles tell the compiler that all of a warp agree.
      int steps = __shfl_sync(wholeWarp, job.steps, 0);
      if (__shfl_sync(wholeWarp, height, 0) <=
          warpIndex / groupWarps * groupRows)
        return passTile(steps);
      int row = findResultRow(problem, form.isOuter, job,
                              warpIndex * warpRows + lane() % warpRows);
      float scale = form.isFp8 ? getScale(problem, form, max(row, 0)) : 1;
      if (LastPanels != rhsPanels &&
          __shfl_sync(wholeWarp, problem.columns - job.left, 0) < tileColumns)
        sumTile<LastPanels>(steps);
      else
        sumTile<rhsPanels>(steps);
      results.storeAllHeld();
      if (Splits && job.slot >= 0)
        return storePart(job.slot);
      results.hold(sums, row, job.left, scale);
    });
    results.finish();
  }

  /// For a warp group that has no row in it.
  void passTile(int steps) {
    for (int step = 0; step < steps; ++step, ++turn) {
      shared().ring.awaitFull(turn);
      __syncwarp();
      release(turn);
    }
  }

  template <int Panels>
  void sumTile(int steps) {
    auto &used =
        reinterpret_cast<float (&)[sumCount / rhsPanels * Panels]>(sums);
    for (int step = 0; step < steps; ++step, ++turn) {
      Operand<lhsRows, tileDepth> lhs{
          addressOf(shared().lhs[turn % slots][warpIndex / groupWarps])};
      Operand<rhsRows, tileDepth> rhs{addressOf(shared().rhs[turn % slots])};
      shared().ring.awaitFull(turn);
      // Gathered rows have not come through the copy engine.
      if (form.isRouted && !(form.isOuter && form.isFp8))
        publishShared();
      if constexpr (form.isFp8)
        startProduct<tileDepth / stepDepth>(
            used, ByteOperand<tileDepth>{lhs.start},
            ByteOperand<tileDepth>{rhs.start}, step != 0);
      else
        startProduct<tileDepth / stepDepth>(used, lhs, rhs, step != 0);
      awaitProducts<1>();
      if (step != 0)
        release(turn - 1);
      if (step % 2 != 0)
        results.storeNextHeld();
    }
    awaitProducts<0>();
    pin(used);
    release(turn - 1);
  }

  /// Each block's loads write into all blocks' slots.
  void release(unsigned done) {
    if (clusterBlocks == 1 && lane() == 0)
      shared().ring.empty(done).arrive();
    if (clusterBlocks > 1 && lane() < clusterBlocks)
      shared().ring.empty(done).arriveAt(lane());
  }

  void storePart(int slot) {
    float *own =
        findSlot(args, slot) +
        (rankInCluster() * tileRows + warpIndex * warpRows + lane() / 4) *
            tileColumns +
        lane() % 4 * 2;
#pragma unroll
    for (int at = 0; at < sumCount; at += 2)
      *reinterpret_cast<float2 *>(own + at % 4 * 4 * tileColumns +
                                  at / 4 * 8) = {sums[at], sums[at + 1]};
  }

  const Arguments &args;
  const Problem &problem;
  int warpIndex = warp();
  unsigned turn = 0, draws = 0;
  /// Left undefined, they make CUDA 12's assembler wait after each product.
  float sums[sumCount] = {};
  Results<form, IsWide> results{args, addressOf(shared().staged[warpIndex])};
};

inline void resetDraws(const Arguments &args) {
  awaitProducers();
  *args.drawnTiles = 0;
}

/// Adds up the parts of the split tiles, always in the same order.
inline void finishSplit(const Arguments &args, Form form) {
  constexpr int clusterRows = getClusterBlocks(false) * tileRows,
                blocksOfTile = clusterRows / finishedRows;
  awaitProducers();
  const Problem &problem = args.problem;
  Split split = *args.split;
  int number = blockIdx.x / blocksOfTile, end = problem.getStart(1);
  if (number >= split.splitTiles)
    return;
  int2 tile = locateTile(split.wholeTiles + number, divideUp(end, clusterRows),
                         divideUp(problem.columns, tileColumns),
                         countBandTiles(problem, form));
#pragma unroll
  for (int at = 0; at < finishedRows * tileColumns;
       at += 4 * finishingThreads) {
    int inTile = blockIdx.x % blocksOfTile * finishedRows * tileColumns + at +
                 4 * threadIdx.x;
    long long row = tile.y * clusterRows + inTile / tileColumns;
    int column = tile.x * tileColumns + inTile % tileColumns;
    if (row >= end || column >= problem.columns)
      continue;
    float4 sum = {};
#pragma unroll 4
    for (int part = 0; part < split.parts; ++part) {
      float4 term = *reinterpret_cast<const float4 *>(
          findSlot(args, part * split.splitTiles + number) + inTile);
      sum = {sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w};
    }
    static_cast<uint2 *>(
        problem.result)[(row * problem.columns + column) / 4] = {
        hopper::pack(sum.x, sum.y), hopper::pack(sum.z, sum.w)};
  }
}

} // namespace quipc::grouped::sm90

#endif // QUIPC_KERNELS_GROUPEDHOPPER_H
