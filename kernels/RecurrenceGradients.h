// The gradients of queries, keys, decays and rates, from what both scans have
// saved, with a block for each chunk. docs/internals/recurrences.md has the
// formulas.

#ifndef QUIPC_KERNELS_RECURRENCEGRADIENTS_H
#define QUIPC_KERNELS_RECURRENCEGRADIENTS_H

#include "RecurrencePanels.h"

namespace quipc::recurrence::chunked {

/// In shared memory: the parts of the gradients of decays and rates. Each is a
/// sum over the paths from an update, or the state before the chunk, to a read,
/// or the state after it. Those of updates are without the rate.
struct Paths {
  static constexpr int warps = threads / warpThreads;

  /// Those that end at each token, and come from before it.
  float arriving[panelSize];
  /// Those from each token: to its own output, to each warp's later tokens, and
  /// out of the chunk.
  float staying[panelSize], leaving[warps][panelSize], lasting[panelSize];
  /// Each warp's share of those that cross the whole chunk.
  float crossing[warps];
};

/// Over the lanes that differ in the bits from `First` up to `End`.
template <int First, int End>
float addLanes(float value) {
#pragma unroll
  for (int distance = First; distance < End; distance *= 2)
    value += __shfl_xor_sync(wholeWarp, value, distance);
  return value;
}

/// A sum for both of this lane's rows.
struct RowSums {
  void addProducts(const Strip &lhs, const Strip &rhs) {
    Strip::forEach([&](int block, int index) {
      at[index / 2 % 2] += lhs.at[block][index] * rhs.at[block][index];
    });
  }
  void store(float *rows) const {
#pragma unroll
    for (int half = 0; half < 2; ++half)
      if (float sum = addLanes<1, 4>(at[half]); lane() % 4 == 0)
        rows[warpTop() + Strip::getRow(2 * half)] = sum;
  }

  float at[2] = {};
};

template <const Form &form>
class Gradients {
public:
  Gradients(const Problem &problem, Decays &decays, Paths &paths)
      : problem(problem), chunk(Chunk<form>::getOwn(problem)), decays(decays),
        paths(paths) {}

  void run() {
    decays.compute(chunk);
    weighPairs();
#pragma unroll 1
    for (int panel = 0; panel < layout.keyPanels; ++panel)
      finishKeys(panel);
    arriving.store(paths.arriving);
    lasting.store(paths.lasting);
    paths.crossing[threadIdx.x / warpThreads] =
        addLanes<1, warpThreads>(crossing.at[0] + crossing.at[1]);
    __syncthreads();
    finishScalars();
  }

private:
  static constexpr Layout layout{form};
  /// Saved errors are transposed. Without the delta rule, they are the values.
  static constexpr Along errorRows = form.isDelta ? Width : Depth;

  void fillValues(int panel) const {
    chunk.fillValues(gradOutputs, problem.gradOutput, panel);
    if (!form.isDelta)
      return chunk.fillValues(errors, problem.value, panel);
    long long token = problem.heads * 1LL * form.valueSize;
    chunk.fillValues(
        gradValues,
        {problem.output, problem.length * token, token, form.valueSize}, panel);
    errors.fill(chunk.record + layout.errors + panel * panelBytes);
  }

  /// Gives the gradients of the products of queries and keys with keys.
  void weighPairs() {
    Strip gradByQuery, gradByKey, byQuery, byKey;
#pragma unroll 1
    for (int panel = 0; panel < layout.valuePanels; ++panel) {
      fillValues(panel);
      awaitCopies();
      __syncthreads();
      addProduct<errorRows>(gradByQuery, gradOutputs.readStrip<Depth>(),
                            errors);
      if (form.isDelta)
        addProduct<errorRows>(gradByKey, gradValues.readStrip<Depth>(), errors);
      __syncthreads();
    }
    chunk.compareKeys(gradOutputs, byQuery, byKey);

    float leaving[blocksAcross][4] = {};
    Strip::forEach([&](int block, int index) {
      int late = warpTop() + Strip::getRow(index),
          early = Strip::getColumn(block, index);
      float left = decays.between(late, early), rate = decays.rate[early];
      float &ofQuery = gradByQuery.at[block][index],
            &ofKey = gradByKey.at[block][index];
      ofQuery *= left;
      ofKey *= late == early ? 0 : -left;
      float path = ofQuery * byQuery.at[block][index];
      if (form.isDelta)
        path += ofKey * byKey.at[block][index];
      // Its own output is most of a token's sum, but no decay comes between.
      if (late == early) {
        paths.staying[late] = path;
        path = 0;
      }
      leaving[block][index / 4 * 2 + index % 2] += path;
      arriving.at[index / 2 % 2] += path * rate;
      ofQuery *= rate;
      ofKey *= rate;
    });
    Strip::forEach([&](int block, int index) {
      if (index / 2 % 2 == 0)
        if (float sum = addLanes<4, warpThreads>(
                leaving[block][index / 4 * 2 + index % 2]);
            lane() < 4)
          paths.leaving[threadIdx.x / warpThreads]
                       [Strip::getColumn(block, index)] = sum;
    });
    queryPairs.write(gradByQuery);
    if (form.isDelta)
      keyPairs.write(gradByKey);
  }

