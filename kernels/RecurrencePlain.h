// A recurrence of any type and size, token by token, on the CPU or a GPU. The
// prelude and RecurrenceArguments.h come first.

namespace quipc::recurrence::plain {

template <typename T>
QUIP_FUNCTION void store(T &place, decltype(unpack(T())) number) {
  pack(place, number);
}
template <>
QUIP_FUNCTION void store(bf16 &place, float number) {
  pack(place, roundToBf16(number));
}

/// What the members of a team tell each other.
template <const Form &form, typename Real>
struct Notes {
  Real query[form.keySize], key[form.keySize], kept[form.keySize],
      gradDecay[form.keySize];
  Real update[form.valueSize], gradOutput[form.valueSize],
      gradRecalled[form.valueSize], gradRate[form.valueSize];
};

/// `Team` threads that work on one sequence after another.
template <const Form &form, typename Element, int Team>
class Worker {
public:
  using Real = decltype(unpack(Element()));

  Worker(const Problem &problem, long long number, int member,
         Notes<form, Real> &notes)
      : problem(problem), number(number), member(member), notes(notes),
        states(static_cast<Real *>(problem.workspace) +
               number * countStates(form, problem.length, problem.span) *
                   stateSize) {}

  void run() {
    for (long long own = number; own < problem.batches * 1LL * problem.heads;
         own += problem.workers) {
      if (form.isBackward)
        runBackward({problem, own});
      else
        runForward({problem, own});
    }
  }

private:
  static constexpr int keys = form.keySize, values = form.valueSize,
                       decays = form.decaysByKey ? keys : 1;
  static constexpr long long stateSize = keys * values;

  /// A team's members take columns, so their elements are neighbours.
  static constexpr int at(int row, int column) {
    return Team == 1 ? column * keys + row : row * values + column;
  }

  static void meet() {
#ifdef __CUDA_ARCH__
    if (Team > 1)
      __syncthreads();
#endif
  }

  /// A warp shares a row, where a sum runs along it.
  static constexpr int lanes = Team < 32 ? 1 : 32;
  static Real addLanes(Real term) {
#ifdef __CUDA_ARCH__
    for (int distance = 1; distance < lanes; distance *= 2)
      term += __shfl_xor_sync(~0U, term, distance);
#endif
    return term;
  }

  void clear(Real *state) const {
    meet();
    for (int index = member; index < stateSize; index += Team)
      state[index] = 0;
  }

  void readKeys(const Sequence &sequence, int token) const {
    auto *query = sequence.find<Element>(problem.query, token, sequence.group),
         *key = sequence.find<Element>(problem.key, token, sequence.group);
    const Real *decay = static_cast<const Real *>(problem.decay) +
                        sequence.getRow(token) * decays;
    Real common = math::exp(*decay);
    meet();
    for (int row = member; row < keys; row += Team) {
      notes.query[row] = unpack(query[row]);
      notes.key[row] = unpack(key[row]);
      notes.kept[row] = form.decaysByKey ? math::exp(decay[row]) : common;
    }
    meet();
  }

  Real getRate(const Sequence &sequence, int token) const {
    return form.isDelta
               ? static_cast<const Real *>(problem.rate)[sequence.getRow(token)]
               : 1;
  }

  /// The value, less what the delta rule recalls of it from the state before.
  Real getError(const Sequence &sequence, int token, const Real *before,
                int column) const {
    Real recalled = 0;
    if (form.isDelta) {
#pragma omp simd reduction(+ : recalled)
      for (int row = 0; row < keys; ++row)
        recalled += before[at(row, column)] * notes.kept[row] * notes.key[row];
    }
    return unpack(sequence.find<Element>(problem.value, token,
                                         sequence.head)[column]) -
           recalled;
  }

  /// Both states may be the same.
  void advance(const Sequence &sequence, int token, const Real *before,
               Real *after) const {
    readKeys(sequence, token);
    for (int column = member; column < values; column += Team) {
      Real output = 0, update = getRate(sequence, token) *
                                getError(sequence, token, before, column);
#pragma omp simd reduction(+ : output)
      for (int row = 0; row < keys; ++row) {
        Real element =
            before[at(row, column)] * notes.kept[row] + notes.key[row] * update;
        after[at(row, column)] = element;
        output += element * notes.query[row];
      }
      if (!form.isBackward)
        storeOutput(sequence, token, column, output);
    }
  }

  void storeOutput(const Sequence &sequence, int token, int column,
                   Real output) const {
    store(static_cast<Element *>(
              problem.output)[sequence.getRow(token) * values + column],
          output);
  }

  void runForward(const Sequence &sequence) const {
    clear(states);
    for (int token = 0; token < problem.length; ++token)
      advance(sequence, token, states, states);
  }

