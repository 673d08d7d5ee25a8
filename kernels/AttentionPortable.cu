// Each pass of attention with mma.sync, for every GPU, and without atomics. A
// block owns a tile of queries or of keys, 16 for each warp, and walks over the
// tiles of the others that those see.
//
// Each side has two tensors: the one that is scored, which is the query or the
// key, and its companion, which is the output's gradient or the value.

#include "AttentionScores.h"

namespace quipc::attention {
namespace {

constexpr bool byKey = pass == Pass::Keys;
constexpr Tiling tiling = tilePortably(pass, keySize, valueSize);
constexpr int rows = tiling.rows, columns = tiling.columns,
              slots = tiling.slots;
constexpr int rowWarps = rows / warpRows,
              threads = rowWarps * tiling.shares * warpThreads;
constexpr int columnSteps = columns / stepDepth,
              panelSteps = panelColumns / stepDepth;
using OwnRows = Owned<byKey, rows>;

/// In swizzled panels, as on Hopper.
template <int Rows, int Size>
struct alignas(128) Tile {
  Element elements[Rows * Size];

  Address rowsAt(int row, int panel) const {
    return addressOf(elements) + (panel * Rows + row) * panelRowBytes;
  }

  /// Starts copies, by all threads. They give zeros beyond `length` and `size`.
  void load(const Heads &tensor, int batch, int first, int head, int length,
            int size) {
    constexpr int chunks = Size / 8;
#pragma unroll
    for (int start = 0; start < Rows * chunks; start += threads) {
      int row = (start + threadIdx.x) / chunks,
          chunk = (start + threadIdx.x) % chunks;
      if (Rows * chunks % threads != 0 && row >= Rows)
        return;
      bool exists = first + row < length && chunk * 8 < size;
      const void *source =
          exists ? rowOf<Element>(tensor, batch, first + row, head) + chunk * 8
                 : tensor.data;
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(
                       rowsAt(row, chunk / 8) + (chunk % 8 ^ row % 8) * 16),
                   "l"(source), "r"(exists ? 16 : 0)
                   : "memory");
    }
  }
};

/// Warps with different shares reach it at different places.
void awaitTiles() {
  asm volatile("cp.async.wait_all; barrier.sync 0;" ::: "memory");
}

template <int Rows, bool HasCompanion>
struct Side {
  Tile<Rows, keySize> scored;
  Tile<Rows, valueSize> companion;

  void load(const Arguments &args, bool areKeys, int batch, int first,
            int head) {
    int length = areKeys ? args.keys : args.queries;
    scored.load(areKeys ? args.key : args.query, batch, first, head, length,
                args.keySize);
    if (HasCompanion)
      companion.load(areKeys ? args.value : args.gradOutput, batch, first, head,
                     length, args.valueSize);
  }
};

struct Shared {
  Side<columns, true> others[slots];
  /// Last, since the forward pass has no memory for its companion.
  Side<rows, pass != Pass::Forward> own;
};

void multiplyAdd(float *sums, const Fragment &lhs, Pair low, Pair high) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." QUIPC_ELEMENT "." QUIPC_ELEMENT
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(lhs.pairs[0]), "r"(lhs.pairs[1]), "r"(lhs.pairs[2]),
        "r"(lhs.pairs[3]), "r"(low), "r"(high));
}

/// sums = 16 rows of `own` × all of `others`, transposed.
template <int Size>
void compare(float (&sums)[columns / 2], const Tile<rows, Size> &own,
             int firstRow, const Tile<columns, Size> &others) {
#pragma unroll
  for (float &sum : sums)
    sum = 0;
#pragma unroll
  for (int depth = 0; depth < Size / stepDepth; ++depth) {
    Fragment lhs = loadFragment(own.rowsAt(firstRow, depth / panelSteps),
                                depth % panelSteps);
#pragma unroll
    for (int step = 0; step < columnSteps; ++step) {
      Fragment rhs =
          loadFragment(others.rowsAt(step * stepDepth, depth / panelSteps),
                       depth % panelSteps);
      multiplyAdd(sums + 8 * step, lhs, rhs.pairs[0], rhs.pairs[2]);
      multiplyAdd(sums + 8 * step + 4, lhs, rhs.pairs[1], rhs.pairs[3]);
    }
  }
}

/// A warp's share of the columns of a result.
template <int Size>
struct Sums {
  static constexpr int panels = Size / panelColumns,
                       ownPanels =
                           (panels + countShares(Size) - 1) / countShares(Size);
  int firstPanel;
  float values[ownPanels * panelColumns / 2] = {};

