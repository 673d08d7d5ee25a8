// Carries a state, or its gradient, through the chunks of a sequence.
// docs/internals/recurrences.md has the formulas.
//
// The state's columns do not meet, so a warp keeps 16 of them in its registers.
// It works on transposes, which makes each result the next product's lhs.

#ifndef QUIPC_KERNELS_RECURRENCESCAN_H
#define QUIPC_KERNELS_RECURRENCESCAN_H

#include "RecurrencePanels.h"

namespace quipc::recurrence::chunked {

/// In the backward pass, both directions save their states in the records.
template <const Form &form, bool IsReversed>
class Scan {
public:
  /// `job` counts the value panels of all sequences.
  Scan(const Problem &problem, unsigned job)
      : problem(problem), sequence(problem, job / layout.valuePanels),
        valuePanel(job % layout.valuePanels) {}

  void run() {
    int steps = countChunks(problem);
    if (threadIdx.x >= threads) {
      for (int step = 0; step < steps; ++step) {
        load(getChunk(step), Stage(step));
        meet();
        if (layout.stages == 1)
          meet();
      }
      return;
    }
    for (int step = 0; step < steps; ++step) {
      meet();
      if (IsReversed)
        retreat(getChunk(step), Stage(step));
      else
        advance(getChunk(step), Stage(step));
      if (layout.stages == 1)
        meet();
    }
  }

private:
  static constexpr Layout layout{form};
  static constexpr bool needsQueries = IsReversed || !form.isBackward;

  struct Stage {
    explicit Stage(unsigned step)
        : memory(getSharedMemory() + step % layout.stages * layout.stageBytes) {
    }

    char *memory;
    Panel queries{addressOf(memory)}, keys = queries + layout.keyPanels;
    /// In reverse, the output's gradients.
    Panel values = keys + layout.keyPanels;
    Panel triangles = values + 1;
    const Factors &factors = *reinterpret_cast<const Factors *>(
        memory + layout.stageBytes - sizeof(Factors));
  };

  /// The loading warps and the others come here from different places.
  static void meet() { asm volatile("bar.sync 0;" ::: "memory"); }

  Chunk<form> getChunk(int step) const {
    return {sequence, IsReversed ? countChunks(problem) - 1 - step : step};
  }

  void load(const Chunk<form> &chunk, const Stage &stage) const {
#pragma unroll
    for (int panel = 0; panel < layout.keyPanels; ++panel) {
      chunk.fillKeys(stage.keys + panel, problem.key, panel);
      if (needsQueries)
        chunk.fillKeys(stage.queries + panel, problem.query, panel);
    }
    chunk.fillValues(stage.values,
                     IsReversed ? problem.gradOutput : problem.value,
                     valuePanel);
    stage.triangles.fill(chunk.record);
    if (int own = threadIdx.x % threads * 16; own < sizeof(Factors))
      startChunk(addressOf(&stage.factors) + own,
                 chunk.record + layout.factors + own, true);
    awaitCopies();
  }

  void save(const Chunk<form> &chunk, int panel, const Fragments &part) const {
    part.save(chunk.record + (IsReversed ? layout.gradStates : layout.states) +
              (valuePanel * layout.keyPanels + panel) * panelBytes);
  }

  /// It takes the place of this warp's values on its way.
  void storeOutput(const Chunk<form> &chunk, const Stage &stage,
                   const Fragments &output) const {
    stage.values.writeTransposed(output);
    chunk.template store<form.valueSize, 16>(problem.output, valuePanel,
                                             stage.values, 0, warpTop());
  }

  void decay(const Factors &factors) {
#pragma unroll
    for (Strip &part : state)
      part.scale(factors.fromStart[panelSize - 1]);
  }

  void addToState(const Fragments &columns, Panel rows) {
#pragma unroll
    for (int panel = 0; panel < layout.keyPanels; ++panel)
      addProduct<Width>(state[panel], columns, rows + panel);
  }

  void advance(const Chunk<form> &chunk, const Stage &stage) {
    const Factors &factors = stage.factors;
    Strip recalled, output;
#pragma unroll
    for (int panel = 0; panel < layout.keyPanels; ++panel) {
      Fragments part = state[panel];
      if (form.isDelta)
        addProduct<Depth>(recalled, part, stage.keys + panel);
      if (form.isBackward)
        save(chunk, panel, part);
      else
        addProduct<Depth>(output, part, stage.queries + panel);
    }

    Strip updates = stage.values.template readStrip<Width>().toStrip();
    if (form.isDelta) {
      Strip::forEach([&](int block, int index) {
        updates.at[block][index] -=
            recalled.at[block][index] *
            factors.fromStart[Strip::getColumn(block, index)];
      });
      addProduct<Width, Upper>(updates, updates, stage.triangles);
      if (form.isBackward)
        Fragments(updates).save(chunk.record + layout.errors +
                                valuePanel * panelBytes);
      updates.scaleColumns(factors.rate);
    }
    if (!form.isBackward) {
      output.scaleColumns(factors.fromStart);
      addProduct<Depth, Lower>(output, updates, stage.triangles);
    }

    decay(factors);
    updates.scaleColumns(factors.toEnd);
    addToState(updates, stage.keys);
    if (!form.isBackward)
      storeOutput(chunk, stage, output);
  }

  void retreat(const Chunk<form> &chunk, const Stage &stage) {
    const Factors &factors = stage.factors;
    Strip gradValues;
#pragma unroll
    for (int panel = 0; panel < layout.keyPanels; ++panel) {
      Fragments part = state[panel];
      addProduct<Depth>(gradValues, part, stage.keys + panel);
      save(chunk, panel, part);
    }

    Fragments gradOutput = stage.values.template readStrip<Width>();
    Strip decayed = gradOutput.toStrip();
    decayed.scaleColumns(factors.fromStart);
    decay(factors);
    gradValues.scaleColumns(factors.toEnd);
    addProduct<Width, Lower>(gradValues, gradOutput, stage.triangles);
    addToState(decayed, stage.queries);
    if (form.isDelta) {
      gradValues.scaleColumns(factors.rate);
      addProduct<Depth, Upper>(gradValues, gradValues, stage.triangles);
    }
    Fragments result = gradValues;
    if (form.isDelta) {
      gradValues.scale(-1);
      gradValues.scaleColumns(factors.fromStart);
      addToState(gradValues, stage.keys);
    }
    storeOutput(chunk, stage, result);
  }

  const Problem &problem;
  Sequence sequence;
  int valuePanel;
  Strip state[layout.keyPanels];
};

/// Neither direction needs the other, so the backward pass runs both at once.
template <const Form &form>
void scan(const Problem &problem) {
  unsigned jobs = gridDim.x / (1 + form.isBackward);
  if constexpr (form.isBackward)
    if (blockIdx.x < jobs)
      return Scan<form, true>(problem, blockIdx.x).run();
  Scan<form, false>(problem, blockIdx.x % jobs).run();
}

} // namespace quipc::recurrence::chunked

#endif // QUIPC_KERNELS_RECURRENCESCAN_H