  /// Keeps the state before each span, and from it computes the span's again.
  void runBackward(const Sequence &sequence) const {
    int span = problem.span, spans = (problem.length + span - 1) / span;
    Real *gradState = states, *recent = gradState + stateSize,
         *starts = recent + span * stateSize;
    auto findBefore = [&](int token) {
      return token % span ? recent + token % span * stateSize
                          : starts + token / span * stateSize;
    };
    clear(gradState);
    clear(starts);
    for (int token = 0; token < (spans - 1) * span; ++token)
      advance(sequence, token, token % span ? recent : findBefore(token),
              (token + 1) % span ? recent : findBefore(token + 1));
    for (int end = problem.length; end > 0;) {
      int first = (end - 1) / span * span;
      for (int token = first; token + 1 < end; ++token)
        advance(sequence, token, findBefore(token), findBefore(token + 1));
      for (; end > first; --end) {
        readKeys(sequence, end - 1);
        retreatColumns(sequence, end - 1, findBefore(end - 1), gradState);
        meet();
        retreatRows(sequence.getRow(end - 1), findBefore(end - 1), gradState);
        meet();
        if (member == 0)
          storeSums(sequence.getRow(end - 1));
      }
    }
  }

  void retreatColumns(const Sequence &sequence, int token,
                      const Real *__restrict before,
                      Real *__restrict gradState) const {
    Real rate = getRate(sequence, token);
    for (int column = member; column < values; column += Team) {
      Real gradUpdate = 0, error = getError(sequence, token, before, column);
      Real gradOutput = unpack(sequence.find<Element>(problem.gradOutput, token,
                                                      sequence.head)[column]);
#pragma omp simd reduction(+ : gradUpdate)
      for (int row = 0; row < keys; ++row) {
        gradState[at(row, column)] += notes.query[row] * gradOutput;
        gradUpdate += gradState[at(row, column)] * notes.key[row];
      }
      storeOutput(sequence, token, column, rate * gradUpdate);
      notes.update[column] = rate * error;
      notes.gradOutput[column] = gradOutput;
      notes.gradRecalled[column] = form.isDelta ? -rate * gradUpdate : 0;
      notes.gradRate[column] = gradUpdate * error;
    }
  }

  void retreatRows(long long place, const Real *__restrict before,
                   Real *__restrict gradState) const {
#pragma unroll 4
    for (int row = member / lanes; row < keys; row += Team / lanes) {
      Real gradQuery = 0, gradKey = 0, gradDecay = 0, key = notes.key[row];
      for (int column = member % lanes; column < values; column += lanes) {
        Real decayed = before[at(row, column)] * notes.kept[row],
             gradient = gradState[at(row, column)];
        gradQuery +=
            (decayed + key * notes.update[column]) * notes.gradOutput[column];
        gradKey += gradient * notes.update[column] +
                   decayed * notes.gradRecalled[column];
        gradient += key * notes.gradRecalled[column];
        gradDecay += gradient * decayed;
        gradState[at(row, column)] = gradient * notes.kept[row];
      }
      gradQuery = addLanes(gradQuery);
      gradKey = addLanes(gradKey);
      gradDecay = addLanes(gradDecay);
      if (member % lanes != 0)
        continue;
      long long own = place * keys + row;
      store(static_cast<Element *>(problem.gradQuery)[own], gradQuery);
      store(static_cast<Element *>(problem.gradKey)[own], gradKey);
      (form.decaysByKey ? static_cast<Real *>(problem.gradDecay)[own]
                        : notes.gradDecay[row]) = gradDecay;
    }
  }

  template <int Size>
  static Real addUp(const Real (&terms)[Size]) {
    Real sum = 0;
    for (Real term : terms)
      sum += term;
    return sum;
  }

  void storeSums(long long place) const {
    if (!form.decaysByKey)
      static_cast<Real *>(problem.gradDecay)[place] = addUp(notes.gradDecay);
    if (form.isDelta)
      static_cast<Real *>(problem.gradRate)[place] = addUp(notes.gradRate);
  }

  const Problem &problem;
  long long number;
  int member;
  Notes<form, Real> &notes;
  Real *states;
};

template <const Form &form, typename Element>
void workAlone(const Problem &problem, long long number) {
  Notes<form, decltype(unpack(Element()))> notes;
  Worker<form, Element, 1>(problem, number, 0, notes).run();
}

#ifdef __CUDA_ARCH__
template <const Form &form, typename Element>
void work(const Problem &problem) {
  if constexpr (countTeam(form) > 1) {
    __shared__ Notes<form, decltype(unpack(Element()))> notes;
    Worker<form, Element, blockThreads>(problem, blockIdx.x, threadIdx.x, notes)
        .run();
  } else if (long long number = blockIdx.x * 1LL * blockDim.x + threadIdx.x;
             number < problem.workers) {
    workAlone<form, Element>(problem, number);
  }
}
#endif

} // namespace quipc::recurrence::plain