  /// One panel of the gradients of queries and keys.
  void finishKeys(int keyPanel) {
    Strip gradQuery, gradKey, gradWritten;
#pragma unroll 1
    for (int panel = 0; panel < layout.valuePanels; ++panel) {
      int offset = (panel * layout.keyPanels + keyPanel) * panelBytes;
      fillValues(panel);
      state.fill(chunk.record + layout.states + offset);
      gradState.fill(chunk.record + layout.gradStates + offset);
      awaitCopies();
      __syncthreads();
      addProduct<Width>(gradQuery, gradOutputs.readStrip<Depth>(), state);
      if (form.isDelta)
        addProduct<Width>(gradKey, gradValues.readStrip<Depth>(), state);
      addProduct<Width>(gradWritten, errors.readStrip<errorRows>(), gradState);
      crossing.addProducts(state.readStrip<Depth>().toStrip(),
                           gradState.readStrip<Depth>().toStrip());
      __syncthreads();
    }

    Panel queries = gradOutputs, keys = gradValues;
    chunk.fillKeys(queries, problem.query, keyPanel);
    chunk.fillKeys(keys, problem.key, keyPanel);
    gradQuery.scaleRows(decays.fromStart);
    gradKey.scale(-1);
    gradKey.scaleRows(decays.fromStart);
    gradWritten.scaleRows(decays.toEnd);
    awaitCopies();
    __syncthreads();
    arriving.addProducts(gradQuery, queries.readStrip<Depth>().toStrip());
    Strip ownKeys = keys.readStrip<Depth>().toStrip();
    lasting.addProducts(gradWritten, ownKeys);
    if (form.isDelta) {
      arriving.addProducts(gradKey, ownKeys);
      gradWritten.scaleRows(decays.rate);
      Strip::forEach([&](int block, int index) {
        gradWritten.at[block][index] += gradKey.at[block][index];
      });
      addProduct<Width>(gradWritten, keyPairs.readStrip<Depth>(), keys);
      addProduct<Width>(gradWritten, keyPairs.readStrip<Width>(), keys);
    }
    addProduct<Width>(gradWritten, queryPairs.readStrip<Width>(), queries);
    addProduct<Width>(gradQuery, queryPairs.readStrip<Depth>(), keys);
    store(problem.gradQuery, keyPanel, gradQuery, state);
    store(problem.gradKey, keyPanel, gradWritten, gradState);
    __syncthreads();
  }

  void store(void *result, int number, const Fragments &gradient,
             Panel spare) const {
    spare.write(gradient);
    chunk.template store<form.keySize, panelSize>(result, number, spare,
                                                  warpTop(), 0);
  }

  /// A decay's gradient is the sum of the paths that pass it.
  void finishScalars() {
    int token = threadIdx.x;
    long long row = chunk.getRow(chunk.first + token);
    if (token < panelSize) {
      float leaving = 0;
      for (auto &part : paths.leaving)
        leaving += part[token];
      if (form.isDelta && token < chunk.tokens)
        static_cast<float *>(problem.gradRate)[row] =
            paths.staying[token] + leaving + paths.lasting[token];
      paths.arriving[token] -= leaving * decays.rate[token];
      paths.lasting[token] *= decays.rate[token];
    }
    __syncthreads();
    if (token >= chunk.tokens)
      return;
    float sum = 0;
    for (float part : paths.crossing)
      sum += part * decays.fromStart[panelSize - 1];
#pragma unroll 16
    for (int other = 0; other < panelSize; ++other)
      sum += other < token ? paths.lasting[other] : paths.arriving[other];
    static_cast<float *>(problem.gradDecay)[row] =
        decays.starts[token] == token ? 0 : sum;
  }

  const Problem &problem;
  Chunk<form> chunk;
  Decays &decays;
  Paths &paths;
  Panel gradOutputs = getFirstPanel(), gradValues = gradOutputs + 1,
        errors = gradOutputs + 2, state = gradOutputs + 3,
        gradState = gradOutputs + 4, queryPairs = gradOutputs + 5,
        keyPairs = gradOutputs + 6;
  RowSums arriving, lasting, crossing;
};

template <const Form &form>
void differentiate(const Problem &problem) {
  __shared__ Decays decays;
  __shared__ Paths paths;
  Gradients<form>(problem, decays, paths).run();
}

} // namespace quipc::recurrence::chunked

#endif // QUIPC_KERNELS_RECURRENCEGRADIENTS_H
