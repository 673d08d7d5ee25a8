//===- Stages.h - What passes record of a partitioned step ------*- C++ -*-===//
//
// A stage is a stretch of the forward pass on one device. A loss function runs
// in phases: with S stages, phase s is the forward pass of stage s, and phase
// 2 (S - 1) - s its backward pass. The last stage does both in one phase.
//
//===----------------------------------------------------------------------===//

#ifndef QUIPC_SUPPORT_STAGES_H
#define QUIPC_SUPPORT_STAGES_H

#include "mlir/IR/BuiltinOps.h"

namespace quipc {

/// On the module: the device of each stage, and each stage's module paths.
inline constexpr llvm::StringLiteral kStageDevicesAttr = "quip.stage_devices";
inline constexpr llvm::StringLiteral kStageModulesAttr = "quip.stage_modules";
/// On the split module: [sender, receiver, bytes, slots] for each channel.
inline constexpr llvm::StringLiteral kChannelsAttr = "quip.channels";
/// On a device's module: the bytes of its channels' slots.
inline constexpr llvm::StringLiteral kLinkBytesAttr = "quip.link_bytes";

/// On a parameter: the one on an earlier device that it must stay equal to.
inline constexpr llvm::StringLiteral kReplicaOfAttr = "quip.replica_of";
/// On the copy that a function works on in place of a module buffer.
inline constexpr llvm::StringLiteral kCopyOfAttr = "quip.copy_of";

/// On a device's state: its place among the states before the split.
inline constexpr llvm::StringLiteral kNumberAttr = "quip.number";

/// On a device's function: its channel states, in the order of their use.
inline constexpr llvm::StringLiteral kLinksAttr = "quip.links";
/// On a device's loss function: phase, micro-batch, phase, micro-batch, ...
inline constexpr llvm::StringLiteral kScheduleAttr = "quip.schedule";
/// On the same: the most micro-batches that are begun and not finished.
inline constexpr llvm::StringLiteral kInFlightAttr = "quip.in_flight";
/// On a read that receives from another device. The ops that follow belong to
/// that phase of the function, and no pass may move one to another.
inline constexpr llvm::StringLiteral kPhaseAttr = "quip.phase";
/// On an expanded program: first command, phase and micro-batch of each part.
inline constexpr llvm::StringLiteral kPartsAttr = "qexec.parts";

/// The commands of one function call, or of one phase of it.
struct ProgramPart {
  /// The phase of whatever is not a loss function.
  static constexpr int64_t kNoPhase = -1;

  int64_t firstCommand, phase, microBatch;
};

struct Channel {
  int64_t sender, receiver, bytes, slots;
};

/// Each device's module. A module that was not split is its only device's.
llvm::SmallVector<mlir::ModuleOp> getDeviceModules(mlir::ModuleOp module);
llvm::SmallVector<int64_t> getStageDevices(mlir::ModuleOp module);
llvm::SmallVector<Channel> getChannels(mlir::ModuleOp module);
/// At least one.
llvm::SmallVector<ProgramPart> getParts(mlir::Operation *program);

inline int64_t getBackwardPhase(int64_t stage, int64_t stages) {
  return 2 * (stages - 1) - stage;
}
inline int64_t getStageOfPhase(int64_t phase, int64_t stages) {
  return std::min(phase, getBackwardPhase(phase, stages));
}

/// An integer attribute of `op`.
int64_t getCount(mlir::Operation *op, llvm::StringRef name, int64_t otherwise);

} // namespace quipc

#endif // QUIPC_SUPPORT_STAGES_H
