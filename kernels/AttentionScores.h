// What a warp does with a tile of scores between the products. Its rows are
// queries, or with `ByKey` keys. wgmma and mma.sync lay out their sums alike,
// so this serves both.

#ifndef QUIPC_KERNELS_ATTENTIONSCORES_H
#define QUIPC_KERNELS_ATTENTIONSCORES_H

#include "AttentionTiles.h"

namespace quipc::attention {

/// A tile lies within the runs of all its rows, or it needs to look at them,
/// or it also reaches into a rest and so needs the whole mask.
enum class Mode { Open, Cut, Masked };

inline int leastInWarp(int number) {
  asm volatile("redux.sync.min.s32 %0, %0, 0xFFFFFFFF;" : "+r"(number));
  return number;
}
inline int mostInWarp(int number) {
  asm volatile("redux.sync.max.s32 %0, %0, 0xFFFFFFFF;" : "+r"(number));
  return number;
}

/// The tiles of `Columns` in which some rows may see anything: a stretch, and
/// maybe a second after a gap.
template <int Columns>
struct Walk {
  int steps, first, stepsToGap, gap;
  /// What all runs cover, and what covers all rests.
  Span summary;

  /// By a whole warp.
  template <bool ByKey, int Rows>
  static Walk survey(const Arguments &args, Owned<ByKey, Rows> owned) {
    constexpr int none = 1 << 30;
    Span summary = {0, none, none, 0};
    int runFirst = none, runEnd = 0;
#pragma unroll 1
    for (int row = lane(); row < Rows; row += warpThreads) {
      Span span = spanOf<ByKey>(args, owned.batch, owned.first + row);
      summary.first = max(summary.first, span.first),
      summary.end = min(summary.end, span.end);
      if (span.first < span.end)
        runFirst = min(runFirst, span.first), runEnd = max(runEnd, span.end);
      if (QUIPC_SPANS && span.restFirst < span.restEnd)
        summary.restFirst = min(summary.restFirst, span.restFirst),
        summary.restEnd = max(summary.restEnd, span.restEnd);
    }
    summary = {mostInWarp(summary.first), leastInWarp(summary.end),
               leastInWarp(summary.restFirst), mostInWarp(summary.restEnd)};
    // The terms of queries lie in whole tiles.
    constexpr int alignment = ByKey ? Columns : 1;
    runFirst = leastInWarp(runFirst) / alignment * alignment,
    runEnd = mostInWarp(runEnd);
    int first = min(runFirst, summary.restFirst / alignment * alignment);
    int stepsToGap = divideUp(max(summary.restEnd - first, 0), Columns);
    int gap = runEnd > 0 ? max(runFirst - first - stepsToGap * Columns, 0) : 0;
    return {max(divideUp(max(runEnd - first - gap, 0), Columns), stepsToGap),
            first, stepsToGap, gap, summary};
  }

  int columnOf(int step) const {
    return first + step * Columns +
           (QUIPC_SPANS && step >= stepsToGap ? gap : 0);
  }

  Mode modeOf(int column) const {
    if (QUIPC_SPANS && column < summary.restEnd &&
        column + Columns > summary.restFirst)
      return Mode::Masked;
    return column >= summary.first && column + Columns <= summary.end
               ? Mode::Open
               : Mode::Cut;
  }
};

/// A thread's scores in a tile.
template <bool ByKey>
class Patch {
public:
  /// `head` is the queries', and `firstRow` the warp's.
  Patch(const Arguments &args, int batch, int head, int firstRow,
        int firstColumn, Mode mode)
      : args(args), dropout(args, batch, head), batch(batch), head(head),
        row(firstRow + lane() / 4), firstColumn(firstColumn), mode(mode) {}

  /// Calls `body` with a function that gives the `at`th change, and with the
  /// factor from its score to an exponent of 2.
  template <int Count, typename Body>
  void change(const float (&products)[Count], Body body) {
    float factor = QUIPC_CHANGES ? log2OfE : args.scale * log2OfE;
    if (mode != Mode::Open) {
      bool isOpen = true;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Span span = spanOf<ByKey>(args, batch, row + 8 * half);
        isOpen &=
            span.first <= firstColumn && firstColumn + 2 * Count <= span.end;
        spans[half] = {span.first - column(), span.end - column(),
                       span.restFirst - column(), span.restEnd - column()};
      }
      if (QUIPC_SPANS && mode == Mode::Masked)
        return changeWithMask(products, body);
      if (!__all_sync(wholeWarp, isOpen))
        return body(
            [&](int at) {
              return changeOne<Mode::Cut>(at, halfOf(at), products[at]);
            },
            factor);
    }
    body(
        [&](int at) {
          return changeOne<Mode::Open>(at, halfOf(at), products[at]);
        },
        factor);
  }