  explicit Sums(int share)
      : firstPanel(countShares(Size) == 1 ? 0 : share * ownPanels) {}

  void add(const Fragment (&weights)[columnSteps],
           const Tile<columns, Size> &others) {
#pragma unroll
    for (int step = 0; step < columnSteps; ++step)
#pragma unroll
      for (int index = 0; index < ownPanels * panelSteps; ++index) {
        // A panel that the last share lacks is computed twice, and not stored.
        int panel = min(firstPanel + index / panelSteps, panels - 1);
        Fragment rhs;
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, "
                     "%2, %3}, [%4];"
                     : "=r"(rhs.pairs[0]), "=r"(rhs.pairs[1]),
                       "=r"(rhs.pairs[2]), "=r"(rhs.pairs[3])
                     : "r"(fragmentAt(others.rowsAt(step * stepDepth, panel),
                                      index % panelSteps))
                     : "memory");
        multiplyAdd(values + 8 * index, weights[step], rhs.pairs[0],
                    rhs.pairs[1]);
        multiplyAdd(values + 8 * index + 4, weights[step], rhs.pairs[2],
                    rhs.pairs[3]);
      }
  }
};

class Owner {
public:
  Owner(const Arguments &args, Shared &shared, OwnRows owned)
      : args(args), shared(shared), owned(owned),
        walk(Walk<columns>::survey(args, owned)) {}

  template <bool ByKey = byKey>
  void runForward() {
    Sums<valueSize> output(share);
    Softmax softmax;
    forEachTile(
        [&](const auto &others, auto patch, float (&scores)[columns / 2]) {
          Fragment weights[columnSteps];
          softmax.weigh(patch, scores);
          softmax.rescale(output.values);
          narrowAll(weights, scores);
          output.add(weights, others.companion);
        });
    softmax.finish(args, getTarget(args.output, args.valueSize, output),
                   output.values);
  }

  /// For the gradient of the scored tensor, of the values, or of both.
  template <bool SumsScored, bool SumsValues>
  void runBackward() {
    Sums<keySize> gradScored(share);
    Sums<valueSize> gradValue(SumsScored ? 0 : share - countShares(keySize));
    forEachTile([&](const auto &others, auto patch,
                    float (&scores)[columns / 2]) {
      Fragment fragments[columnSteps];
      reweigh(patch, getTerms(patch, 0), scores, fragments);
      if (SumsValues)
        gradValue.add(fragments, others.companion);
      if (SumsScored) {
        float gradients[columns / 2];
        compare(gradients, shared.own.companion, firstRow, others.companion);
        differentiate(patch, getTerms(patch, 1), scores, gradients);
        narrowAll(fragments, gradients);
        gradScored.add(fragments, others.scored);
      }
    });
    if (SumsScored)
      getTarget(byKey ? args.keyParts : args.gradQuery, args.keySize,
                gradScored)
          .store(gradScored.values, args.scale);
    if (SumsValues)
      getTarget(args.valueParts, args.valueSize, gradValue)
          .store(gradValue.values, 1);
  }

  /// Adds one tile of one batch to a term's gradient.
  void addToTerm(float (&sums)[columns / 2], int firstKey) {
    auto &others = shared.others[0];
    awaitTiles();
    shared.own.load(args, false, owned.batch, owned.first, owned.head);
    others.load(args, true, owned.batch, firstKey, keyHeadOf(args, owned.head));
    awaitTiles();
    float scores[columns / 2], gradients[columns / 2];
    Fragment unused[columnSteps];
    Patch<byKey> patch = getPatch(owned.head, firstKey);
    compare(scores, shared.own.scored, firstRow, others.scored);
    reweigh(patch, getTerms(patch, 0), scores, unused);
    compare(gradients, shared.own.companion, firstRow, others.companion);
    differentiate(patch, getTerms(patch, 1), scores, gradients);
#pragma unroll
    for (int at = 0; at < columns / 2; ++at)
      sums[at] += gradients[at];
  }

  const int share = warp() / rowWarps;

private:
  Patch<byKey> getPatch(int head, int column) const {
    return {args,   owned.batch,        head, owned.first + firstRow,
            column, walk.modeOf(column)};
  }

