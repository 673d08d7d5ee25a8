#include "quipc/Passes.h"

namespace quipc {
#define GEN_PASS_DEF_VERIFYLINKSPASS
#include "quipc/Passes.h.inc"
} // namespace quipc

namespace {
struct VerifyLinksPass : quipc::impl::VerifyLinksPassBase<VerifyLinksPass> {
  using Base::Base;

  void runOnOperation() override {
    getOperation().emitError("this pass is not implemented");
    signalPassFailure();
  }
};
} // namespace