  float drop(int at, float number) const {
    return dropout.apply(placeOf(at), number);
  }

  Place placeOf(int at) const {
    int ownRow = row + 8 * halfOf(at), ownColumn = column() + offsetOf(at);
    return {batch, head, ByKey ? ownColumn : ownRow,
            ByKey ? ownRow : ownColumn};
  }

  static constexpr int halfOf(int at) { return at / 2 % 2; }

private:
  template <Mode Known>
  Change changeOne(int at, int half, float product) const {
    Change changed = {product, 1};
    if constexpr (QUIPC_CHANGES || Known == Mode::Masked) {
      Place place = placeOf(at);
      if (Known != Mode::Open)
        place.query = min(place.query, args.queries - 1),
        place.key = min(place.key, args.keys - 1);
      changed =
          changeScore(args, place, product * args.scale, Known != Mode::Masked);
    }
    if constexpr (Known != Mode::Open) {
      const Span &span = spans[half];
      int offset = offsetOf(at);
      bool mayBeVisible = (offset >= span.first && offset < span.end) ||
                          (Known == Mode::Masked && offset >= span.restFirst &&
                           offset < span.restEnd);
      changed.score = mayBeVisible ? changed.score : -infinity();
    }
    return changed;
  }

  /// A loop over local memory. Few tiles come here, and unrolled it would take
  /// registers from all.
  template <int Count, typename Body>
  void changeWithMask(const float (&products)[Count], Body body) const {
    alignas(16) float scores[Count], slopes[Count];
#pragma unroll
    for (int at = 0; at < Count; ++at)
      scores[at] = products[at];
#pragma unroll 1
    for (unsigned step = 0; step < Count / 8; ++step)
#pragma unroll
      for (int index = 0; index < 8; ++index) {
        int at = 8 * step + index;
        Change changed = changeOne<Mode::Masked>(at, halfOf(index), scores[at]);
        scores[at] = changed.score, slopes[at] = changed.slope;
      }
    body([&](int at) { return Change{scores[at], slopes[at]}; }, log2OfE);
  }

  /// From the thread's first column.
  static constexpr int offsetOf(int at) { return at / 4 * 8 + at % 2; }
  int column() const { return firstColumn + lane() % 4 * 2; }

  const Arguments &args;
  Dropout dropout;
  int batch, head, row, firstColumn;
  Mode mode;
  /// Relative to `column`.
  Span spans[2];
};

inline float powerOfTwo(float exponent) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

template <int Steps>
void narrowAll(Fragment (&fragments)[Steps], const float (&sums)[8 * Steps]) {
#pragma unroll
  for (int step = 0; step < Steps; ++step)
    fragments[step] = narrow(sums + 8 * step);
}

