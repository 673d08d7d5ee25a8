// Attention's passes as plain loops, with a block for each query or key. They
// follow the spans as the GPU's kernels do, so the CPU's tests check those too.

#ifndef QUIPC_KERNELS_ATTENTIONONCPU_H
#define QUIPC_KERNELS_ATTENTIONONCPU_H

#include "AttentionRules.h"

namespace quipc::attention {

#if QUIPC_BF16
using Element = bf16;
#else
using Element = f16;
#endif

struct Row {
  float values[keySize > valueSize ? keySize : valueSize] = {};

  void add(float factor, const Element *other, int size) {
#pragma omp simd
    for (int at = 0; at < size; ++at)
      values[at] += factor * unpack(other[at]);
  }
  void store(Element *target, int size, float factor) const {
    for (int at = 0; at < size; ++at)
      pack(target[at],
           QUIPC_BF16 ? roundToBf16(values[at] * factor) : values[at] * factor);
  }
};

inline float dot(const Element *lhs, const Element *rhs, int size) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int at = 0; at < size; ++at)
    sum += unpack(lhs[at]) * unpack(rhs[at]);
  return sum;
}

/// A query and a key.
struct Pairing {
  const Arguments &args;
  Place at;
  Change changed = {};

  Element *ofQuery(const Heads &tensor) const {
    return rowOf<Element>(tensor, at.batch, at.query, at.head);
  }
  Element *ofKey(const Heads &tensor) const {
    return rowOf<Element>(tensor, at.batch, at.key, keyHeadOf(args, at.head));
  }
  long long index() const {
    return indexOfQuery(args, at.batch, at.head, at.query);
  }
  float drop(float number) const {
    return Dropout(args, at.batch, at.head).apply(at, number);
  }
  float getWeight() const {
    return math::exp(changed.score - args.stats[index()]);
  }
  float getMean() const {
    return dot(ofQuery(args.output), ofQuery(args.gradOutput), args.valueSize);
  }
  float getGradient(float mean) const {
    float gradWeight =
        drop(dot(ofQuery(args.gradOutput), ofKey(args.value), args.valueSize));
    return (gradWeight - mean) * getWeight() * changed.slope;
  }

  /// Calls `visit` with each query that may see this key, or else the reverse.
  template <bool OfKey, typename Visit>
  void forEachPartner(Visit visit) {
    Span span = spanOf<OfKey>(args, at.batch, OfKey ? at.key : at.query);
    auto meet = [&](int partner, bool isInRun) {
      (OfKey ? at.query : at.key) = partner;
      changed = changeScore(
          args, at,
          dot(ofQuery(args.query), ofKey(args.key), args.keySize) * args.scale,
          isInRun);
      if (changed.score != -infinity())
        visit();
    };
    for (int partner = span.first; partner < span.end; ++partner)
      meet(partner, true);
    for (int partner = span.restFirst; partner < span.restEnd; ++partner)
      if (partner < span.first || partner >= span.end)
        meet(partner, false);
  }
};

inline void runForward(const Arguments &args, Pairing pair) {
  float sink = args.sink ? args.sink[pair.index()] : -infinity(),
        highest = sink;
  pair.forEachPartner<false>(
      [&] { highest = Max::of(highest, pair.changed.score); });
  Row output;
  float total = math::exp(sink - highest);
  pair.forEachPartner<false>([&] {
    float weight = math::exp(pair.changed.score - highest);
    total += weight;
    output.add(pair.drop(weight), pair.ofKey(args.value), args.valueSize);
  });
  bool isBlind = highest == -infinity();
  output.store(pair.ofQuery(args.output), args.valueSize,
               isBlind ? args.blindOutput : 1 / total);
  args.stats[pair.index()] = isBlind ? infinity() : highest + math::log(total);
}

/// Leaves the mean in the workspace, for the keys.
inline void sumQuery(const Arguments &args, Pairing pair) {
  Row gradient;
  float mean = args.rowTerms[pair.index()] = pair.getMean();
  pair.forEachPartner<false>([&] {
    gradient.add(pair.getGradient(mean), pair.ofKey(args.key), args.keySize);
  });
  gradient.store(pair.ofQuery(args.gradQuery), args.keySize, args.scale);
}

inline void sumKey(const Arguments &args, int batch, int keyHead, int key) {
  Row gradKey, gradValue;
  int group = args.heads / args.keyHeads;
  for (int head = keyHead * group; head < (keyHead + 1) * group; ++head) {
    Pairing pair{args, {batch, head, 0, key}};
    pair.forEachPartner<true>([&] {
      gradKey.add(pair.getGradient(args.rowTerms[pair.index()]),
                  pair.ofQuery(args.query), args.keySize);
      gradValue.add(pair.drop(pair.getWeight()), pair.ofQuery(args.gradOutput),
                    args.valueSize);
    });
  }
  gradKey.store(rowOf<Element>(args.gradKey, batch, key, keyHead), args.keySize,
                args.scale);
  gradValue.store(rowOf<Element>(args.gradValue, batch, key, keyHead),
                  args.valueSize, 1);
}

inline void sumTerm(const Arguments &args, int part, int head, int query) {
  float *sums =
      args.gradTerm + indexOfQuery(args, part, head, query) * args.keys;
  __builtin_memset(sums, 0, args.keys * sizeof(float));
  int batches = args.batches / args.termParts;
  for (int batch = part * batches; batch < (part + 1) * batches; ++batch) {
    Pairing pair{args, {batch, head, query, 0}};
    float mean = pair.getMean();
    pair.forEachPartner<false>(
        [&] { sums[pair.at.key] += pair.getGradient(mean); });
  }
}

template <Pass Known>
void runBlocks(void *const *operands, long first, long end) {
  Arguments args;
  __builtin_memcpy(&args, operands[0], sizeof(args));
  int rows = Known == Pass::Keys ? args.keys : args.queries,
      heads = Known == Pass::Keys ? args.keyHeads : args.heads;
  for (long block = first; block < end; ++block) {
    int row = block % rows, head = block / rows % heads,
        batch = block / rows / heads;
    if constexpr (Known == Pass::Forward)
      runForward(args, {args, {batch, head, row, 0}});
    else if constexpr (Known == Pass::Queries)
      sumQuery(args, {args, {batch, head, row, 0}});
    else if constexpr (Known == Pass::Keys)
      sumKey(args, batch, head, row);
    else
      sumTerm(args, batch, head, row);
  }
}

extern "C" void QUIPC_ENTRY(void *const *operands, long first, long end) {
  runBlocks<pass>(operands, first, end);
}

} // namespace quipc::attention

#endif // QUIPC_KERNELS_ATTENTIONONCPU_H
