#include "quipc/Format/Operands.h"

namespace quipc::fb {
namespace {

using enum Operand::Use;

struct Lister {
  void add(const Region &region, Operand::Use use) {
    operands.push_back({region, nullptr, use});
  }

  template <typename... Views>
  void addViews(Operand::Use use, const Views &...views) {
    for (const ViewT *view : {views.get()...})
      if (view)
        operands.push_back({*view->region, view, use});
  }

  void add(const AttentionT &call) {
    addViews(Read, call.query, call.key, call.value, call.bias, call.seed,
             call.grad_output);
    addViews(call.grad_output ? Read : Written, call.output, call.stats);
    addViews(Written, call.grad_query, call.grad_key, call.grad_value);
    add(*call.workspace, Workspace);
  }

  void add(const ConvolutionT &call) {
    addViews(call.computed == Computed::Input ? Written : Read, call.input);
    addViews(call.computed == Computed::Filter ? Written : Read, call.filter);
    addViews(call.computed == Computed::Output ? Written : Read, call.output);
    add(*call.workspace, Workspace);
  }

  void add(const OperationUnion &operation) {
    switch (operation.type) {
    case Operation::NONE:
      return;
    case Operation::Launch: {
      const LaunchT &launch = *operation.AsLaunch();
      for (size_t index = 0; index < launch.operands.size(); ++index)
        add(launch.operands[index], index < launch.inputs ? Read : Written);
      return;
    }
    case Operation::Matmul: {
      const MatmulT &call = *operation.AsMatmul();
      addViews(Read, call.lhs, call.rhs, call.addend, call.lhs_scales,
               call.rhs_scales);
      addViews(Written, call.result);
      return add(*call.workspace, Workspace);
    }
    case Operation::Attention:
      return add(*operation.AsAttention());
    case Operation::Convolution:
      return add(*operation.AsConvolution());
    case Operation::Send:
      return add(*operation.AsSend()->data, Read);
    case Operation::Receive:
      return add(*operation.AsReceive()->data, Written);
    case Operation::AllReduce:
      return addViews(Written, operation.AsAllReduce()->data);
    case Operation::AllGather:
      add(*operation.AsAllGather()->shard, Read);
      return add(*operation.AsAllGather()->whole, Written);
    case Operation::ReduceScatter:
      addViews(Read, operation.AsReduceScatter()->whole);
      return addViews(Written, operation.AsReduceScatter()->shard);
    case Operation::Agree:
      return add(*operation.AsAgree()->votes, Written);
    case Operation::HostCopy:
      add(*operation.AsHostCopy()->source, Read);
      return add(*operation.AsHostCopy()->destination, Written);
    case Operation::Choice:
      for (const auto &alternative : operation.AsChoice()->alternatives)
        for (const auto &step : alternative->steps)
          add(step->operation);
    }
  }

  std::vector<Operand> operands;
};

} // namespace

std::vector<Operand> listOperands(const OperationUnion &operation) {
  Lister lister;
  lister.add(operation);
  return std::move(lister.operands);
}

bool overlap(const Region &one, const Region &other) {
  return one.segment() == other.segment() &&
         one.offset() < other.offset() + other.bytes() &&
         other.offset() < one.offset() + one.bytes();
}

} // namespace quipc::fb