/// The forward pass's running maximum and sum, for a thread's two queries.
class Softmax {
public:
  /// Turns products into weights, relative to the maximum so far.
  template <int Count>
  void weigh(Patch<false> patch, float (&scores)[Count]) {
    float factor;
    patch.change(scores, [&](auto changeAt, float ownFactor) {
      factor = ownFactor;
#pragma unroll
      for (int at = 0; at < Count; ++at)
        scores[at] = changeAt(at).score;
    });
    float most[2] = {scores[0], scores[2]}, base[2];
#pragma unroll
    for (int at = 1; at < Count; ++at)
      most[patch.halfOf(at)] = fmaxf(most[patch.halfOf(at)], scores[at]);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      for (int distance = 1; distance <= 2; distance *= 2)
        most[half] =
            fmaxf(most[half], __shfl_xor_sync(wholeWarp, most[half], distance));
      base[half] = raise(half, most[half] * factor);
    }
#pragma unroll
    for (int at = 0; at < Count; ++at) {
      float weight = powerOfTwo(scores[at] * factor - base[patch.halfOf(at)]);
      totals[patch.halfOf(at)] += weight;
      scores[at] = patch.drop(at, weight);
    }
  }

  /// Makes the sums of earlier tiles relative to the same maximum.
  template <int Count>
  void rescale(float (&output)[Count]) const {
#pragma unroll
    for (int at = 0; at < Count; ++at)
      output[at] *= shrinkage[Patch<false>::halfOf(at)];
  }

  /// Stores the output, and with its first columns the stats.
  template <int Count>
  void finish(const Arguments &args, const Target &target,
              const float (&output)[Count]) {
    float factors[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      for (int distance = 1; distance <= 2; distance *= 2)
        totals[half] += __shfl_xor_sync(wholeWarp, totals[half], distance);
      int query = target.firstRow + lane() / 4 + 8 * half;
      long long index = indexOfQuery(args, target.batch, target.head, query);
      shrinkage[half] = 1;
      if (args.sink && query < args.queries) {
        float sink = args.sink[index] * log2OfE, base = raise(half, sink);
        totals[half] += powerOfTwo(sink - base);
      }
      bool isBlind = totals[half] == 0;
      factors[half] = isBlind ? args.blindOutput
                              : __fdividef(shrinkage[half], totals[half]);
      if (query < args.queries && lane() % 4 == 0 && target.firstColumn == 0)
        args.stats[index] =
            isBlind ? infinity()
                    : (highest[half] + __log2f(totals[half])) * (1 / log2OfE);
    }
    target.store(output, factors[0], factors[1]);
  }

private:
  /// Takes in another exponent, and gives what to subtract from all.
  float raise(int half, float exponent) {
    float raised = fmaxf(highest[half], exponent),
          base = raised == -infinity() ? 0 : raised;
    shrinkage[half] = powerOfTwo(highest[half] - base);
    totals[half] *= shrinkage[half];
    highest[half] = raised;
    return base;
  }

  float highest[2] = {-infinity(), -infinity()}, totals[2] = {}, shrinkage[2];
};

/// One number for each query, in the order of a fragment's 8 sums.
struct Eight {
  float each[8];
};

/// Where queries are rows: `which` of their two terms.
struct RowTerms {
  float halves[2];

  RowTerms(const Arguments &args, int batch, int head, int firstRow,
           int which) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      int query = min(firstRow + lane() / 4 + 8 * half, args.queries - 1);
      halves[half] = termsOfTile(
          args,
          tileOfQuery(
              args, batch, head,
              query))[which * tileQueries + placeOfTerm(query % tileQueries)];
    }
  }
  Eight at(int) const {
    auto [upper, lower] = halves;
    return {upper, upper, lower, lower, upper, upper, lower, lower};
  }
};

/// Where they are columns.
struct ColumnTerms {
  const float4 *fours;

  Eight at(int step) const {
    auto [x, y, z, w] = fours[4 * step + lane() % 4];
    return {x, y, x, y, z, w, z, w};
  }
};

/// The backward pass's first half. It gives the weights after dropout, and
/// leaves in `scores` those before it, times the change's slope.
template <bool ByKey, typename Terms, int Steps>
void reweigh(Patch<ByKey> patch, const Terms &stats, float (&scores)[8 * Steps],
             Fragment (&weights)[Steps]) {
  patch.change(scores, [&](auto changeAt, float factor) {
#pragma unroll
    for (int step = 0; step < Steps; ++step) {
      Eight stat = stats.at(step), kept;
#pragma unroll
      for (int index = 0; index < 8; ++index) {
        int at = 8 * step + index;
        Change changed = changeAt(at);
        float weight = powerOfTwo(changed.score * factor - stat.each[index]);
        kept.each[index] = patch.drop(at, weight);
        scores[at] = weight * changed.slope;
      }
      weights[step] = narrow(kept.each);
    }
  });
}

/// Its second half turns the weights' gradients into the scores'.
template <bool ByKey, typename Terms, int Count>
void differentiate(const Patch<ByKey> &patch, const Terms &means,
                   const float (&reweighed)[Count], float (&gradients)[Count]) {
#pragma unroll
  for (int step = 0; step < Count / 8; ++step) {
    Eight mean = means.at(step);
#pragma unroll
    for (int at = 8 * step; at < 8 * step + 8; ++at)
      gradients[at] =
          (patch.drop(at, gradients[at]) - mean.each[at % 8]) * reweighed[at];
  }
}

} // namespace quipc::attention

#endif // QUIPC_KERNELS_ATTENTIONSCORES_H
