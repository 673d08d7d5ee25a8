// What the provider passes to the kernels of `quip.recurrence`, and how they
// divide their workspace. NVRTC reads this too, so it includes nothing.

#ifndef QUIPC_KERNELS_RECURRENCEARGUMENTS_H
#define QUIPC_KERNELS_RECURRENCEARGUMENTS_H

namespace quipc::recurrence {

/// The most elements of a key or a value.
constexpr int largestHead = 512;

/// What a kernel is compiled for.
struct Form {
  int keySize, valueSize;
  /// Whether it has rates, and a decay for each element of a key.
  bool isDelta, decaysByKey;
  bool isBackward;
};

/// A tensor of [batch, tokens, heads, size], with its strides in elements.
struct Rows {
  const void *data;
  long long batch, token, head;
};

/// What is not `Rows` is dense.
struct Problem {
  Rows query, key, value, gradOutput;
  const void *decay, *rate;
  /// The backward pass's `output` is the value's gradient.
  void *output, *gradQuery, *gradKey, *gradDecay, *gradRate;
  void *workspace;
  int batches, length, heads, groups;
  /// For the plain kernel: how many heads it works on at once, and the tokens
  /// between the states that its backward pass keeps.
  int workers, span;
};

/// One head in one row of the batch.
struct Sequence {
  constexpr Sequence(const Problem &problem, long long number)
      : problem(problem), batch(number / problem.heads),
        head(number % problem.heads),
        group(head / (problem.heads / problem.groups)) {}

  template <typename T>
  constexpr const T *find(const Rows &rows, int token, long long own) const {
    return static_cast<const T *>(rows.data) + batch * rows.batch +
           token * rows.token + own * rows.head;
  }
  /// Which row of a dense tensor a token has.
  constexpr long long getRow(int token) const {
    return (batch * problem.length + token) * problem.heads + head;
  }

  const Problem &problem;
  long long batch, head, group;
};

namespace plain {

constexpr int blockThreads = 128;

/// The GPU's threads that share a head.
constexpr int countTeam(const Form &form) {
  return form.keySize * form.valueSize <= 64 ? 1 : blockThreads;
}

/// Those of one worker. The backward pass has one at the start of each span,
/// one for each token of a span, and the gradient's.
constexpr long long countStates(const Form &form, int length, int span) {
  return form.isBackward ? (length + span - 1) / span + span + 1 : 1;
}

} // namespace plain

namespace chunked {

/// A chunk has this many tokens. All matrices are cut into square panels of
/// that size, in 16 bits.
constexpr int panelSize = 64, panelBytes = 2 * panelSize * panelSize;
/// A warp has 16 rows of a panel.
constexpr int threads = 128;
/// A scan has as many again, which only load.
constexpr int scanThreads = 2 * threads;
constexpr int largestKey = 256;
/// Every supported GPU gives a block this much.
constexpr int mostSharedBytes = 99 * 1024;

/// For each token of a chunk.
struct alignas(16) Factors {
  /// What is left at the token of the state before the chunk, and what is left
  /// after the chunk of the token's update.
  float fromStart[panelSize], toEnd[panelSize];
  float rate[panelSize];
};

struct Layout {
  constexpr explicit Layout(const Form &form)
      : keyPanels((form.keySize + panelSize - 1) / panelSize),
        valuePanels((form.valueSize + panelSize - 1) / panelSize),
        statePanels(form.isBackward ? keyPanels * valuePanels : 0),
        errorPanels(form.isBackward && form.isDelta ? valuePanels : 0) {}

  int keyPanels, valuePanels, statePanels, errorPanels;

  // The workspace has a record for each chunk of each sequence. It starts with
  // a panel of two triangles, and these follow.
  int factors = panelBytes;
  int errors = factors + sizeof(Factors);
  int states = errors + errorPanels * panelBytes;
  int gradStates = states + statePanels * panelBytes;
  int recordBytes = gradStates + statePanels * panelBytes;

  // Shared memory. A scan's stage has queries, keys, values and the start of a
  // record.
  int stageBytes = (2 * keyPanels + 1) * panelBytes + errors;
  int stages = 2 * stageBytes <= mostSharedBytes ? 2 : 1;
  int scanBytes = stages * stageBytes;
  int prepareBytes = 3 * panelBytes;
  int gradientBytes = 7 * panelBytes;
};

} // namespace chunked

} // namespace quipc::recurrence

#endif // QUIPC_KERNELS_RECURRENCEARGUMENTS_H
