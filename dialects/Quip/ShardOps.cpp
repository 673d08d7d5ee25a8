//===- ShardOps.cpp - Between tensors and the ranks' shards ---------------===//

#include "dialects/Quip/ShardOps.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

#define GET_OP_CLASSES
#include "dialects/Quip/ShardOps.cpp.inc"

static int64_t countRanks(Operation *op) {
  return kRanks.getOr(op->getParentOfType<ModuleOp>(), 1);
}

LogicalResult AllGatherOp::verify() {
  if (rankOf(getInput()) != 1 ||
      countRanks(*this) * sizeOf(getInput()) < sizeOf(*this))
    return emitOpError("needs flat shards that cover its result");
  return success();
}

LogicalResult ReduceScatterOp::verify() {
  if (rankOf(getInput()) != 1 || rankOf(*this) != 1 ||
      countRanks(*this) * sizeOf(*this) != sizeOf(getInput()))
    return emitOpError("needs a flat input of one shard for each rank");
  return success();
}

DimensionRule AllGatherOp::getDimensionRule() { return {}; }
bool AllGatherOp::acceptLayout(unsigned, StridedLayout &layout) {
  return layout.isDense();
}
Arithmetic AllGatherOp::getArithmetic() { return {0, elementOf(*this)}; }
double AllGatherOp::getBackwardCost(ArrayRef<bool> wanted) { return wanted[0]; }
int64_t AllGatherOp::getWorkspaceBytes() { return 0; }

DimensionRule ReduceScatterOp::getDimensionRule() { return {}; }
bool ReduceScatterOp::acceptLayout(unsigned, StridedLayout &layout) {
  return layout.isDense();
}
Arithmetic ReduceScatterOp::getArithmetic() { return {0, elementOf(*this)}; }
double ReduceScatterOp::getBackwardCost(ArrayRef<bool> wanted) {
  return wanted[0];
}
int64_t ReduceScatterOp::getWorkspaceBytes() { return 0; }
