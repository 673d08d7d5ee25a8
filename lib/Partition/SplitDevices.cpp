#include "quipc/Passes.h"

namespace quipc {
#define GEN_PASS_DEF_SPLITDEVICESPASS
#include "quipc/Passes.h.inc"
} // namespace quipc

namespace {
struct SplitDevicesPass : quipc::impl::SplitDevicesPassBase<SplitDevicesPass> {
  using Base::Base;

  void runOnOperation() override {
    getOperation().emitError("this pass is not implemented");
    signalPassFailure();
  }
};
} // namespace
