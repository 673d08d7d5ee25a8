//===- ChooseFp8.cpp - Which products run in FP8 --------------------------===//

#include "quipc/Passes.h"
#include "quipc/Transforms/StepEditor.h"

namespace quipc {
#define GEN_PASS_DEF_CHOOSEFP8PASS
#include "quipc/Passes.h.inc"
} // namespace quipc

namespace {
struct ChooseFp8Pass : quipc::impl::ChooseFp8PassBase<ChooseFp8Pass> {
  void runOnOperation() override {
    getOperation().emitError("FP8 is not supported yet");
    signalPassFailure();
  }
};
} // namespace
