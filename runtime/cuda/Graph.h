#ifndef QUIPC_RUNTIME_CUDA_GRAPH_H
#define QUIPC_RUNTIME_CUDA_GRAPH_H

#include "cuda/Support.h"

namespace quipc::runtime::cuda {

using GraphExec = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;

struct Task {
  Enqueue enqueue;
  /// Earlier tasks.
  std::vector<uint32_t> after;
};

/// Captures the tasks on an idle stream, with their own edges and no others,
/// then instantiates and uploads the graph. Nothing is run.
GraphExec buildGraph(const std::vector<Task> &tasks, const std::string &name,
                     cudaStream_t stream);

} // namespace quipc::runtime::cuda

#endif // QUIPC_RUNTIME_CUDA_GRAPH_H
