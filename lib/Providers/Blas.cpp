//===- Blas.cpp - GEMMs by cuBLASLt, or OpenBLAS on the CPU ---------------===//

#include "BuiltIn.h"
#include "dialects/Quip/Fp8Ops.h"
#include "quipc/Providers/Addresses.h"

using namespace mlir;
using namespace quipc;

namespace {
struct Blas : Provider {
  static constexpr StringLiteral kName = "blas";
  using Provider::Provider;

  FailureOr<std::vector<Offer>> offer(Steps steps, SymbolTable &) override {
    // cuBLASLt scales rows only on some cards, and in some releases.
    auto scaled = dyn_cast<quip::ScaledMatmulOp>(
        *cast<qexec::CallOp>(steps.front()).getOp());
    if (scaled && scaled.scalesRows() &&
        target.getBackend() == quip::Backend::Cuda)
      return std::vector<Offer>();
    return offerLibraryCall<quip::MatmulOp, quip::ScaledMatmulOp>(steps);
  }

  void describe(qexec::CallOp call, const Addresses &addresses,
                fb::OperationUnion &operation) override {
    GemmTensors tensors(call);
    fb::MatmulT matmul;
    matmul.lhs = addresses.getView(tensors.lhs);
    matmul.rhs = addresses.getView(tensors.rhs);
    matmul.addend = addresses.getView(tensors.addend);
    matmul.result = addresses.getView(tensors.result);
    matmul.lhs_scales = addresses.getView(tensors.lhsScales);
    matmul.rhs_scales = addresses.getView(tensors.rhsScale);
    matmul.workspace = addresses.getWorkspace(call);
    operation.Set(std::move(matmul));
  }
};
} // namespace

void quipc::registerBlas(DialectRegistry &registry) {
  Providers::add<Blas>(registry);
}
