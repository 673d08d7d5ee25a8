// What the chunked kernels of a recurrence share: panels in shared memory,
// their products with `mma.sync`, and the decays within a chunk.

#ifndef QUIPC_KERNELS_RECURRENCEPANELS_H
#define QUIPC_KERNELS_RECURRENCEPANELS_H

#include "RecurrenceArguments.h"
#include "WarpProducts.h"

namespace quipc::recurrence::chunked {

using namespace hopper;

constexpr int blocksAcross = panelSize / 16;

/// The first of the 16 rows that this warp has of a panel.
inline int warpTop() { return threadIdx.x / warpThreads * 16; }

/// A warp's 16 rows of a panel in f32, as blocks of 16 × 16.
struct Strip {
  /// Where this lane's elements are.
  static int getRow(int index) { return lane() / 4 + index / 2 % 2 * 8; }
  static int getColumn(int block, int index) {
    return 16 * block + index / 4 * 8 + lane() % 4 * 2 + index % 2;
  }

  /// Calls `visit(block, index)` for each element of this lane.
  template <typename Visit>
  static void forEach(Visit visit) {
#pragma unroll
    for (int block = 0; block < blocksAcross; ++block)
#pragma unroll
      for (int index = 0; index < 8; ++index)
        visit(block, index);
  }

  void scale(float factor) {
    forEach([&](int block, int index) { at[block][index] *= factor; });
  }
  void scaleColumns(const float *factors) {
    forEach([&](int block, int index) {
      at[block][index] *= factors[getColumn(block, index)];
    });
  }
  void scaleRows(const float *factors) {
    forEach([&](int block, int index) {
      at[block][index] *= factors[warpTop() + getRow(index)];
    });
  }

  float at[blocksAcross][8] = {};
};

/// A strip in 16 bits.
struct Fragments {
  Fragments() = default;
  Fragments(const Strip &strip) {
#pragma unroll
    for (int block = 0; block < blocksAcross; ++block)
      at[block] = narrow(strip.at[block]);
  }

  Strip toStrip() const {
    Strip strip;
    Strip::forEach([&](int block, int index) {
      float2 pair = widen(at[block].pairs[index / 2]);
      strip.at[block][index] = index % 2 ? pair.y : pair.x;
    });
    return strip;
  }

  /// Calls `visit(row, column, pair)` for each pair of this lane.
  template <typename Visit>
  void forEach(Visit visit) const {
    Strip::forEach([&](int block, int index) {
      if (index % 2 == 0)
        visit(warpTop() + Strip::getRow(index), Strip::getColumn(block, index),
              at[block].pairs[index / 2]);
    });
  }

  /// In the workspace, a panel is made of dense pieces of 8 × 8, so that a warp
  /// writes whole lines.
  static int findInRecord(int row, int column) {
    return (row / 8 * 8 + column / 8) * 128 + row % 8 * 16 + column % 8 * 2;
  }
  void save(char *panel) const {
    Pair *own = reinterpret_cast<Pair *>(panel + findInRecord(warpTop(), 0));
    Strip::forEach([&](int block, int index) {
      if (index % 2 == 0)
        own[findInRecord(index / 2 % 2 * 8, 16 * block + index / 4 * 8) / 4 +
            lane()] = at[block].pairs[index / 2];
    });
  }

  Fragment at[blocksAcross];
};

/// In shared memory, swizzled so that eight rows lie in different banks.
struct Panel {
  Panel operator+(int panels) const { return {start + panels * panelBytes}; }

  Address find(int row, int column) const {
    return start + row * panelRowBytes + (column / 8 ^ row % 8) * 16 +
           column % 8 * 2;
  }

  /// Starts to copy a matrix from column `left` on. Zeros fill the rest.
  void fill(const Element *matrix, long long stride, int rows, int left,
            int columns) const {
    int top = threadIdx.x % threads / 8, column = threadIdx.x % 8 * 8;
    const Element *source = matrix + top * stride + left + column;
#pragma unroll
    for (int down = 0; down < panelSize; down += threads / 8) {
      bool exists = top + down < rows && left + column < columns;
      startChunk(find(top, column) + down * panelRowBytes,
                 exists ? source + down * stride : matrix, exists);
    }
  }
  /// Likewise for a panel of the workspace.
  void fill(const char *saved) const {
    int own = threadIdx.x % threads;
#pragma unroll
    for (int down = 0; down < panelSize; down += threads / 8)
      startChunk(find(own / 64 * 8 + own % 8, own / 8 % 8 * 8) +
                     down * panelRowBytes,
                 saved + 16 * own + down * panelRowBytes, true);
  }

