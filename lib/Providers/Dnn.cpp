//===- Dnn.cpp - Attention and convolutions by cuDNN ----------------------===//
//
// The CPU's runtime has loops in their place, with the same limits.
//
//===----------------------------------------------------------------------===//

#include "AttentionLaunches.h"
#include "BuiltIn.h"
#include "quipc/Providers/Addresses.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

static fb::AttentionT describeAttentionCall(qexec::CallOp call,
                                            const Addresses &addresses) {
  AttentionTensors tensors(call);
  fb::AttentionT attention;
  attention.query = addresses.getView(tensors.query);
  attention.key = addresses.getView(tensors.key);
  attention.value = addresses.getView(tensors.value);
  attention.seed = addresses.getView(tensors.seed);
  attention.output = addresses.getView(tensors.output);
  attention.stats = addresses.getView(tensors.stats);
  attention.grad_output = addresses.getView(tensors.gradOutput);
  attention.grad_query = addresses.getView(tensors.gradQuery);
  attention.grad_key = addresses.getView(tensors.gradKey);
  attention.grad_value = addresses.getView(tensors.gradValue);
  attention.workspace = addresses.getWorkspace(call);
  AnyAttention op = *AnyAttention::ofFused(call.getOp());
  attention.scale = static_cast<float>(op.scale);
  attention.dropout = static_cast<float>(op.dropout);
  attention.causal = op.causal;
  return attention;
}

static fb::ConvolutionT describeConvolutionCall(qexec::CallOp call,
                                                const Addresses &addresses) {
  auto op = cast<ConvolutionOp>(call.getOp());
  auto getView = [&](Value tensor) {
    return addresses.getView(findTensor(call, tensor));
  };
  auto [input, filter, output] = op.getTensors();
  fb::ConvolutionT convolution;
  convolution.computed = static_cast<fb::Computed>(op.getKind());
  convolution.input = getView(input);
  convolution.filter = getView(filter);
  convolution.output = getView(output);
  convolution.workspace = addresses.getWorkspace(call);
  convolution.stride = op.getStride();
  convolution.padding = op.getPadding();
  convolution.dilation = op.getDilation();
  convolution.groups = op.getGroups();
  return convolution;
}

namespace {
struct Dnn : Provider {
  static constexpr StringLiteral kName = "dnn";
  using Provider::Provider;

  int64_t getWorkspaceBytes(LibraryOpInterface other) override {
    std::optional<AnyAttention> op = AnyAttention::ofFused(other);
    if (!op || !isForDnn(*op))
      return 0;
    auto getBytes = isa<FusedAttentionOp>(*other)
                        ? target::getForwardWorkspaceBytes
                        : target::getBackwardWorkspaceBytes;
    return getBytes(target.findCard().getGeneration(), op->getSizes());
  }

  FailureOr<std::vector<Offer>> offer(Steps steps, SymbolTable &) override {
    std::optional<AnyAttention> op =
        AnyAttention::ofFused(cast<qexec::CallOp>(steps.front()).getOp());
    return op ? std::vector<Offer>(isForDnn(*op))
              : offerLibraryCall<ConvolutionOp>(steps);
  }

  void describe(qexec::CallOp call, const Addresses &addresses,
                fb::OperationUnion &operation) override {
    if (isa<ConvolutionOp>(*call.getOp()))
      operation.Set(describeConvolutionCall(call, addresses));
    else
      operation.Set(describeAttentionCall(call, addresses));
  }
};
} // namespace

void quipc::registerDnn(DialectRegistry &registry) {
  Providers::add<Dnn>(registry);
}
