//===- ExecOps.h - The qexec dialect ----------------------------*- C++ -*-===//

#ifndef QUIPC_DIALECTS_EXEC_EXECOPS_H
#define QUIPC_DIALECTS_EXEC_EXECOPS_H

#include "dialects/Quip/QuipOps.h"

#include "dialects/Exec/ExecDialect.h.inc"
#include "dialects/Exec/ExecEnums.h.inc"
#include "dialects/Exec/ExecInterfaces.h.inc"

#define GET_ATTRDEF_CLASSES
#include "dialects/Exec/ExecAttrs.h.inc"

#define GET_TYPEDEF_CLASSES
#include "dialects/Exec/ExecTypes.h.inc"

#define GET_OP_CLASSES
#include "dialects/Exec/ExecOps.h.inc"

namespace quipc::qexec {

/// Segments with fixed numbers. Each module tensor has one of its own after
/// these.
enum Segment : uint8_t {
  kStateSegment,
  kDerivedSegment,
  kInputsSegment,
  kStatusSegment,
  kArenaSegment,
  kHostArenaSegment,
  kHostStateSegment,
  kFirstModuleSegment
};

inline Segment getArenaOf(Space space) {
  return space == Space::Host ? kHostArenaSegment : kArenaSegment;
}

/// Every buffer but the parts of slabs and batches starts at a multiple of
/// this.
inline constexpr int64_t kBufferAlignment = 256;

/// The buffer under a command's operand.
inline BufferOp getBufferOf(mlir::Value view) {
  return view.getDefiningOp<ViewOp>().getBuffer().getDefiningOp<BufferOp>();
}

/// Whether they are one buffer, or both have places and share bytes.
bool overlap(BufferOp one, BufferOp other);

/// Where a view's elements lie in its buffer.
StridedLayout getLayoutOf(mlir::Value view);

/// Whether `op` waits for other devices or ranks.
inline bool isLink(mlir::Operation *op) {
  return llvm::isa<SendOp, ReceiveOp, AllReduceOp, AllGatherOp, ReduceScatterOp,
                   AgreeOp>(op);
}

struct Access {
  BufferOp buffer;
  bool writes;
};

/// What runs for `command` if no provider joins anything: itself and its
/// epilogue, or the commands of its plainest alternative.
llvm::SmallVector<mlir::Operation *> getSteps(mlir::Operation *command);

/// The effects of `command`, and of all the commands that it holds.
llvm::SmallVector<mlir::MemoryEffects::EffectInstance>
getEffects(mlir::Operation *command);

/// The buffers that those touch, leaving out empty ones.
llvm::SmallVector<Access> getAccesses(mlir::Operation *command);

} // namespace quipc::qexec

#endif // QUIPC_DIALECTS_EXEC_EXECOPS_H