  RowTerms getTerms(const Patch<false> &, int which) const {
    return {args, owned.batch, owned.head, owned.first + firstRow, which};
  }
  ColumnTerms getTerms(const Patch<true> &patch, int which) const {
    Place place = patch.placeOf(0);
    const float *terms = termsOfTile(
        args, tileOfQuery(args, place.batch, place.head, place.query));
    return {reinterpret_cast<const float4 *>(terms + which * tileQueries +
                                             place.query % tileQueries /
                                                 columns * columns)};
  }

  template <int Size>
  Target getTarget(const Heads &tensor, int size,
                   const Sums<Size> &sums) const {
    return {tensor,
            owned.batch,
            byKey ? owned.head * args.parts + owned.part : owned.head,
            owned.first + firstRow,
            byKey ? args.keys : args.queries,
            size,
            sums.firstPanel * panelColumns};
  }

  /// Calls `visit` with each tile of the others, and the products with it. A
  /// job's parts take turns with the tiles of its heads' queries.
  template <typename Visit>
  void forEachTile(Visit visit) {
    int group = byKey ? args.heads / args.keyHeads : 1,
        stride = byKey ? args.parts : 1, end = walk.steps * group;
    auto getHead = [&](int index) {
      return byKey ? owned.head * group + index / walk.steps : owned.head;
    };
    auto getColumn = [&](int index) {
      return walk.columnOf(byKey ? index % walk.steps : index);
    };
    auto load = [&](int index, int slot) {
      if (index < end)
        shared.others[slot].load(args, !byKey, owned.batch, getColumn(index),
                                 byKey ? getHead(index)
                                       : keyHeadOf(args, owned.head));
    };
    if (owned.part >= end)
      return;
    shared.own.load(args, byKey, owned.batch, owned.first, owned.head);
    load(owned.part, 0);
#pragma unroll 1
    for (int index = owned.part, slot = 0; index < end;
         index += stride, slot = (slot + 1) % slots) {
      awaitTiles();
      if (slots > 1)
        load(index + stride, (slot + 1) % slots);
      float scores[columns / 2];
      compare(scores, shared.own.scored, firstRow, shared.others[slot].scored);
      visit(shared.others[slot], getPatch(getHead(index), getColumn(index)),
            scores);
      if (slots == 1) {
        awaitTiles();
        load(index + stride, 0);
      }
    }
  }

  const Arguments &args;
  Shared &shared;
  OwnRows owned;
  Walk<columns> walk;
  /// This warp's, among the owned ones.
  int firstRow = warp() % rowWarps * warpRows;
};

/// A block for each tile of the gradient.
void sumTerm(const Arguments &args, Shared &shared) {
  int keyTiles = divideUp(args.keys, columns),
      queryTiles = OwnRows::countTiles(args);
  int firstKey = blockIdx.x % keyTiles * columns,
      firstQuery = blockIdx.x / keyTiles % queryTiles * rows;
  int matrix = blockIdx.x / keyTiles / queryTiles, head = matrix % args.heads,
      part = matrix / args.heads;
  int batches = args.batches / args.termParts;
  float sums[columns / 2] = {};
  for (int batch = part * batches; batch < (part + 1) * batches; ++batch)
    Owner(args, shared, {batch, head, 0, firstQuery}).addToTerm(sums, firstKey);
  Patch<false> patch(args, part, head, firstQuery + warp() * warpRows, firstKey,
                     Mode::Open);
#pragma unroll
  for (int at = 0; at < columns / 2; ++at)
    if (Place place = patch.placeOf(at);
        place.query < args.queries && place.key < args.keys)
      args.gradTerm[indexOfQuery(args, part, head, place.query) * args.keys +
                    place.key] = sums[at];
}

/// A template, so that only the pass's own code is compiled.
template <Pass Known, typename OwnerT>
void run(OwnerT owner) {
  if constexpr (Known == Pass::Forward)
    owner.runForward();
  else if constexpr (Known == Pass::Queries || tiling.shares == 1)
    owner.template runBackward<true, byKey>();
  else if (owner.share < countShares(keySize))
    owner.template runBackward<true, false>();
  else
    owner.template runBackward<false, true>();
}

} // namespace

extern "C" __global__ void __launch_bounds__(threads)
    QUIPC_ENTRY(const __grid_constant__ Arguments args) {
  extern __shared__ Shared memory[];
  awaitProducers();
  if constexpr (pass == Pass::Term)
    sumTerm(args, *memory);
  else
    run<pass>(Owner(args, *memory, OwnRows::find(args, blockIdx.x)));
}

} // namespace quipc::attention