  void write(int row, int column, Pair pair) const {
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(find(row, column)), "r"(pair)
                 : "memory");
  }
  /// This warp's rows.
  void write(const Fragments &strip) const {
    strip.forEach(
        [&](int row, int column, Pair pair) { write(row, column, pair); });
  }
  /// This warp's columns.
  void writeTransposed(const Fragments &strip) const {
    strip.forEach([&](int row, int column, Pair pair) {
      write(column / 8 * 8 + lane() / 4, row / 8 * 8 + lane() % 4 * 2,
            transpose(pair));
    });
  }

  /// 16 × 16 elements of an operand, whose `Rows` are the panel's.
  template <Along Rows, bool IsLhs = false>
  Fragment read(int width, int depth) const {
    int across = (IsLhs ? lane() / 8 % 2 : lane() / 16) * 8,
        deeper = (IsLhs ? lane() / 16 : lane() / 8 % 2) * 8;
    Address own = Rows == Depth ? Panel{0}.find(lane() % 8 + across, deeper)
                                : Panel{0}.find(lane() % 8 + deeper, across);
    int row = Rows == Depth ? width : depth,
        column = Rows == Depth ? depth : width;
    return loadMatrices<Rows>(start + row * panelRowBytes + (own ^ 2 * column));
  }
  /// This warp's rows of the panel, or with `Width` of its transpose.
  template <Along Rows>
  Fragments readStrip() const {
    Fragments strip;
#pragma unroll
    for (int block = 0; block < blocksAcross; ++block)
      strip.at[block] = read<Rows, true>(warpTop(), 16 * block);
    return strip;
  }

  Address start;
};

inline char *getSharedMemory() {
  extern __shared__ uint4 chunkedMemory[];
  return reinterpret_cast<char *>(chunkedMemory);
}
inline Panel getFirstPanel() { return {addressOf(getSharedMemory())}; }

inline void awaitCopies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

/// sums += lhs × rhs, or with `Depth` times its transpose.
template <Along Rows>
void addProduct(Strip &sums, const Fragments &lhs, Panel rhs) {
#pragma unroll
  for (int depth = 0; depth < blocksAcross; ++depth)
#pragma unroll
    for (int width = 0; width < blocksAcross; ++width)
      addBlock(sums.at[width], lhs.at[depth],
               rhs.read<Rows>(16 * width, 16 * depth));
}

/// The lower one has the diagonal.
enum Triangle { Lower, Upper };

/// Likewise with one triangle of `rhs`.
template <Along Rows, Triangle Part>
void addProduct(Strip &sums, const Fragments &lhs, Panel rhs) {
  constexpr bool isShallow = (Rows == Depth) == (Part == Lower);
  auto isKept = [](int width, int depth) {
    return width == depth ? Part == Lower : (depth < width) == isShallow;
  };
  Pair kept = (isKept(lane() / 4, lane() % 4 * 2) ? 0xFFFF : 0) |
              (isKept(lane() / 4, lane() % 4 * 2 + 1) ? 0xFFFF0000 : 0);
#pragma unroll
  for (int depth = 0; depth < blocksAcross; ++depth)
#pragma unroll
    for (int width = 0; width < blocksAcross; ++width) {
      if (width != depth && !isKept(width, depth))
        continue;
      Fragment block = rhs.read<Rows>(16 * width, 16 * depth);
      if (width == depth) {
        block.pairs[0] &= kept;
        block.pairs[3] &= kept;
        block.pairs[isShallow ? 1 : 2] = 0;
      }
      addBlock(sums.at[width], lhs.at[depth], block);
    }
}

inline int countChunks(const Problem &problem) {
  return divideUp(problem.length, panelSize);
}

/// 64 tokens of a sequence, or its last ones.
template <const Form &form>
struct Chunk : Sequence {
  static constexpr Layout layout{form};

  Chunk(const Sequence &sequence, int number)
      : Sequence(sequence), first(number * panelSize),
        tokens(min(problem.length - first, panelSize)),
        record(
            static_cast<char *>(problem.workspace) +
            ((batch * problem.heads + head) * countChunks(problem) + number) *
                layout.recordBytes) {}

