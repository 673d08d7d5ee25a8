#include "quipc/Passes.h"

namespace quipc {
#define GEN_PASS_DEF_SCALELOSSPASS
#include "quipc/Passes.h.inc"
} // namespace quipc

namespace {
struct ScaleLossPass : quipc::impl::ScaleLossPassBase<ScaleLossPass> {
  using Base::Base;

  void runOnOperation() override {
    getOperation().emitError("this pass is not implemented");
    signalPassFailure();
  }
};
} // namespace
