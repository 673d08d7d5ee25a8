//===- Roots.cpp - The ops whose values are computed once -----------------===//

#include "Roots.h"

using namespace mlir;
using namespace quipc;

SmallVector<Value> quipc::findRootInputs(Operation *op) {
  SetVector<Value> reached(op->operand_begin(), op->operand_end());
  SmallVector<Value> inputs;
  for (size_t next = 0; next < reached.size(); ++next) {
    Operation *producer = reached[next].getDefiningOp();
    if (isRoot(producer))
      inputs.push_back(reached[next]);
    else
      reached.insert_range(producer->getOperands());
  }
  return inputs;
}

Operation *RootSequence::cloneOnLatest(Operation *op,
                                       DenseSet<Operation *> &visited) {
  for (Value operand : op->getOperands())
    if (Operation *producer = operand.getDefiningOp();
        !isRoot(producer) && visited.insert(producer).second)
      cloneOnLatest(producer, visited);

  // Roots that share an op go on sharing it, so that one kernel computes it
  // once.
  Operation *earlier = latest.lookupOrNull(op);
  auto isLatest = [&](Value operand, Value cloned) {
    return latest.lookup(operand) == cloned;
  };
  if (earlier && !isRoot(op) &&
      llvm::equal(op->getOperands(), earlier->getOperands(), isLatest))
    return earlier;
  // A block's clone would go without the arguments that are mapped already.
  op->walk([&](Block *block) {
    for (Value argument : block->getArguments())
      latest.erase(argument);
  });
  return builder.clone(*op, latest);
}

Operation *RootSequence::append(Operation *root) {
  DenseSet<Operation *> visited;
  return cloneOnLatest(root, visited);
}

void RootSequence::finish() {
  for (quip::WriteOp write :
       llvm::to_vector(function.getOps<quip::WriteOp>())) {
    append(write);
    write.erase();
  }
  eraseDeadOps(function);
}
