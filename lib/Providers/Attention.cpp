//===- Attention.cpp - Attention of every kind, on every card -------------===//
//
// kernels/Attention* have the kernels.
//
//===----------------------------------------------------------------------===//

#include "AttentionLaunches.h"
#include "BuiltIn.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;
using Family = AttentionPlan::Family;

namespace {
/// What both providers do, once they have a plan.
class AttentionProvider : public Provider {
public:
  using Provider::Provider;

  int64_t getWorkspaceBytes(LibraryOpInterface other) override {
    std::optional<AnyAttention> op = AnyAttention::ofFused(other);
    std::optional<Family> family =
        op ? choose(*op, Backend::Cuda) : std::nullopt;
    return family ? AttentionPlan(*op, *family).getWorkspaceBytes() : 0;
  }

  FailureOr<std::vector<Offer>> offer(Steps steps, SymbolTable &) override {
    auto call = cast<qexec::CallOp>(steps.front());
    std::optional<AnyAttention> op = AnyAttention::ofFused(call.getOp());
    std::optional<Family> family =
        op ? choose(*op, target.getBackend()) : std::nullopt;
    if (!family)
      return std::vector<Offer>();
    return AttentionPlan(*op, *family).offer(call);
  }

private:
  virtual std::optional<Family> choose(const AnyAttention &op,
                                       Backend backend) const = 0;
};

/// Whatever cuDNN does not run.
struct PortableAttention : AttentionProvider {
  static constexpr StringLiteral kName = "attention";
  using AttentionProvider::AttentionProvider;

  std::optional<std::string> findObstacle(Operation *other) override {
    auto op = dyn_cast<AttentionOp>(other);
    if (!op)
      return std::nullopt;
    if (!isHalf(elementOf(op)))
      return "fused attention needs a 16-bit type";
    for (Value heads : {op.getKey(), op.getValue()})
      if (int64_t size = shapeOf(heads).back();
          size % 8 != 0 || size > attention::largestHead)
        return "fused attention needs head sizes that are multiples of 8, up "
               "to " +
               std::to_string(attention::largestHead);
    // `quip-select-attention` may add one.
    if (op.getTerms().size() >= attention::mostTerms)
      return "fused attention changes the scores by at most " +
             std::to_string(attention::mostTerms - 1) + " tensors";
    if (op.getDropout().convertToDouble() == 1)
      return "fused attention cannot drop everything";
    return "";
  }

  std::optional<Family> choose(const AnyAttention &op,
                               Backend backend) const override {
    if (isForDnn(op))
      return std::nullopt;
    return backend == Backend::Cpu ? Family::Cpu : Family::Portable;
  }
};

struct HopperAttention : AttentionProvider {
  static constexpr StringLiteral kName = "hopper-attention";
  using AttentionProvider::AttentionProvider;

  std::optional<Family> choose(const AnyAttention &op,
                               Backend backend) const override {
    auto backward = dyn_cast<FusedAttentionBackwardOp>(op.op);
    auto pad = [](Value heads) {
      return llvm::alignTo(shapeOf(heads).back(), hopper::panelColumns);
    };
    if (backend != Backend::Cuda ||
        std::max(pad(op.key), pad(op.value)) > attention::largestHopperHead ||
        (backward && backward.getOfTerm()))
      return std::nullopt;
    // Sums in global memory have no fixed order.
    bool isJoint = backward && !target.getDeterministic() &&
                   pad(op.key) == pad(op.value) &&
                   pad(op.key) <= attention::joint::largestHead;
    return isJoint ? Family::HopperJoint : Family::Hopper;
  }
};
} // namespace

void quipc::registerAttention(DialectRegistry &registry) {
  Providers::add<PortableAttention>(registry);
  Providers::add<HopperAttention>(registry);
}
