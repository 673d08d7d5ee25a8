// Attention without tensor cores, for an artifact that was planned for another
// card than the one it meets. It needs no workspace, and sums in one order.

#include "PlainAttentionArguments.h"

using namespace quipc::plain_attention;

namespace {

constexpr int perLane = largestHead / lanes;

float minusInfinity() { return __uint_as_float(0xFF800000); }

float widen(unsigned short bits, bool isBf16) {
  if (isBf16)
    return __uint_as_float(unsigned{bits} << 16);
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

unsigned short narrow(float value, bool isBf16) {
  unsigned short bits;
  if (isBf16)
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  else
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

/// SplitMix64's output for a key and a counter.
unsigned long long randomBits(unsigned long long key,
                              unsigned long long counter) {
  unsigned long long bits = key + (counter + 1) * 0x9E3779B97F4A7C15;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
  return bits ^ (bits >> 31);
}

struct Place {
  long long batch, head, position;
};

/// The warp's row. Its batch may lie beyond the last.
Place findPlace(long long heads, long long length) {
  long long row = 1LL * blockIdx.x * rowsPerBlock + threadIdx.x / lanes;
  return {row / length / heads, row / length % heads, row % length};
}

/// This lane's part of a row.
struct Row {
  float values[perLane] = {};

  float dot(const Row &other) const {
    float sum = 0;
    for (int part = 0; part < perLane; ++part)
      sum += values[part] * other.values[part];
    for (int distance = lanes / 2; distance > 0; distance /= 2)
      sum += __shfl_xor_sync(~0U, sum, distance);
    return sum;
  }

  void add(float factor, const Row &other, float ownFactor = 1) {
    for (int part = 0; part < perLane; ++part)
      values[part] = ownFactor * values[part] + factor * other.values[part];
  }
};

struct Attention : Arguments {
  template <typename Visit>
  void forEachElement(const Heads &tensor, Place at, Visit visit) const {
    unsigned short *row = tensor.data + at.batch * tensor.batchStride +
                          at.position * tensor.rowStride +
                          at.head * tensor.headStride;
#pragma unroll
    for (int part = 0; part < perLane; ++part)
      if (int column = part * lanes + threadIdx.x % lanes; column < tensor.size)
        visit(part, row[column]);
  }

  Row load(const Heads &tensor, Place at) const {
    Row row;
    forEachElement(tensor, at, [&](int part, unsigned short bits) {
      row.values[part] = widen(bits, isBf16);
    });
    return row;
  }

  void store(const Heads &tensor, Place at, const Row &row,
             float factor) const {
    forEachElement(tensor, at, [&](int part, unsigned short &bits) {
      bits = narrow(row.values[part] * factor, isBf16);
    });
  }

  long long numberOf(Place query) const {
    return (query.batch * heads + query.head) * queries + query.position;
  }
  Place firstKeyOf(Place query) const {
    return {query.batch, query.head / (heads / keyHeads), 0};
  }
  long long countKeys(Place query) const {
    return causal ? min(query.position + 1, keys) : keys;
  }

  float score(Place query, Place key, float product) const {
    if (!bias)
      return scale * product;
    long long matrix =
        query.batch % biasBatches * biasHeads + query.head % biasHeads;
    return scale * product +
           widen(
               bias[(matrix * queries + query.position) * keys + key.position],
               isBf16);
  }

  /// What dropout multiplies a weight by.
  float kept(Place query, Place key) const {
    if (!seed)
      return 1;
    unsigned long long bits =
        randomBits(randomBits(*seed, 0), numberOf(query) * keys + key.position);
    return static_cast<float>(bits >> 40) < dropout * 0x1p24F
               ? 0
               : 1 / (1 - dropout);
  }

  /// What one query and one key give to each other's gradients.
  struct Pair {
    Row query, key, gradOutput;
    float weight, gradScore;
  };

  Pair meet(Place atQuery, Place atKey) const {
    Row q = load(query, atQuery), k = load(key, atKey),
        grad = load(gradOutput, atQuery);
    float weight =
              expf(score(atQuery, atKey, q.dot(k)) - stats[numberOf(atQuery)]),
          mask = kept(atQuery, atKey);
    float gradWeight = mask * grad.dot(load(value, atKey));
    return {q, k, grad, weight * mask,
            weight * (gradWeight - grad.dot(load(output, atQuery)))};
  }
};

} // namespace

extern "C" __global__ void quipc_plain_attention(const Attention call) {
  Place at = findPlace(call.heads, call.queries);
  if (at.batch >= call.batches)
    return;
  Row query = call.load(call.query, at), mixed;
  float largest = minusInfinity(), total = 0;
  for (Place key = call.firstKeyOf(at); key.position < call.countKeys(at);
       ++key.position) {
    float score = call.score(at, key, query.dot(call.load(call.key, key)));
    if (score == minusInfinity())
      continue;
    float next = fmaxf(largest, score), shrink = expf(largest - next),
          weight = expf(score - next);
    mixed.add(weight * call.kept(at, key), call.load(call.value, key), shrink);
    total = total * shrink + weight;
    largest = next;
  }
  call.store(call.output, at, mixed, 1 / total);
  if (threadIdx.x % lanes == 0)
    call.stats[call.numberOf(at)] = largest + logf(total);
}

extern "C" __global__ void quipc_plain_attention_queries(const Attention call) {
  Place at = findPlace(call.heads, call.queries);
  if (at.batch >= call.batches)
    return;
  Row gradient;
  for (Place key = call.firstKeyOf(at); key.position < call.countKeys(at);
       ++key.position) {
    Attention::Pair pair = call.meet(at, key);
    gradient.add(pair.gradScore, pair.key);
  }
  call.store(call.gradQuery, at, gradient, call.scale);
}

extern "C" __global__ void quipc_plain_attention_keys(const Attention call) {
  Place at = findPlace(call.keyHeads, call.keys);
  if (at.batch >= call.batches)
    return;
  Row gradKey, gradValue;
  long long group = call.heads / call.keyHeads;
  for (long long head = at.head * group; head < (at.head + 1) * group; ++head) {
    for (Place query{at.batch, head, call.causal ? at.position : 0};
         query.position < call.queries; ++query.position) {
      Attention::Pair pair = call.meet(query, at);
      gradKey.add(pair.gradScore, pair.query);
      gradValue.add(pair.weight, pair.gradOutput);
    }
  }
  call.store(call.gradKey, at, gradKey, call.scale);
  call.store(call.gradValue, at, gradValue, 1);
}
