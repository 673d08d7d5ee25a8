#ifndef QUIPC_RUNTIME_CUDA_PARTBUILDER_H
#define QUIPC_RUNTIME_CUDA_PARTBUILDER_H

#include "cuda/Context.h"
#include "cuda/ReplaceNodes.h"

#include <set>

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
  /// Prepares every command, so that the capture itself needs no set-up.
  PartBuilder(Context &context, const Image &image, const Kernels &kernels,
              const Wiring &wiring, Overflow &overflow, const Program &program,
              size_t stage);

  StageGraph build() const;
  /// A chain that reads the clock twice at its start, and after each command.
  StageGraph buildTimed(protocol::Word *stamps) const;
  /// Whether the next command does this one's work too.
  bool isJoinedToNext(size_t index) const { return !commands[index]; }

private:
  void prepareAttentionOrConvolution(size_t index);
  void prepareCudnnCalls(Overflow &overflow);
  Enqueue prepare(const Kernels &kernels, size_t index);
  Enqueue prepare(const Moves &moves);
  /// Names the command in what `action` throws.
  void attempt(size_t index, const std::function<void()> &action) const;
  void enqueue(size_t index, cudaStream_t stream) const;
  StageGraph capture(const std::vector<Task> &tasks) const;

  Context &context;
  const Image &image;
  Gpu &gpu;
  const fb::ProgramT &part;
  Route route;
  Enqueue rollCall;
  std::vector<Enqueue> commands;
  std::map<size_t, CudnnCall> cudnnCalls;
  /// These commands share the overflow, so each waits for the one before.
  std::set<size_t> overflowing;
};

} // namespace quipc::runtime::cuda

#endif // QUIPC_RUNTIME_CUDA_PARTBUILDER_H
