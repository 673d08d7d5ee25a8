//===- DeviceSearch.h - Trial plans for one device --------------*- C++ -*-===//

#ifndef QUIPC_LIB_PIPELINE_DEVICESEARCH_H
#define QUIPC_LIB_PIPELINE_DEVICESEARCH_H

#include "Phases.h"
#include "Plan.h"

namespace quipc {

struct Trial {
  bool fits() const { return excess <= 0; }
  bool isFasterThan(const Trial &other) const {
    return estimateWork(*packed) < estimateWork(*other.packed);
  }
  bool beats(const Trial &other) const { return fits() && isFasterThan(other); }
  /// What the temporaries take, and what the budget leaves for them.
  int64_t getTemporaries() const {
    return use.arena + quip::kBorrowedBytes.getOr(*packed, 0);
  }
  int64_t getRoom() const { return getTemporaries() - excess; }
  /// What would be too much even without an arena.
  int64_t getFixedExcess() const { return excess - use.arena; }

  MemoryLimits limits;
  mlir::OwningOpRef<mlir::ModuleOp> packed;
  MemoryUse use;
  int64_t excess = 0;
  Movable movable = {};
};

/// Plans one device's differentiated module.
class DeviceSearch {
public:
  DeviceSearch(mlir::ModuleOp differentiated, size_t device,
               const CompileOptions &options, StateLayout layout)
      : differentiated(differentiated), device(device), options(options),
        layout(layout) {}

  mlir::FailureOr<Trial> plan(MemoryLimits limits);

  /// Weight gradients wait only if that takes memory which is to spare.
  mlir::FailureOr<Trial> packPromptly(MemoryLimits limits);

  mlir::FailureOr<Trial> pack(mlir::OwningOpRef<mlir::ModuleOp> module,
                              MemoryLimits limits);

  /// Recomputes ever more, until the arena fits in `room` or stops shrinking,
  /// or the step is no faster than a `rival`.
  mlir::FailureOr<Trial> squeeze(MemoryLimits limits, int64_t room,
                                 const Trial *rival = nullptr);

  /// Recomputes all that helps, if `trial` does not fit.
  mlir::FailureOr<Trial> insist(mlir::FailureOr<Trial> trial);

  /// Recomputation aims at an estimate, and may leave room that it can give
  /// back.
  mlir::FailureOr<Trial> relax(Trial best);

  /// Only fusion shows whether a residual sum can be computed inside each of
  /// its readers.
  mlir::FailureOr<Trial> tryFusingChains(Trial best);

  /// Gives decoded weights the spare room, and then more of the arena's for as
  /// long as they save more time than the recomputation costs.
  mlir::FailureOr<Trial> keepDecoded(Trial best);

private:
  mlir::ModuleOp differentiated;
  size_t device;
  const CompileOptions &options;
  StateLayout layout;
  mlir::OwningOpRef<mlir::ModuleOp> optimized;
  int64_t optimizedFor = 0;
  Movable movable;
};

} // namespace quipc

#endif // QUIPC_LIB_PIPELINE_DEVICESEARCH_H
