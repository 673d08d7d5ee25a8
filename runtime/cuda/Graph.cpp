#include "cuda/Graph.h"

#include <algorithm>
#include <utility>

namespace quipc::runtime::cuda {
namespace {

using Graph = Owned<cudaGraph_t, cudaGraphDestroy>;

/// Leaves the stream usable if the capture is abandoned.
class Capture {
public:
  explicit Capture(cudaStream_t stream) : stream(stream) {
    check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal),
          "begin a graph");
  }
  ~Capture() {
    if (!stream)
      return;
    cudaGraph_t abandoned = nullptr;
    if (cudaStreamEndCapture(stream, &abandoned) == cudaSuccess)
      cudaGraphDestroy(abandoned);
    cudaGetLastError();
  }
  Capture(const Capture &) = delete;
  Capture &operator=(const Capture &) = delete;

  /// Returns the nodes with which the command ends; it may add any number.
  Nodes add(const Enqueue &enqueue, Nodes after) {
    setCaptureEnds(stream, std::move(after));
    enqueue(stream);
    return getCaptureEnds(stream);
  }

  Graph finish() {
    cudaGraph_t graph = nullptr;
    check(cudaStreamEndCapture(std::exchange(stream, nullptr), &graph),
          "finish a graph");
    return Graph(graph);
  }

private:
  cudaStream_t stream;
};

} // namespace

Nodes endsOf(const std::vector<uint32_t> &tasks,
             const std::vector<Nodes> &ends) {
  Nodes nodes;
  for (uint32_t task : tasks)
    for (cudaGraphNode_t node : ends[task])
      if (std::ranges::find(nodes, node) == nodes.end())
        nodes.push_back(node);
  return nodes;
}

GraphExec buildGraph(const std::vector<Task> &tasks, const std::string &name,
                     cudaStream_t stream, const Edit &edit) {
  Capture capture(stream);
  std::vector<Nodes> ends;
  ends.reserve(tasks.size());
  for (const Task &task : tasks)
    ends.push_back(capture.add(task.enqueue, endsOf(task.after, ends)));
  Graph graph = capture.finish();
  if (edit)
    edit(graph.get(), ends);

  cudaGraphExec_t created = nullptr;
  check(cudaGraphInstantiate(&created, graph.get(), 0), "instantiate '", name,
        "'");
  GraphExec executable(created);
  check(cudaGraphUpload(created, stream), "upload '", name, "'");
  check(cudaStreamSynchronize(stream), "upload '", name, "'");
  return executable;
}

} // namespace quipc::runtime::cuda
