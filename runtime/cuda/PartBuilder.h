#ifndef QUIPC_RUNTIME_CUDA_PARTBUILDER_H
#define QUIPC_RUNTIME_CUDA_PARTBUILDER_H

#include "cuda/Context.h"
#include "cuda/ReplaceNodes.h"

namespace quipc::runtime::cuda {

struct StageGraph {
  OnDevice<GraphExec> graph;
  HostCalls afterLaunch;
  protocol::Word linkCount;
};

/// Turns one stage's part of a program into a graph. Nothing of the trainer may
/// be running. Used only while the stage's GPU is current.
class PartBuilder {
public:
  /// Prepares every command, so that the capture itself needs no set-up.
  PartBuilder(Context &context, const Image &image, const Kernels &kernels,
              const Wiring &wiring, const Program &program, size_t stage);

  StageGraph build() const;
  /// A chain that reads the clock twice at its start, and after each command.
  StageGraph buildTimed(protocol::Word *stamps) const;
  /// Whether the next command does this one's work too.
  bool isJoinedToNext(size_t index) const { return !commands[index]; }

private:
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
};

} // namespace quipc::runtime::cuda

#endif // QUIPC_RUNTIME_CUDA_PARTBUILDER_H
