// The small kernels that run before and after attention's own.

#include "AttentionTiles.h"

namespace quipc::attention {
namespace {

union Vector {
  uint4 bits;
  Element elements[8];
};

Vector loadVector(const Heads &tensor, int batch, int row, int head,
                  int column) {
  return {*reinterpret_cast<const uint4 *>(
      rowOf<Element>(tensor, batch, row, head) + column)};
}

/// 64 rows of one head of a gradient. Blocks take those of the query, and if
/// there are sums for them, go on to those of the key and the value.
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
      perHead =
          divideUp(args.keys, joint::tileKeys) * joint::tileKeys / groupRows,
      heads = args.keyHeads;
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

void storeRowTerms(const Arguments &args, const Rows &rows) {
  constexpr int rowThreads = 8, rowsAtOnce = helperThreads / rowThreads,
                passes = tileQueries / rowsAtOnce;
  constexpr int panelsAtOnce = valueSize > panelColumns ? 2 : 1;
  int firstRow = threadIdx.x / rowThreads, place = threadIdx.x % rowThreads;
  float sums[passes] = {};
#pragma unroll 1
  for (int first = 0; first < valueSize; first += panelsAtOnce * panelColumns) {
    Vector outputs[passes][panelsAtOnce] = {},
           gradients[passes][panelsAtOnce] = {};
#pragma unroll
    for (int pass = 0; pass < passes; ++pass)
#pragma unroll
      for (int panel = 0; panel < panelsAtOnce; ++panel) {
        int query = rows.first + firstRow + pass * rowsAtOnce,
            column = first + panel * panelColumns + place * 8;
        if (query >= args.queries || column >= args.valueSize)
          continue;
        outputs[pass][panel] =
            loadVector(args.output, rows.batch, query, rows.head, column);
        gradients[pass][panel] =
            loadVector(args.gradOutput, rows.batch, query, rows.head, column);
      }
#pragma unroll
    for (int pass = 0; pass < passes; ++pass)
#pragma unroll
      for (int at = 0; at < 8 * panelsAtOnce; ++at)
        sums[pass] += widen(outputs[pass][at / 8].elements[at % 8]) *
                      widen(gradients[pass][at / 8].elements[at % 8]);
  }

  float *terms = termsOfTile(args, rows.tile);
  // The queries that fill up the last tile give their keys no weight.
  if (int query = rows.first + threadIdx.x; threadIdx.x < tileQueries)
    terms[placeOfTerm(threadIdx.x)] =
        query < args.queries
            ? args.stats[indexOfQuery(args, rows.batch, rows.head, query)] *
                  log2OfE
            : infinity();
#pragma unroll
  for (int pass = 0; pass < passes; ++pass) {
    for (int distance = 1; distance < rowThreads; distance *= 2)
      sums[pass] += __shfl_xor_sync(wholeWarp, sums[pass], distance);
    if (place == 0)
      terms[tileQueries + placeOfTerm(firstRow + pass * rowsAtOnce)] =
          sums[pass];
  }
}

void resetTickets(const Arguments &args) {
  if (args.tickets && blockIdx.x == 0 && threadIdx.x < 2)
    args.tickets[threadIdx.x] = 0;
}

} // namespace

extern "C" __global__ void __launch_bounds__(helperThreads)
    quipc_attention_reset(const __grid_constant__ Arguments args) {
  awaitProducers();
  resetTickets(args);
}

extern "C" __global__ void __launch_bounds__(helperThreads)
    quipc_attention_prepare(const __grid_constant__ Arguments args) {
  Rows rows(args, blockIdx.x);
  awaitProducers();
  resetTickets(args);
  if (rows.gradient == &args.gradQuery)
    storeRowTerms(args, rows);
  if (keySize <= joint::largestHead && args.querySums) {
#pragma unroll
    for (int index = 0; index < keySize / 8; ++index)
      *fourOf(rows.sums, index) = {};
  }
}

/// Rounds the joint kernel's sums.
extern "C" __global__ void __launch_bounds__(helperThreads)
    quipc_attention_finish(const __grid_constant__ Arguments args) {
  if constexpr (keySize <= joint::largestHead) {
    // The last sums are still in the cache.
    Rows rows(args, gridDim.x - 1 - blockIdx.x);
    awaitProducers();
    float sums[keySize / 2];
#pragma unroll
    for (int index = 0; index < keySize / 8; ++index)
      reinterpret_cast<float4 *>(sums)[index] =
          __ldcs(fourOf(rows.sums, index));
    bool isValue = rows.gradient == &args.gradValue;
    Target{
        *rows.gradient, rows.batch,
        rows.head,      rows.first + int(threadIdx.x) / warpThreads * warpRows,
        rows.length,    isValue ? args.valueSize : args.keySize}
        .store(sums, isValue ? 1 : args.scale);
  }
}

/// Adds the parts of the keys' and the values' gradients, a vector a thread.
extern "C" __global__ void __launch_bounds__(helperThreads)
    quipc_attention_join(const __grid_constant__ Arguments args) {
  long long number = 1LL * blockIdx.x * helperThreads + threadIdx.x;
  int vectors = (args.keySize + args.valueSize) / 8,
      column = number % vectors * 8, row = number / vectors;
  int head = row % args.keyHeads, key = row / args.keyHeads % args.keys,
      batch = row / args.keyHeads / args.keys;
  awaitProducers();
  if (batch >= args.batches)
    return;
  bool isValue = column >= args.keySize;
  column -= isValue ? args.keySize : 0;
  float sums[8] = {};
  for (int part = 0; part < args.parts; ++part) {
    Vector vector = loadVector(isValue ? args.valueParts : args.keyParts, batch,
                               key, head * args.parts + part, column);
#pragma unroll
    for (int at = 0; at < 8; ++at)
      sums[at] += widen(vector.elements[at]);
  }
  Fragment sum = narrow(sums);
  *reinterpret_cast<uint4 *>(
      rowOf<Element>(isValue ? args.gradValue : args.gradKey, batch, key,
                     head) +
      column) = {sum.pairs[0], sum.pairs[1], sum.pairs[2], sum.pairs[3]};
}

} // namespace quipc::attention
