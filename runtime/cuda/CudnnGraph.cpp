#include "cuda/CudnnGraph.h"

#include "core/Error.h"

#include <cudnn_frontend.h>
#include <utility>

namespace quipc::runtime::cuda {
namespace {

namespace frontend = cudnn_frontend;
using frontend::DataType_t;
using Tensor = std::shared_ptr<frontend::graph::Tensor_attributes>;

void checkFrontend(frontend::error_t error, const char *action) {
  if (error.is_bad())
    throw Error(QUIPC_DEVICE_ERROR, "cuDNN cannot ", action, ": ",
                error.get_message());
}

class GraphBuilder {
public:
  GraphBuilder(frontend::graph::Graph &graph, const AttentionProblem &problem)
      : graph(graph), problem(problem) {}

  void build() {
    graph.set_intermediate_data_type(DataType_t::FLOAT)
        .set_compute_data_type(DataType_t::FLOAT)
        .set_io_data_type(typeOf(Port::Query));
    if (has(Port::GradOutput))
      addBackward();
    else
      addForward();
  }

private:
  bool has(Port port) const { return problem.ports.contains(port); }

  DataType_t typeOf(Port port) const {
    switch (port) {
    case Port::Seed:
    case Port::Offset:
      return DataType_t::INT64;
    case Port::QueryLengths:
    case Port::KeyLengths:
      return DataType_t::INT32;
    case Port::Stats:
      return DataType_t::FLOAT;
    default:
      return problem.bfloat16 ? DataType_t::BFLOAT16 : DataType_t::HALF;
    }
  }

  void describe(frontend::graph::Tensor_attributes &tensor, Port port) const {
    const PortLayout &layout = problem.ports.at(port);
    tensor.set_uid(static_cast<int64_t>(port))
        .set_data_type(typeOf(port))
        .set_dim(layout.shape)
        .set_stride(layout.strides);
  }

  Tensor input(Port port) {
    frontend::graph::Tensor_attributes tensor;
    describe(tensor, port);
    return graph.tensor(tensor);
  }

  void output(const Tensor &tensor, Port port) const {
    describe(tensor->set_output(true), port);
  }

  template <typename Attributes>
  Attributes sharedOptions() {
    Attributes options;
    options.set_attn_scale(problem.scale).set_causal_mask(problem.causal);
    if (has(Port::Bias))
      options.set_bias(input(Port::Bias));
    if (has(Port::Seed))
      options.set_dropout(problem.dropout, input(Port::Seed),
                          input(Port::Offset));
    if (has(Port::KeyLengths))
      options.set_padding_mask(true)
          .set_seq_len_q(input(Port::QueryLengths))
          .set_seq_len_kv(input(Port::KeyLengths));
    return options;
  }

  void addForward() {
    auto options = sharedOptions<frontend::graph::SDPA_attributes>();
    options.set_generate_stats(true);
    auto [result, stats] = graph.sdpa(input(Port::Query), input(Port::Key),
                                      input(Port::Value), options);
    output(result, Port::Output);
    output(stats, Port::Stats);
  }

  void addBackward() {
    auto options = sharedOptions<frontend::graph::SDPA_backward_attributes>();
    options.set_deterministic_algorithm(problem.deterministic);
    auto [gradQuery, gradKey, gradValue] = graph.sdpa_backward(
        input(Port::Query), input(Port::Key), input(Port::Value),
        input(Port::Output), input(Port::GradOutput), input(Port::Stats),
        options);
    output(gradQuery, Port::GradQuery);
    output(gradKey, Port::GradKey);
    output(gradValue, Port::GradValue);
  }

  frontend::graph::Graph &graph;
  const AttentionProblem &problem;
};

} // namespace

CudnnGraph::CudnnGraph(cudnnHandle_t handle, const AttentionProblem &problem)
    : graph(std::make_shared<frontend::graph::Graph>()) {
  GraphBuilder(*graph, problem).build();
  const char *action = "run this attention";
  checkFrontend(graph->validate(), action);
  checkFrontend(graph->build_operation_graph(handle), action);
  checkFrontend(graph->create_execution_plans({frontend::HeurMode_t::A}),
                action);
  if (problem.deterministic)
    graph->deselect_numeric_notes(
        {frontend::NumericalNote_t::NONDETERMINISTIC});
  checkFrontend(graph->check_support(), action);
  choosePlan(problem.workspaceBytes);
}

/// Takes the best-ranked plan that builds and fits.
void CudnnGraph::choosePlan(uint64_t workspaceBytes) {
  std::optional<int64_t> leastNeeded;
  frontend::error_t failure(frontend::error_code_t::GRAPH_NOT_SUPPORTED,
                            "it offers no plan");
  for (plan = 0; plan < graph->get_execution_plan_count(); ++plan) {
    if (frontend::error_t built = graph->build_plan_at_index(plan);
        built.is_bad()) {
      failure = built;
      continue;
    }
    int64_t needed = 0;
    checkFrontend(graph->get_workspace_size_plan_at_index(plan, needed),
                  "size its workspace");
    if (std::cmp_less_equal(needed, workspaceBytes))
      return;
    leastNeeded = std::min(needed, leastNeeded.value_or(needed));
  }
  if (leastNeeded)
    throw Error(QUIPC_DEVICE_ERROR, "cuDNN needs ", *leastNeeded,
                " bytes of workspace for this attention, and the artifact "
                "reserves ",
                workspaceBytes);
  checkFrontend(failure, "run this attention");
}

void CudnnGraph::enqueue(cudnnHandle_t handle,
                         std::unordered_map<int64_t, void *> addresses,
                         void *workspace) const {
  checkFrontend(
      graph->execute_plan_at_index(handle, addresses, workspace, plan),
      "launch this attention");
}

} // namespace quipc::runtime::cuda
