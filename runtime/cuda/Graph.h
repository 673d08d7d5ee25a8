#ifndef QUIPC_RUNTIME_CUDA_GRAPH_H
#define QUIPC_RUNTIME_CUDA_GRAPH_H

#include "cuda/Edges.h"

namespace quipc::runtime::cuda {

using GraphExec = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;

struct Task {
  Enqueue enqueue;
  /// Earlier tasks.
  std::vector<uint32_t> after{};
  /// All the memory that it touches, apart from its workspace.
  std::vector<std::span<const std::byte>> operands{};
  std::span<const std::byte> workspace{};
};

/// Changes a captured graph, given the nodes with which each task ends.
using Edit = std::function<void(cudaGraph_t, const std::vector<Nodes> &ends)>;

Nodes endsOf(const std::vector<uint32_t> &tasks,
             const std::vector<Nodes> &ends);

/// Captures the tasks on an idle stream, with their own edges and no others,
/// then instantiates and uploads the graph. Nothing is run.
GraphExec buildGraph(const std::vector<Task> &tasks, const std::string &name,
                     cudaStream_t stream, const Edit &edit = {});

} // namespace quipc::runtime::cuda

#endif // QUIPC_RUNTIME_CUDA_GRAPH_H
