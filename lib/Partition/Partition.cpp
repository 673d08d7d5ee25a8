#include "quipc/Passes.h"

namespace quipc {
#define GEN_PASS_DEF_PARTITIONPASS
#include "quipc/Passes.h.inc"
} // namespace quipc

namespace {
struct PartitionPass : quipc::impl::PartitionPassBase<PartitionPass> {
  using Base::Base;

  void runOnOperation() override {
    getOperation().emitError("this pass is not implemented");
    signalPassFailure();
  }
};
} // namespace
