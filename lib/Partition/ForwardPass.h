//===- ForwardPass.h - A loss function as a line to cut ---------*- C++ -*-===//
//
// An op is *placed* if it has to run on one stage: it brings the batch and the
// weights together, or follows an op that does. The others, such as masks,
// position tables and casts of weights, are computed wherever they are needed.
//
//===----------------------------------------------------------------------===//

#ifndef QUIPC_LIB_PARTITION_FORWARDPASS_H
#define QUIPC_LIB_PARTITION_FORWARDPASS_H

#include "quipc/Transforms/StepEditor.h"

namespace quipc {

/// The devices that the user gave to modules.
struct Pins {
  /// That of the innermost pinned module around `path`.
  std::optional<int64_t> lookup(llvm::StringRef path) const;

  llvm::StringMap<int64_t> devices;
};

/// Whether the module `path` is `outer` or lies inside it.
bool isWithin(llvm::StringRef path, llvm::StringRef outer);

/// Whether steps change `state`, so that it cannot simply be on every device.
bool needsHome(quip::StateOp state);

class ForwardPass {
public:
  /// A placed op that reads weights or is pinned, with the placed ops around
  /// it. Stages begin where units do.
  struct Unit {
    /// Its first op: of those since the last unit's weights, the one that the
    /// fewest bytes flow into.
    size_t begin = 0;
    llvm::SmallVector<quip::StateOp, 2> weights;
    std::optional<int64_t> pin;
    llvm::StringRef path;
    /// Of the values that later ops need from earlier ones.
    double crossingTime = 0;
    /// Forward and backward.
    double time = 0;
    int64_t savedBytes = 0;
  };

  ForwardPass(mlir::func::FuncOp function, StepEditor &editor,
              const Pins &pins);

  /// The weights that a value which is not placed is computed from.
  llvm::ArrayRef<quip::StateOp> getWeights(mlir::Value value) const;
  /// Whether `op` condenses weights to one number, as a penalty does. It runs
  /// where those weights are.
  bool isSummary(mlir::Operation *op) const { return summaries.contains(op); }

  /// The placed ops but the summaries, in order.
  std::vector<mlir::Operation *> ops;
  std::vector<Unit> units;

private:
  struct Dependence {
    llvm::SmallVector<quip::StateOp, 2> weights;
    bool isPlaced = false, usesBatch = false, trains = false;
  };

  void analyze(mlir::Operation *op, StepEditor &editor, const Pins &pins);
  void chooseBeginnings();
  void estimateCosts();
  bool trains(mlir::Value value) const {
    return dependences.at(value.getDefiningOp()).trains;
  }

  llvm::DenseMap<mlir::Operation *, Dependence> dependences;
  llvm::DenseSet<mlir::Operation *> summaries;
};

} // namespace quipc

#endif // QUIPC_LIB_PARTITION_FORWARDPASS_H
