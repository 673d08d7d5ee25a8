//===- Shards.h - Computes on a rank's share of a tensor --------*- C++ -*-===//

#ifndef QUIPC_SHARDING_SHARDS_H
#define QUIPC_SHARDING_SHARDS_H

#include "dialects/Quip/ShardOps.h"
#include "quipc/Transforms/StepEditor.h"

namespace quipc {

inline quip::Sharding getSharding(mlir::ModuleOp module) {
  quip::ShardingAttr level = quip::kSharding.get(module);
  return level ? level.getValue() : quip::Sharding::None;
}

inline void setSharding(mlir::ModuleOp module, quip::Sharding level) {
  if (level == quip::Sharding::None)
    quip::kSharding.remove(module);
  else
    quip::kSharding.set(module,
                        quip::ShardingAttr::get(module.getContext(), level));
}

/// How many bytes of gathers may be under way ahead of their uses, or of
/// scatters behind theirs, where the largest has `largestBytes`.
inline int64_t getBytesInFlight(int64_t largestBytes) {
  return std::min<int64_t>(largestBytes, 256 << 20);
}

/// Makes `state` this rank's shard of what it was.
void shard(quip::StateOp state, int64_t ranks);

/// The shard of the ranks' sum of `whole`.
mlir::Value scatterSum(quip::TensorBuilder &b, mlir::Value whole,
                       int64_t ranks);

/// Lets code be built for whole tensors, whether or not their states are
/// sharded. What is elementwise or row-wise is then computed on shards, and a
/// gather that nothing else needs is left dead.
class ShardBuilder {
public:
  ShardBuilder(quip::TensorBuilder &b, StepEditor &editor)
      : b(b), editor(editor) {}

  mlir::Value read(quip::StateOp state);
  void write(quip::StateOp state, mlir::Value whole);
  /// The same value, of which each rank computes only its shard.
  mlir::Value share(mlir::Value whole);

private:
  mlir::Value getShard(mlir::Value whole);
  mlir::Value buildShard(mlir::Value whole);

  quip::TensorBuilder &b;
  StepEditor &editor;
  llvm::DenseMap<mlir::Value, mlir::Value> shards;
};

/// Where gathered tensors are only needed in 16 bits, gathers that instead.
/// With `scalarsAgree`, each of the function's scalars is equal on all ranks.
void roundBeforeGathering(mlir::func::FuncOp function, StepEditor &editor,
                          bool scalarsAgree);

} // namespace quipc

#endif // QUIPC_SHARDING_SHARDS_H
