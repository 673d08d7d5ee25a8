// How a warp of GroupedHopper.h holds its rows of a finished tile, and stores
// them.

#ifndef QUIPC_KERNELS_GROUPEDHOPPERRESULTS_H
#define QUIPC_KERNELS_GROUPEDHOPPERRESULTS_H

#include "GroupedHopperArguments.h"
#include "GroupedTiles.h"

namespace quipc::grouped::sm90 {

constexpr int rowChunks = panelRowBytes / chunkBytes;
constexpr int sumCount = groupRows * tileColumns / groupThreads;
/// A piece is a warp's 16 rows of 128 bytes.
constexpr int pieceWords = 16, heldPieces = 4;

template <const Form &form, bool IsWide>
class Results {
public:
  /// Each piece passes through the shared memory at `staged`.
  Results(const Arguments &args, Address staged)
      : map(args.result), problem(args.problem), staged(staged) {}

  /// Half of a wide tile is stored at once. `scale` is that of `row`.
  void hold(const float (&sums)[sumCount], int row, int left, float scale) {
    heldRow = row;
    heldLeft = left;
    float upper = scale, lower = scale;
    if (form.isFp8 && !form.isOuter) {
      upper = __shfl_sync(wholeWarp, scale, lane() / 4);
      lower = __shfl_sync(wholeWarp, scale, lane() / 4 + 8);
    }
    auto getSum = [&](int at) {
      return form.isFp8 ? sums[at] * (at % 4 < 2 ? upper : lower) : sums[at];
    };
#pragma unroll
    for (int piece = 0; piece < pieces; ++piece) {
      unsigned (&words)[pieceWords] = held[piece % heldPieces];
#pragma unroll
      for (int word = 0; word < pieceWords; ++word) {
        int at = piece * pieceWords + word;
        if constexpr (IsWide)
          words[word] = __float_as_uint(getSum(at));
        else
          words[word] = hopper::pack(getSum(2 * at), getSum(2 * at + 1));
      }
      if (piece < firstHeld) {
        stage(words);
        storeStaged(piece);
      }
    }
    nextHeld = 0;
  }

  void storeNextHeld() {
    if (nextHeld == heldPieces)
      return;
#pragma unroll
    for (int piece = 0; piece < heldPieces; ++piece)
      if (piece == nextHeld)
        stage(held[piece]);
    storeStaged(firstHeld + nextHeld++);
  }

  void storeAllHeld() {
#pragma unroll 1
    while (nextHeld != heldPieces)
      storeNextHeld();
  }

  void finish() {
    storeAllHeld();
    if (mapsResult(form))
      awaitStoreSources();
  }

private:
  static_assert(storedRows == warpRows && !(mapsResult(form) && IsWide));
  static constexpr int resultBytes = IsWide ? 4 : 2,
                       pieces = tileColumns * resultBytes / panelRowBytes,
                       firstHeld = pieces - heldPieces;

  Address findStaged(int row, int chunk) const {
    return staged + row * panelRowBytes +
           (chunk ^ (IsWide ? row % 4 * 2 : row % 8)) * chunkBytes;
  }

  void stage(const unsigned (&words)[pieceWords]) {
    if (mapsResult(form))
      awaitStoreSources();
    __syncwarp();
#pragma unroll
    for (int at = 0; at < pieceWords; at += IsWide ? 2 : 4)
      if constexpr (IsWide)
        asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(
                         findStaged(lane() / 4 + at % 4 * 4,
                                    at / 4 * 2 + lane() % 4 / 2) +
                         lane() % 2 * 8),
                     "r"(words[at]), "r"(words[at + 1])
                     : "memory");
      else
        storeFragment(staged, at / 4,
                      {words[at], words[at + 1], words[at + 2], words[at + 3]});
    if (mapsResult(form))
      publishShared();
    __syncwarp();
  }

  /// A box may also hold rows beyond the count, whose results have no meaning.
  void storeStaged(int piece) {
    if (!mapsResult(form))
      scatterStaged(piece);
    else if (lane() == 0 && heldRow >= 0)
      storeBox(map, {heldLeft + piece * panelColumns, heldRow}, staged);
  }

  /// Eight lanes store each row's 128 bytes.
  void scatterStaged(int piece) {
    int column = heldLeft + (piece * rowChunks + lane() % rowChunks) *
                                (chunkBytes / resultBytes);
#pragma unroll
    for (int first = 0; first < warpRows; first += warpThreads / rowChunks) {
      int inPiece = first + lane() / rowChunks,
          row = __shfl_sync(wholeWarp, heldRow, inPiece);
      float4 chunk;
      asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
                   : "=f"(chunk.x), "=f"(chunk.y), "=f"(chunk.z), "=f"(chunk.w)
                   : "r"(findStaged(inPiece, lane() % rowChunks))
                   : "memory");
      if (row >= 0 && column < problem.columns)
        storeChunk((static_cast<long long>(row) * problem.columns + column) *
                       resultBytes / chunkBytes,
                   chunk);
    }
  }

  void storeChunk(long long at, float4 chunk) {
    float4 *target = static_cast<float4 *>(problem.result) + at;
    if (IsWide && problem.addend == problem.result) {
      // Nothing else adds to this chunk, but this way nothing waits for a load.
      asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(
                       __cvta_generic_to_global(target)),
                   "f"(chunk.x), "f"(chunk.y), "f"(chunk.z), "f"(chunk.w)
                   : "memory");
      return;
    }
    if (IsWide && problem.addend) {
      float4 old = static_cast<const float4 *>(problem.addend)[at];
      chunk = {chunk.x + old.x, chunk.y + old.y, chunk.z + old.z,
               chunk.w + old.w};
    }
    // Only the optimizer reads a gradient, so the cache is better left to the
    // operands.
    if (IsWide)
      __stcs(target, chunk);
    else
      *target = chunk;
  }

  const TensorMap &map;
  const Problem &problem;
  Address staged;
  unsigned held[heldPieces][pieceWords];
  /// Lane i knows the held tile's row i of this warp.
  int heldRow, heldLeft, nextHeld = heldPieces;
};

} // namespace quipc::grouped::sm90

#endif // QUIPC_KERNELS_GROUPEDHOPPERRESULTS_H
