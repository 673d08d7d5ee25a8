// The kernels that run before and after attention's backward pass.

#ifndef QUIPC_KERNELS_ATTENTIONENDS_H
#define QUIPC_KERNELS_ATTENTIONENDS_H

#include "AttentionTiles.h"

namespace quipc::hopper::attention {

union Vector {
  uint4 bits;
  Element elements[8];
};

inline Vector loadVector(const Element *elements) {
  return {*reinterpret_cast<const uint4 *>(elements)};
}

/// 64 rows of one head of a gradient. Blocks take those of the query, and with
/// several parts go on to those of the key and the value.
struct Rows {
  const Heads *gradient;
  WarpSums *sums;
  int tile, batch, head, first, length;

  Rows(const Arguments &args, int block) {
    int ofQuery = args.batches * args.heads * args.queryTiles;
    int perHead = args.queryTiles, heads = args.heads;
    float *tiles = args.querySums;
    gradient = &args.gradQuery, tile = block, length = args.queries;
    if (block >= ofQuery) {
      perHead = args.keyTiles * tileKeys / groupRows, heads = args.keyHeads;
      int ofKey = args.batches * heads * perHead;
      bool isKey = block - ofQuery < ofKey;
      tiles = isKey ? args.keySums : args.valueSums;
      gradient = isKey ? &args.gradKey : &args.gradValue;
      tile = (block - ofQuery) % ofKey, length = args.keys;
    }
    sums = sumsOf(tiles, tile);
    first = tile % perHead * groupRows;
    head = tile / perHead % heads, batch = tile / perHead / heads;
  }
};

inline void storeRowTerms(const Arguments &args, const Rows &rows) {
  constexpr int rowThreads = 8, rowsAtOnce = helperThreads / rowThreads,
                passes = tileQueries / rowsAtOnce;
  int firstRow = threadIdx.x / rowThreads, place = threadIdx.x % rowThreads;
  Vector outputs[passes][panels] = {}, gradients[passes][panels] = {};
#pragma unroll
  for (int pass = 0; pass < passes; ++pass)
#pragma unroll
    for (int panel = 0; panel < panels; ++panel) {
      int query = rows.first + firstRow + pass * rowsAtOnce,
          column = panel * panelColumns + place * 8;
      if (query >= args.queries || column >= args.size)
        continue;
      outputs[pass][panel] =
          loadVector(rowOf(args.output, rows.batch, query, rows.head) + column);
      gradients[pass][panel] = loadVector(
          rowOf(args.gradOutput, rows.batch, query, rows.head) + column);
    }

  float *terms = args.rowTerms + 2LL * tileQueries * rows.tile;
  if (int query = rows.first + threadIdx.x; threadIdx.x < tileQueries) {
    long long head = rows.batch * args.heads + rows.head;
    // The queries that fill up the last tile give their keys no weight.
    terms[placeOfTerm(threadIdx.x)] =
        query < args.queries ? args.stats[head * args.queries + query] * log2OfE
                             : infinity();
  }
#pragma unroll
  for (int pass = 0; pass < passes; ++pass) {
    float sum = 0;
#pragma unroll
    for (int at = 0; at < 8 * panels; ++at)
      sum += widen(outputs[pass][at / 8].elements[at % 8]) *
             widen(gradients[pass][at / 8].elements[at % 8]);
    for (int distance = 1; distance < rowThreads; distance *= 2)
      sum += __shfl_xor_sync(wholeWarp, sum, distance);
    if (place == 0)
      terms[tileQueries + placeOfTerm(firstRow + pass * rowsAtOnce)] = sum;
  }
}

extern "C" __global__ void __launch_bounds__(helperThreads)
    quipc_attention_prepare(const __grid_constant__ Arguments args) {
  Rows rows(args, blockIdx.x);
  awaitProducers();
  if (blockIdx.x == 0 && threadIdx.x == 0)
    *args.tickets = 0;
  if (rows.gradient == &args.gradQuery)
    storeRowTerms(args, rows);
#pragma unroll
  for (int index = 0; index < headSums / 4; ++index)
    *fourOf(rows.sums, index) = {};
}

/// A block for each tile of the bias.
extern "C" __global__ void __launch_bounds__(helperThreads)
    quipc_attention_survey(const __grid_constant__ Arguments args) {
  int firstQuery = blockIdx.x % args.queryTiles * tileQueries,
      firstKey = blockIdx.x / args.queryTiles % args.keyTiles * tileKeys,
      matrix = blockIdx.x / args.queryTiles / args.keyTiles;
  awaitProducers();
  if (args.causal && firstKey >= firstQuery + tileQueries)
    return;
  bool isVisible = false, isBiased = false;
  constexpr int rowThreads = tileKeys / 8;
  int key = firstKey + threadIdx.x % rowThreads * 8;
#pragma unroll
  for (int row = 0; row < tileQueries; row += helperThreads / rowThreads) {
    int query = firstQuery + row + threadIdx.x / rowThreads;
    int end = min(args.causal ? min(query + 1, args.keys) : args.keys, key + 8);
    if (query >= args.queries || key >= end)
      continue;
    const Element *bias = biasAt(args, matrix, query, key);
    Vector vector = args.keys % 8 == 0 ? loadVector(bias) : Vector{};
#pragma unroll
    for (int at = 0; at < 8; ++at)
      if (key + at < end) {
        float value =
            widen(args.keys % 8 == 0 ? vector.elements[at] : bias[at]);
        isVisible |= value != -infinity();
        isBiased |= value != 0;
      }
  }
  isVisible = __syncthreads_or(isVisible);
  isBiased = __syncthreads_or(isBiased);
  if (threadIdx.x == 0)
    args.tiles[blockIdx.x] = !isVisible ? Tile::Hidden
                             : isBiased ? Tile::Biased
                                        : Tile::Plain;
}

extern "C" __global__ void __launch_bounds__(helperThreads)
    quipc_attention_finish(const __grid_constant__ Arguments args) {
  // The last sums are still in the cache.
  Rows rows(args, gridDim.x - 1 - blockIdx.x);
  awaitProducers();
  float sums[headSums];
#pragma unroll
  for (int index = 0; index < headSums / 4; ++index)
    reinterpret_cast<float4 *>(sums)[index] = __ldcs(fourOf(rows.sums, index));
  storeRows(*rows.gradient, rows.batch, rows.first, rows.head, rows.length,
            args.size, sums, rows.gradient == &args.gradValue ? 1 : args.scale);
}

} // namespace quipc::hopper::attention

#endif // QUIPC_KERNELS_ATTENTIONENDS_H
