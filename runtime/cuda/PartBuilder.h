#ifndef QUIPC_RUNTIME_CUDA_PARTBUILDER_H
#define QUIPC_RUNTIME_CUDA_PARTBUILDER_H

#include "cuda/Choices.h"
#include "cuda/Context.h"
#include "cuda/ReplaceNodes.h"

namespace quipc::runtime::cuda {

struct StageGraph {
  OnDevice<GraphExec> graph;
  HostCalls afterLaunch;
  protocol::Word linkCount;
};

/// A stage's workspace for the calls that need more on this card than the
/// artifact reserves. The last is the largest; earlier graphs use the others.
using Overflow = std::vector<std::pair<Memory, size_t>>;

/// Turns one stage's part of a program into a graph. Nothing of the trainer may
/// be running. Used only while the stage's GPU is current.
class PartBuilder {
public:
  /// Asks for cuDNN's plans, which other threads then build.
  PartBuilder(Context &context, const Image &image, const Kernels &kernels,
              const Wiring &wiring, ErrandRing errands, const Program &program,
              size_t stage);

  // These three, in this order, prepare every command, so that the capture
  // itself needs no set-up.

  /// Times products while cuDNN's plans are built.
  void prepareOtherCalls();
  /// Waits for the plans.
  void prepareCudnnCalls(Overflow &overflow);
  /// It may capture cuDNN's calls, so no builder's plans may be unfinished.
  void chooseLastWays();

  StageGraph build() const;
  /// A chain that reads the clock twice at its start, and after each step.
  StageGraph buildTimed(protocol::Word *stamps) const;
  /// Of the ways that were chosen.
  std::vector<const fb::CommandT *> listSteps() const;

private:
  /// Visits the steps of all ways that are still open, with their command's
  /// number.
  void forEachStep(const std::function<void(Step &, size_t index)> &action);
  void prepareAttentionOrConvolution(Step &step);
  Enqueue prepare(const Step &step, size_t index);
  Enqueue prepare(const fb::HostCopyT &copy);
  Enqueue prepare(const Moves &moves);
  /// Names the command in what `action` throws.
  void attempt(size_t index, const std::function<void()> &action) const;
  Task makeTask(const Step &step, size_t index) const;
  /// Puts the run's errands around the tasks.
  StageGraph capture(std::vector<Task> tasks) const;

  Context &context;
  const Image &image;
  const Kernels &kernels;
  Gpu &gpu;
  const fb::ProgramT &part;
  ErrandRing errands;
  Route route;
  Enqueue rollCall;
  /// Once this is prepared, each has one way.
  std::vector<std::vector<Way>> commands;
};

} // namespace quipc::runtime::cuda

#endif // QUIPC_RUNTIME_CUDA_PARTBUILDER_H
