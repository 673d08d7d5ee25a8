// Hides cudnn_frontend, which is slow to compile.

#ifndef QUIPC_RUNTIME_CUDA_CUDNNGRAPH_H
#define QUIPC_RUNTIME_CUDA_CUDNNGRAPH_H

#include "cuda/CudnnProblem.h"

#include <cudnn.h>
#include <memory>
#include <unordered_map>

namespace cudnn_frontend::graph {
class Graph;
} // namespace cudnn_frontend::graph

namespace quipc::runtime::cuda {

/// cuDNN's plan for one problem: the best-ranked one that fits the reserved
/// workspace, or else the one that needs the least.
class CudnnGraph {
public:
  /// For the current device, any of whose handles can run it.
  CudnnGraph(cudnnHandle_t handle, const CudnnProblem &problem);
  /// For a card that need not be present, described in cuDNN's JSON.
  CudnnGraph(const std::string &card, const CudnnProblem &problem);

  uint64_t getWorkspaceBytes() const { return workspaceBytes; }

  /// On the handle's stream. `addresses` is keyed by port.
  void enqueue(cudnnHandle_t handle,
               std::unordered_map<int64_t, void *> addresses,
               void *workspace) const;

private:
  explicit CudnnGraph(const CudnnProblem &problem);
  void choosePlan(cudnnHandle_t handle, const CudnnProblem &problem);

  std::shared_ptr<cudnn_frontend::graph::Graph> graph;
  int64_t plan = -1;
  uint64_t workspaceBytes = UINT64_MAX;
};

} // namespace quipc::runtime::cuda

#endif // QUIPC_RUNTIME_CUDA_CUDNNGRAPH_H
