//===- LowerFp8.cpp - Products of 8-bit operands --------------------------===//

#include "quipc/Passes.h"
#include "quipc/Transforms/StepEditor.h"

namespace quipc {
#define GEN_PASS_DEF_LOWERFP8PASS
#include "quipc/Passes.h.inc"
} // namespace quipc

namespace {
struct LowerFp8Pass : quipc::impl::LowerFp8PassBase<LowerFp8Pass> {
  void runOnOperation() override {
    getOperation().emitError("FP8 is not supported yet");
    signalPassFailure();
  }
};
} // namespace