  /// That of this block. Neighbours differ in their heads, which lie together.
  static Chunk getOwn(const Problem &problem) {
    unsigned sequences = problem.batches * problem.heads;
    return {{problem, blockIdx.x % sequences},
            static_cast<int>(blockIdx.x / sequences)};
  }

  void fillKeys(Panel panel, const Rows &rows, int number) const {
    panel.fill(find<Element>(rows, first, group), rows.token, tokens,
               number * panelSize, form.keySize);
  }
  void fillValues(Panel panel, const Rows &rows, int number) const {
    panel.fill(find<Element>(rows, first, head), rows.token, tokens,
               number * panelSize, form.valueSize);
  }

  /// Copies what this warp has written, `Columns` wide from the panel's `top`
  /// and `left` on, to panel `number` of a dense result with `Size` columns.
  template <int Size, int Columns>
  void store(void *result, int number, Panel panel, int top, int left) const {
    constexpr int lanesAcross = Columns / 8, rows = 16 * panelSize / Columns;
    top += lane() / lanesAcross;
    left += lane() % lanesAcross * 8;
    int column = number * panelSize + left;
    Element *target =
        static_cast<Element *>(result) + getRow(first + top) * Size + column;
    __syncwarp();
#pragma unroll
    for (int down = 0; down < rows; down += warpThreads / lanesAcross) {
      Address offset = panel.find(top + down, left) - getFirstPanel().start;
      uint4 eight = *reinterpret_cast<uint4 *>(getSharedMemory() + offset);
      if (top + down < tokens && column < Size)
        *reinterpret_cast<uint4 *>(target + problem.heads * 1LL * Size * down) =
            eight;
    }
  }

  /// The products of each query, and for the delta rule each key, with each
  /// key. It needs two panels, which must be free.
  void compareKeys(Panel queries, Strip &byQuery, Strip &byKey) const {
    Panel keys = queries + 1;
#pragma unroll 1
    for (int panel = 0; panel < layout.keyPanels; ++panel) {
      fillKeys(queries, problem.query, panel);
      fillKeys(keys, problem.key, panel);
      awaitCopies();
      __syncthreads();
      addProduct<Depth>(byQuery, queries.readStrip<Depth>(), keys);
      if (form.isDelta)
        addProduct<Depth>(byKey, keys.readStrip<Depth>(), keys);
      __syncthreads();
    }
  }

  int first, tokens;
  char *record;
};

/// In shared memory.
struct Decays : Factors {
  /// A lower decay leaves under 1e-34 of the state. It counts as a restart, so
  /// that it costs the sums of later decays no precision.
  static constexpr float restartsBelow = -80;

  /// By the whole block.
  template <const Form &form>
  void compute(const Chunk<form> &chunk) {
    int token = threadIdx.x;
    if (token < panelSize) {
      auto read = [&](const void *numbers) {
        return token < chunk.tokens
                   ? static_cast<const float *>(
                         numbers)[chunk.getRow(chunk.first + token)]
                   : 0;
      };
      own[token] = read(chunk.problem.decay);
      rate[token] = form.isDelta ? read(chunk.problem.rate) : 1;
    }
    __syncthreads();
    if (token < panelSize) {
      float sum = 0;
      int start = -1;
#pragma unroll 16
      for (int earlier = 0; earlier < panelSize; ++earlier) {
        float decay = earlier <= token ? own[earlier] : 0;
        sum = decay < restartsBelow ? 0 : sum + decay;
        start = decay < restartsBelow ? earlier : start;
      }
      sums[token] = sum;
      starts[token] = start;
      fromStart[token] = start < 0 ? __expf(sum) : 0;
    }
    __syncthreads();
    if (token < panelSize)
      toEnd[token] = between(panelSize - 1, token);
    __syncthreads();
  }

  /// What is left at token `late` of the update of token `early`.
  float between(int late, int early) const {
    float left = __expf(sums[late] - sums[early]);
    return early <= late && early >= starts[late] ? left : 0;
  }

  /// Each token's decay, and their sums since the latest restart.
  float own[panelSize], sums[panelSize];
  /// That restart's token, or -1.
  int starts[panelSize];
};

} // namespace quipc::recurrence::chunked

#endif // QUIPC_KERNELS_RECURRENCEPANELS_H
