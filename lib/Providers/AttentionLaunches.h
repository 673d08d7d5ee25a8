//===- AttentionLaunches.h - Launches of attention's kernels ----*- C++ -*-===//

#ifndef QUIPC_LIB_PROVIDERS_ATTENTIONLAUNCHES_H
#define QUIPC_LIB_PROVIDERS_ATTENTIONLAUNCHES_H

#include "dialects/Quip/Attention.h"
#include "kernels/AttentionArguments.h"
#include "quipc/Providers/KernelArguments.h"

namespace quipc {

/// Whether cuDNN runs this pass of a fused attention. It never runs one pass
/// alone if there is dropout, whose numbers are its own.
bool isForDnn(const quip::AnyAttention &op);

/// How one family of kernels divides a call's work and its workspace.
class AttentionPlan {
public:
  enum class Family { Cpu, Portable, Hopper, HopperJoint };

  AttentionPlan(const quip::AnyAttention &op, Family family);

  int64_t getWorkspaceBytes() const;
  /// None if the kernels cannot address the call's tensors.
  mlir::FailureOr<std::vector<Offer>> offer(qexec::CallOp call) const;

private:
  using Pass = attention::Pass;
  class Launcher;

  attention::Tiling tileForHopper(Pass pass) const;
  attention::Tiling getTiling(Pass pass) const;
  int64_t countJobs(Pass pass) const;
  int64_t countQueryTiles() const;
  /// The joint kernel's tiles of sums for the keys, and so for the values.
  int64_t countKeySums() const;
  bool isHopper() const {
    return family == Family::Hopper || family == Family::HopperJoint;
  }
  int countSms() const;
  /// A short forward pass gains less from a counter of jobs than the launch
  /// that resets it would take.
  bool needsTickets() const;
  void divideWork();
  /// Tells `place` the offset of each field of `args` that lies in the
  /// workspace, and gives its size.
  int64_t divideWorkspace(
      const attention::Arguments &args,
      llvm::function_ref<void(const void *field, int64_t offset)> place) const;

  quip::AnyAttention op;
  Family family;
  llvm::SmallVector<Pass> passes;
  /// Rounded up to whole panels.
  int keySize, valueSize;
  /// All but the addresses.
  attention::Arguments numbers = {};
};

} // namespace quipc

#endif // QUIPC_LIB_PROVIDERS_ATTENTIONLAUNCHES_H
