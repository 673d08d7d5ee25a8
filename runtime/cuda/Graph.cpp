#include "cuda/Graph.h"

#include <algorithm>
#include <utility>

namespace quipc::runtime::cuda {
namespace {

using Graph = Owned<cudaGraph_t, cudaGraphDestroy>;
using Nodes = std::vector<cudaGraphNode_t>;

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
    check(cudaStreamUpdateCaptureDependencies(stream, after.data(), nullptr,
                                              after.size(),
                                              cudaStreamSetCaptureDependencies),
          "add a graph's edges");
    enqueue(stream);
    cudaStreamCaptureStatus status{};
    const cudaGraphNode_t *last = nullptr;
    // Must be asked for if there is any. Without it, edges are full ones.
    const cudaGraphEdgeData *edgeData = nullptr;
    size_t count = 0;
    check(cudaStreamGetCaptureInfo(stream, &status, nullptr, nullptr, &last,
                                   &edgeData, &count),
          "find a graph's nodes");
    return {last, last + count};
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

/// Names the command in what `visit` throws.
template <typename Visit>
void forEachCommand(const fb::ProgramT &program, const Visit &visit) {
  for (size_t index = 0; index < program.commands.size(); ++index) {
    const fb::CommandT &command = *program.commands[index];
    try {
      visit(index, command);
    } catch (const Error &error) {
      throw Error(error.status, "command ", index, " of '", program.name, "'",
                  command.label.empty() ? "" : " (" + command.label + ")", ": ",
                  error.what());
    }
  }
}

} // namespace

GraphExec
buildGraph(const fb::ProgramT &program, cudaStream_t stream,
           const std::function<Enqueue(const fb::OperationUnion &)> &prepare) {
  std::vector<Enqueue> prepared;
  forEachCommand(program, [&](size_t, const fb::CommandT &command) {
    prepared.push_back(prepare(command.operation));
  });

  Capture capture(stream);
  std::vector<Nodes> ends;
  forEachCommand(program, [&](size_t index, const fb::CommandT &command) {
    Nodes after;
    for (uint32_t earlier : command.after)
      for (cudaGraphNode_t node : ends[earlier])
        if (std::ranges::find(after, node) == after.end())
          after.push_back(node);
    ends.push_back(capture.add(prepared[index], std::move(after)));
  });
  Graph graph = capture.finish();

  cudaGraphExec_t created = nullptr;
  check(cudaGraphInstantiate(&created, graph.get(), 0), "instantiate '",
        program.name, "'");
  GraphExec executable(created);
  check(cudaGraphUpload(created, stream), "upload '", program.name, "'");
  check(cudaStreamSynchronize(stream), "upload '", program.name, "'");
  return executable;
}

} // namespace quipc::runtime::cuda
