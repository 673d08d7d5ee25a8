// Transposes 8-bit matrices on a GPU, and decodes weights to them. A thread
// turns its own block of 16 rows in registers, so threads never meet.
// The prelude comes first.

#ifndef QUIPC_KERNELS_FP8OPERANDS_H
#define QUIPC_KERNELS_FP8OPERANDS_H

#include "Fp8Arguments.h"

namespace quipc::fp8 {

using Bytes = Vector<e4m3, vectorBytes>;
constexpr int vectorWords = vectorBytes / 4;

/// A thread of a kernel of its own, or of a warp that does a side job of a
/// GEMM's. That one spares the cache, which the GEMM needs.
struct Worker {
  static Worker ofKernel() { return {blockIdx.x, threadIdx.x, false}; }
  static Worker ofChunk(u32 chunk) {
    return {chunk / chunksInTile, chunk % chunksInTile * 32 + threadIdx.x % 32,
            true};
  }

  template <int Lanes>
  void put(e4m3 *address, const Vector<e4m3, Lanes> &bytes) const {
    sparesCache ? storePastCache(address, bytes) : store(address, bytes);
  }
  template <int Lanes>
  void put(e4m3 *address, const float (&values)[Lanes]) const {
    Vector<e4m3, Lanes> bytes;
    bytes.round(values);
    put(address, bytes);
  }

  u32 block, thread;
  bool sparesCache;
};

inline void scale(Bytes &bytes, float factor) {
#if __CUDA_ARCH__ >= 890
  u32 twice = roundPair(f16(), factor, factor);
#pragma unroll
  for (u32 &word : bytes.words)
    asm("{ .reg .b16 low, high; .reg .b32 wide; mov.b32 {low, high}, %0;"
        "cvt.rn.f16x2.e4m3x2 wide, low; mul.rn.f16x2 wide, wide, %1;"
        "cvt.rn.satfinite.e4m3x2.f16x2 low, wide;"
        "cvt.rn.f16x2.e4m3x2 wide, high; mul.rn.f16x2 wide, wide, %1;"
        "cvt.rn.satfinite.e4m3x2.f16x2 high, wide; mov.b32 %0, {low, high}; }"
        : "+r"(word)
        : "r"(twice));
#else
  float values[vectorBytes];
#pragma unroll
  for (int at = 0; at < vectorBytes; ++at)
    values[at] = roundToF16(bytes[at] * roundToF16(factor));
  bytes.round(values);
#endif
}

/// Gives the four columns that are word `word` of each row.
inline void turn(const Bytes (&rows)[vectorBytes], int word,
                 Bytes (&columns)[4]) {
#pragma unroll
  for (int at = 0; at < vectorWords; ++at) {
    auto get = [&](int row) { return rows[4 * at + row].words[word]; };
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      u32 choice = pair == 0 ? 0x5140 : 0x7362,
          upper = __byte_perm(get(0), get(1), choice),
          lower = __byte_perm(get(2), get(3), choice);
      columns[2 * pair].words[at] = __byte_perm(upper, lower, 0x5410);
      columns[2 * pair + 1].words[at] = __byte_perm(upper, lower, 0x7632);
    }
  }
}

/// A warp reads 64 bytes of each row, and writes 128.
template <bool IsRouted>
void transpose(Transposition problem, Worker worker) {
  if (!IsRouted)
    problem.table = nullptr, problem.share = 1;
  Tile tile = findTile(worker.block, problem.places, problem.columns,
                       transposedColumns);
  int inTile = worker.thread % 8 * vectorBytes,
      place = tile.row * tileRows + inTile,
      left = tile.left + worker.thread / 8 * vectorBytes;
  if (place >= problem.places || left >= problem.columns)
    return;
  auto [begin, end] = problem.findRange(tile.row);
  const e4m3 *input = static_cast<const e4m3 *>(problem.input) +
                      tile.matrix * problem.rows * problem.columns + left;
  Bytes rows[vectorBytes] = {};
  float factors[vectorBytes] = {};
#pragma unroll
  for (int at = 0; at < vectorBytes; ++at) {
    if (begin + inTile + at >= end)
      continue;
    u32 row = problem.getRow(begin + inTile + at);
    load(rows[at], input + i64{row / problem.share} * problem.columns);
    if (problem.factors)
      factors[at] = problem.factors[row];
  }
  if (problem.factors) {
#pragma unroll
    for (int at = 0; at < vectorBytes; ++at)
      scale(rows[at], factors[at]);
  }
  e4m3 *result = static_cast<e4m3 *>(problem.result) +
                 (tile.matrix * problem.columns + left) * problem.places +
                 place;
#pragma unroll
  for (int word = 0; word < vectorWords; ++word) {
    Bytes columns[4];
    turn(rows, word, columns);
#pragma unroll
    for (int at = 0; at < 4; ++at)
      worker.put(result + i64{4 * word + at} * problem.places, columns[at]);
  }
}

/// `decodeGroup(group, values)` gives the 8 weights from `8 * group` on.
template <typename Index, int Rows, int Columns, typename Decoder>
void decodeRows(e4m3 *result, Worker worker, Decoder decodeGroup) {
  constexpr int across = decodedColumns / vectorBytes, down = threads / across,
                passes = tileRows / down;
  Tile tile = findTile(worker.block, Rows, Columns, decodedColumns);
  int left = tile.left + worker.thread % across * vectorBytes;
  if (Columns % decodedColumns != 0 && left >= Columns)
    return;
  // Rows beyond the end repeat the last. No load may have to wait for a store.
  auto findGroup = [&](int pass) {
    int row = tile.row * tileRows + pass * down + worker.thread / across;
    if (Rows % tileRows != 0)
      row = min(row, Rows - 1);
    return (Index(tile.matrix) * Rows + row) * (Columns / 8) + left / 8;
  };
  Bytes decoded[passes];
#pragma unroll
  for (int pass = 0; pass < passes; ++pass) {
    Index group = findGroup(pass);
    float values[vectorBytes];
#pragma unroll
    for (int half = 0; half < 2; ++half)
      decodeGroup(group + half, values + 8 * half);
    decoded[pass].round(values);
  }
#pragma unroll
  for (int pass = 0; pass < passes; ++pass)
    worker.put(result + 8 * findGroup(pass), decoded[pass]);
}

/// The same, for each matrix transposed.
template <typename Index, int Rows, int Columns, typename Decoder>
void decodeColumns(e4m3 *result, Worker worker, Decoder decodeGroup) {
  constexpr int height = 8, down = tileRows / height;
  static_assert(down * decodedColumns / 8 == threads);
  Tile tile = findTile(worker.block, Rows, Columns, decodedColumns);
  int top = tile.row * tileRows +
            (worker.thread / 64 * 8 + worker.thread % 8) * height,
      left = tile.left + worker.thread / 8 % 8 * 8;
  if (top >= Rows || left >= Columns)
    return;
  float columns[8][height];
#pragma unroll
  for (int row = 0; row < height; ++row) {
    float values[8];
    decodeGroup((Index(tile.matrix) * Rows + top + row) * (Columns / 8) +
                    left / 8,
                values);
#pragma unroll
    for (int column = 0; column < 8; ++column)
      columns[column][row] = values[column];
  }
#pragma unroll
  for (int column = 0; column < 8; ++column)
    worker.put(result + (Index(tile.matrix) * Columns + left + column) * Rows +
                   top,
               columns[column]);
}

} // namespace quipc::fp8

#endif // QUIPC_KERNELS_FP8OPERANDS_H
