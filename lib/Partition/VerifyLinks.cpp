//===- VerifyLinks.cpp - Proves the devices free of deadlock --------------===//
//
// Only links wait for other devices, and `qexec-verify-races` proves that a
// device runs its links in order. Each channel has one sender and one receiver,
// so no timing can change what a link waits for: if one run ends, all do.
//
// An all-reduce, all-gather or reduce-scatter is in that order too. It waits
// for the same command of other ranks, which run the same programs and so reach
// it.
//
//===----------------------------------------------------------------------===//

#include "dialects/Quip/QuipOps.h"
#include "quipc/Partition/Simulation.h"
#include "quipc/Passes.h"
#include "quipc/Support/Stages.h"

namespace quipc {
#define GEN_PASS_DEF_VERIFYLINKSPASS
#include "quipc/Passes.h.inc"
} // namespace quipc

using namespace mlir;
using namespace quipc;

namespace {
struct VerifyLinksPass : quipc::impl::VerifyLinksPassBase<VerifyLinksPass> {
  void runOnOperation() override {
    markAllAnalysesPreserved();
    SetVector<StringRef> programs;
    for (ModuleOp device : getDeviceModules(getOperation()))
      for (func::FuncOp program : device.getOps<func::FuncOp>())
        programs.insert(program.getName());
    for (StringRef program : programs)
      if (failed(simulate(getOperation(), program)))
        return signalPassFailure();
  }
};
} // namespace
