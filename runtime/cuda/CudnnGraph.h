// Hides cudnn_frontend, which is slow to compile, behind plain data.

#ifndef QUIPC_RUNTIME_CUDA_CUDNNGRAPH_H
#define QUIPC_RUNTIME_CUDA_CUDNNGRAPH_H

#include <compare>
#include <cstdint>
#include <cudnn.h>
#include <map>
#include <memory>
#include <unordered_map>
#include <vector>

namespace cudnn_frontend::graph {
class Graph;
} // namespace cudnn_frontend::graph

namespace quipc::runtime::cuda {

/// The values are cuDNN's tensor ids.
enum class Port : uint8_t {
  Query = 1,
  Key,
  Value,
  Bias,
  Seed,
  Offset,
  QueryLengths,
  KeyLengths,
  Output,
  Stats,
  GradOutput,
  GradQuery,
  GradKey,
  GradValue,
};

/// In cuDNN's order of axes: [batch, heads, length, size].
struct PortLayout {
  std::vector<int64_t> shape, strides;

  auto operator<=>(const PortLayout &) const = default;
};

/// The ports that are present choose the pass and its options.
struct AttentionProblem {
  std::map<Port, PortLayout> ports;
  bool bfloat16, causal, deterministic;
  float scale, dropout;
  uint64_t workspaceBytes;

  auto operator<=>(const AttentionProblem &) const = default;
};

/// One attention pass, built for the current device. Any handle of that device
/// can run it.
class CudnnGraph {
public:
  CudnnGraph(cudnnHandle_t handle, const AttentionProblem &problem);

  /// On the handle's stream. `addresses` is keyed by port.
  void enqueue(cudnnHandle_t handle,
               std::unordered_map<int64_t, void *> addresses,
               void *workspace) const;

private:
  void choosePlan(uint64_t workspaceBytes);

  std::shared_ptr<cudnn_frontend::graph::Graph> graph;
  int64_t plan = 0;
};

} // namespace quipc::runtime::cuda

#endif // QUIPC_RUNTIME_CUDA_CUDNNGRAPH_H
