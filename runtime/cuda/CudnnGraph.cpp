#include "cuda/CudnnGraph.h"

#include "core/Error.h"

#include <cudnn_frontend.h>
#include <utility>

namespace quipc::runtime::cuda {
namespace {

namespace frontend = cudnn_frontend;
using frontend::DataType_t, frontend::NumericalNote_t;
using Tensor = std::shared_ptr<frontend::graph::Tensor_attributes>;

void checkFrontend(frontend::error_t error, const char *action) {
  if (error.is_bad())
    throw Error(QUIPC_DEVICE_ERROR, "cuDNN cannot ", action, ": ",
                error.get_message());
}

DataType_t cudnnType(fb::DType dtype) {
  switch (dtype) {
  case fb::DType::F16:
    return DataType_t::HALF;
  case fb::DType::BF16:
    return DataType_t::BFLOAT16;
  default:
    return DataType_t::FLOAT;
  }
}

class GraphBuilder {
public:
  GraphBuilder(frontend::graph::Graph &graph, const CudnnProblem &problem)
      : graph(graph), problem(problem) {
    graph.set_intermediate_data_type(DataType_t::FLOAT)
        .set_compute_data_type(DataType_t::FLOAT)
        .set_io_data_type(cudnnType(problem.dtype));
  }

  void operator()(const AttentionOptions &given) {
    if (has(Port::GradOutput))
      addBackward(given);
    else
      addForward(given);
  }

  void operator()(const ConvolutionOptions &given) {
    using namespace frontend::graph;
    auto window = [&](auto options) {
      return options.set_stride(given.stride)
          .set_padding(given.padding)
          .set_dilation(given.dilation);
    };
    if (given.computed == fb::Computed::Output)
      output(graph.conv_fprop(input(Port::Input), input(Port::Filter),
                              window(Conv_fprop_attributes())),
             Port::Output);
    else if (given.computed == fb::Computed::Input)
      output(graph.conv_dgrad(input(Port::Output), input(Port::Filter),
                              window(Conv_dgrad_attributes())),
             Port::Input);
    else
      output(graph.conv_wgrad(input(Port::Output), input(Port::Input),
                              window(Conv_wgrad_attributes())),
             Port::Filter);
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
      return cudnnType(problem.dtype);
    }
  }

  void describe(frontend::graph::Tensor_attributes &tensor, Port port) const {
    const PortLayout &layout = problem.ports.at(port);
    tensor.set_uid(static_cast<int64_t>(port))
        .set_data_type(typeOf(port))
        .set_dim(layout.shape)
        .set_stride(layout.strides)
        .set_alignment(layout.alignment);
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
  Attributes sharedOptions(const AttentionOptions &given) {
    Attributes options;
    options.set_attn_scale(given.scale).set_causal_mask(given.causal);
    if (has(Port::Bias))
      options.set_bias(input(Port::Bias));
    if (has(Port::Seed))
      options.set_dropout(given.dropout, input(Port::Seed),
                          input(Port::Offset));
    if (has(Port::KeyLengths))
      options.set_padding_mask(true)
          .set_seq_len_q(input(Port::QueryLengths))
          .set_seq_len_kv(input(Port::KeyLengths));
    return options;
  }

  void addForward(const AttentionOptions &given) {
    auto options = sharedOptions<frontend::graph::SDPA_attributes>(given);
    options.set_generate_stats(true);
    auto [result, stats] = graph.sdpa(input(Port::Query), input(Port::Key),
                                      input(Port::Value), options);
    output(result, Port::Output);
    output(stats, Port::Stats);
  }

  void addBackward(const AttentionOptions &given) {
    auto options =
        sharedOptions<frontend::graph::SDPA_backward_attributes>(given);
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
  const CudnnProblem &problem;
};

/// What a plan must not do.
std::vector<NumericalNote_t> listBarredNotes(const CudnnProblem &problem) {
  std::vector<NumericalNote_t> notes;
  if (std::holds_alternative<ConvolutionOptions>(problem.options))
    notes = {NumericalNote_t::DOWN_CONVERT_INPUTS,
             NumericalNote_t::REDUCED_PRECISION_REDUCTION, NumericalNote_t::FFT,
             NumericalNote_t::WINOGRAD};
  // They would round f32 to TF32.
  if (problem.dtype == fb::DType::F32)
    notes.push_back(NumericalNote_t::TENSOR_CORE);
  if (problem.deterministic)
    notes.push_back(NumericalNote_t::NONDETERMINISTIC);
  return notes;
}

} // namespace

CudnnGraph::CudnnGraph(const CudnnProblem &problem)
    : graph(std::make_shared<frontend::graph::Graph>()) {
  std::visit(GraphBuilder(*graph, problem), problem.options);
}

CudnnGraph::CudnnGraph(cudnnHandle_t handle, const CudnnProblem &problem)
    : CudnnGraph(problem) {
  choosePlan(handle, problem);
}

CudnnGraph::CudnnGraph(const std::string &card, const CudnnProblem &problem)
    : CudnnGraph(problem) {
  auto properties = std::make_shared<frontend::DeviceProperties>();
  checkFrontend(properties->deserialize({card.begin(), card.end()}),
                "describe this card");
  graph->set_device_properties(properties);
  choosePlan(nullptr, problem);
}

void CudnnGraph::choosePlan(cudnnHandle_t handle, const CudnnProblem &problem) {
  const char *action = std::holds_alternative<AttentionOptions>(problem.options)
                           ? "run this attention"
                           : "run this convolution";
  checkFrontend(graph->validate(), action);
  checkFrontend(graph->build_operation_graph(handle), action);
  checkFrontend(graph->create_execution_plans(
                    {frontend::HeurMode_t::A, frontend::HeurMode_t::FALLBACK}),
                action);
  graph->deselect_numeric_notes(listBarredNotes(problem));
  frontend::error_t failure(frontend::error_code_t::GRAPH_NOT_SUPPORTED,
                            "it offers no plan");
  for (int64_t index = 0; index < graph->get_execution_plan_count() &&
                          workspaceBytes > problem.reservedBytes;
       ++index) {
    if (frontend::error_t built = graph->build_plan_at_index(index);
        built.is_bad()) {
      failure = built;
      continue;
    }
    int64_t needed = 0;
    checkFrontend(graph->get_workspace_size_plan_at_index(index, needed),
                  "size its workspace");
    if (std::cmp_less(needed, workspaceBytes)) {
      plan = index;
      workspaceBytes = needed;
    }
  }
  if (plan < 0)
    checkFrontend(failure, action);
}

void CudnnGraph::enqueue(cudnnHandle_t handle,
                         std::unordered_map<int64_t, void *> addresses,
                         void *workspace) const {
  checkFrontend(
      graph->execute_plan_at_index(handle, addresses, workspace, plan),
      "launch this plan");
}

} // namespace quipc::runtime::cuda
