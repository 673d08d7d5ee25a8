//===- Dnn.cpp - Attention and convolutions by cuDNN ----------------------===//
//
// The CPU's runtime has loops in their place, with the same limits.
//
//===----------------------------------------------------------------------===//

#include "BuiltIn.h"
#include "dialects/Quip/ScoreChange.h"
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
  attention.bias = addresses.getView(tensors.bias);
  attention.seed = addresses.getView(tensors.seed);
  attention.output = addresses.getView(tensors.output);
  attention.stats = addresses.getView(tensors.stats);
  attention.grad_output = addresses.getView(tensors.gradOutput);
  attention.grad_query = addresses.getView(tensors.gradQuery);
  attention.grad_key = addresses.getView(tensors.gradKey);
  attention.grad_value = addresses.getView(tensors.gradValue);
  attention.workspace = addresses.getWorkspace(call);
  attention.scale = tensors.scale;
  attention.dropout = tensors.dropout;
  attention.causal = tensors.causal;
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

  std::optional<std::string> findObstacle(Operation *other) override {
    auto op = dyn_cast<AttentionOp>(other);
    if (!op)
      return std::nullopt;
    if (!isHalf(elementOf(op)))
      return "fused attention needs a 16-bit type";
    Value mask = getMask(op);
    if (!mask && !op.getChange().empty())
      return "fused attention takes a mask, but no other change of the scores";
    if (mask && isFloat(mask))
      return "fused attention takes boolean masks, not additive ones";
    if (op.getDropout().convertToDouble() == 1)
      return "fused attention cannot drop everything";
    return target::findObstacle(target.findCard().getGeneration(),
                                describeAttention(op, mask));
  }

  FailureOr<std::vector<Offer>> offer(Steps steps, SymbolTable &) override {
    return offerLibraryCall<ConvolutionOp, FusedAttentionOp,
                            FusedAttentionBackwardOp>(steps);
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
