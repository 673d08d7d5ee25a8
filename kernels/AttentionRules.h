// What happens to one score, on the GPU and on the CPU. The provider defines:
//
// - QUIPC_BF16 chooses between the two 16-bit types.
// - QUIPC_PASS is the `Pass`, and QUIPC_ENTRY the kernel's name.
// - QUIPC_ROWS are those that a job owns.
// - QUIPC_KEY_SIZE and QUIPC_VALUE_SIZE are rounded up to whole panels.
// - QUIPC_SPANS and QUIPC_DROPOUT say whether there are any.
// - QUIPC_CHANGE is the statements of `changeScore`.
// - QUIPC_CHANGES says whether even the scores in a run are changed.

#ifndef QUIPC_KERNELS_ATTENTIONRULES_H
#define QUIPC_KERNELS_ATTENTIONRULES_H

#include "AttentionArguments.h"
#include "Scalars.h"

namespace quipc::attention {

constexpr Pass pass = Pass::QUIPC_PASS;
constexpr int keySize = QUIPC_KEY_SIZE, valueSize = QUIPC_VALUE_SIZE;

QUIP_FUNCTION float infinity() { return floatOfBits(0x7F800000); }

struct Place {
  int batch, head, query, key;
};

struct Change {
  float score, slope;
};

template <typename Item, bool HasQueries, bool HasKeys>
QUIP_FUNCTION auto loadTerm(const Arguments &args, int number, Place at) {
  const Term &term = args.terms[number];
  const Item *row = static_cast<const Item *>(term.data) +
                    at.batch * term.batchStride + at.head * term.headStride +
                    (HasQueries ? at.query : 0LL) * (HasKeys ? args.keys : 1);
  return unpack(row[HasKeys ? at.key : 0]);
}

#ifdef __CUDA_ARCH__
namespace math {
using namespace ::math;
/// Its relative error of 2^-11 is less than a 16-bit score's rounding.
QUIP_FUNCTION float tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}
QUIP_FUNCTION double tanh(double x) { return ::math::tanh(x); }
} // namespace math
#endif

QUIP_FUNCTION Change changeScore(const Arguments &args, Place at, float score,
                                 bool isInRun) {
  Change change = {score, 1};
  QUIPC_CHANGE
  return change;
}

/// Of a key or else a query. Those beyond the end see nothing.
template <bool OfKey>
QUIP_FUNCTION Span spanOf(const Arguments &args, int batch, int row) {
  if (row >= (OfKey ? args.keys : args.queries))
    return {};
  if (QUIPC_SPANS)
    return args.spans[1LL * batch * args.spansPerBatch +
                      (OfKey ? args.queries : 0) + row];
  int first = OfKey ? row - args.highest : row + args.lowest,
      last = OfKey ? row - args.lowest : row + args.highest;
  return {Max::of(first, 0),
          Min::of(last + 1, OfKey ? args.queries : args.keys), 0, 0};
}

/// One head's mask. Each pass draws it anew from a weight's place.
class Dropout {
public:
  QUIP_FUNCTION Dropout(const Arguments &args, int batch, int head)
      : args(args) {
    if (!QUIPC_DROPOUT)
      return;
    // SplitMix64.
    key = *args.seed +
          (1ULL * batch * args.heads + head + 1) * 0x9E3779B97F4A7C15;
    key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9;
    key = (key ^ key >> 27) * 0x94D049BB133111EB;
    key ^= key >> 31;
  }

  QUIP_FUNCTION float apply(Place at, float number) const {
    if (!QUIPC_DROPOUT)
      return number;
    // A keyed hash with the constants of Wellons's lowbias32.
    u32 bits = u32(at.query) * args.keys + at.key + u32(key);
    bits = (bits ^ bits >> 16) * 0x7FEB352D;
    bits = (bits ^ bits >> 15 ^ u32(key >> 32)) * 0x846CA68B;
    return bits >= args.dropThreshold ? number * args.keepScale : 0;
  }

private:
  const Arguments &args;
  u64 key = 0;
};

template <typename Item>
QUIP_FUNCTION Item *rowOf(const Heads &tensor, int batch, int row, int head) {
  return static_cast<Item *>(tensor.data) + batch * tensor.batchStride +
         row * tensor.rowStride + head * tensor.headStride;
}

/// Among the stats and the sinks.
QUIP_FUNCTION long long indexOfQuery(const Arguments &args, int batch, int head,
                                     int query) {
  return (1LL * batch * args.heads + head) * args.queries + query;
}

QUIP_FUNCTION int keyHeadOf(const Arguments &args, int head) {
  return head / (args.heads / args.keyHeads);
}

} // namespace quipc::attention

#endif // QUIPC_KERNELS_ATTENTIONRULES_H
