// An edge's data must be asked for wherever there may be any. It is then left
// out, which makes the edges full ones.

#include "cuda/Edges.h"

#include "cuda/Driver.h"

namespace quipc::runtime::cuda {
namespace {

#if CUDART_VERSION >= 13000
constexpr auto getCaptureInfo = cudaStreamGetCaptureInfo;
constexpr auto getDependencies = cudaGraphNodeGetDependencies;
constexpr auto getDependents = cudaGraphNodeGetDependentNodes;
constexpr auto setCaptureDependencies = cudaStreamUpdateCaptureDependencies;
constexpr auto addDependencies = cudaGraphAddDependencies;
#else
using Node = cudaGraphNode_t;
using EdgeData = cudaGraphEdgeData;

cudaError_t getCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus *status,
                           std::nullptr_t, std::nullptr_t, const Node **nodes,
                           const EdgeData **data, size_t *count) {
  return hasEdgeData()
             ? cudaStreamGetCaptureInfo_v3(stream, status, nullptr, nullptr,
                                           nodes, data, count)
             : cudaStreamGetCaptureInfo(stream, status, nullptr, nullptr, nodes,
                                        count);
}
cudaError_t getDependencies(Node node, Node *nodes, EdgeData *data,
                            size_t *count) {
  return hasEdgeData()
             ? cudaGraphNodeGetDependencies_v2(node, nodes, data, count)
             : cudaGraphNodeGetDependencies(node, nodes, count);
}
cudaError_t getDependents(Node node, Node *nodes, EdgeData *data,
                          size_t *count) {
  return hasEdgeData()
             ? cudaGraphNodeGetDependentNodes_v2(node, nodes, data, count)
             : cudaGraphNodeGetDependentNodes(node, nodes, count);
}
cudaError_t setCaptureDependencies(cudaStream_t stream, Node *nodes,
                                   std::nullptr_t, size_t count,
                                   unsigned flags) {
  return cudaStreamUpdateCaptureDependencies(stream, nodes, count, flags);
}
cudaError_t addDependencies(cudaGraph_t graph, const Node *from, const Node *to,
                            std::nullptr_t, size_t count) {
  return cudaGraphAddDependencies(graph, from, to, count);
}
#endif

Nodes listNeighbours(auto list, cudaGraphNode_t node) {
  const char *action = "find a graph's edges";
  size_t count = 0;
  check(list(node, nullptr, nullptr, &count), action);
  Nodes nodes(count);
  std::vector<cudaGraphEdgeData> data(count);
  if (count != 0)
    check(list(node, nodes.data(), data.data(), &count), action);
  return nodes;
}

} // namespace

bool hasEdgeData() { return getDriverVersion() >= 12030; }

void setCaptureEnds(cudaStream_t stream, Nodes ends) {
  check(setCaptureDependencies(stream, ends.data(), nullptr, ends.size(),
                               cudaStreamSetCaptureDependencies),
        "add a graph's edges");
}

Nodes getCaptureEnds(cudaStream_t stream) {
  cudaStreamCaptureStatus status{};
  const cudaGraphNode_t *ends = nullptr;
  const cudaGraphEdgeData *data = nullptr;
  size_t count = 0;
  check(getCaptureInfo(stream, &status, nullptr, nullptr, &ends, &data, &count),
        "find a graph's nodes");
  return {ends, ends + count};
}

Nodes listDependencies(cudaGraphNode_t node) {
  return listNeighbours(getDependencies, node);
}

Nodes listDependents(cudaGraphNode_t node) {
  return listNeighbours(getDependents, node);
}

void addEdge(cudaGraph_t graph, cudaGraphNode_t from, cudaGraphNode_t to) {
  check(addDependencies(graph, &from, &to, nullptr, 1), "add a graph's edges");
}

} // namespace quipc::runtime::cuda
