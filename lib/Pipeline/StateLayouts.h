//===- StateLayouts.h - What a budget may change in the state ---*- C++ -*-===//

#ifndef QUIPC_LIB_PIPELINE_STATELAYOUTS_H
#define QUIPC_LIB_PIPELINE_STATELAYOUTS_H

#include "quipc/Pipeline/Pipeline.h"

namespace quipc {

/// The bytes that a device could still give up, of each kind.
struct Movable {
  int64_t idle = 0, copies = 0, frozen = 0, optimizer = 0;
};

/// For a device's module that is optimized.
Movable measureMovable(mlir::ModuleOp device, const CompileOptions &options);

/// A trainer's state outlives its programs, so all of them need the same one.
struct StateLayout {
  bool operator==(const StateLayout &) const = default;

  std::string print() const;
  static std::optional<StateLayout> parse(llvm::StringRef text);

  /// Frees that many bytes more if it can, those that cost the least time
  /// first.
  StateLayout tighten(Movable movable, int64_t bytes) const;
  /// Frees all that it can.
  StateLayout exhaust(Movable movable) const;

  /// Whether fp32 weights have lasting 16-bit copies.
  bool keepsCopies = true;
  /// For `quip-place-on-host`.
  int64_t idleBytes = 0, frozenBytes = 0, optimizerBytes = 0;
};

} // namespace quipc

#endif // QUIPC_LIB_PIPELINE_STATELAYOUTS_H
