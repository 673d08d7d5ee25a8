//===- Shards.cpp - Computes on a rank's share of a tensor ----------------===//

#include "quipc/Sharding/Shards.h"
#include "quipc/Analysis/Indexing.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

/// In elements: enough for vector loads of 16-bit floats.
static constexpr int64_t kShardAlignment = 8;

static RankedTensorType getShardType(RankedTensorType whole, int64_t ranks) {
  return whole.clone(
      {llvm::divideCeilSigned(whole.getNumElements(), ranks * kShardAlignment) *
       kShardAlignment});
}

/// Flat, and with zeros to the end of the last shard.
static Value fillShards(TensorBuilder &b, Value whole, int64_t ranks) {
  int64_t size = ranks * getShardType(typeOf(whole), ranks).getNumElements();
  return b.pad(b.reshape(whole, {sizeOf(whole)}), 0, 0, size - sizeOf(whole));
}

/// The one element that fills `value`, or null.
static Value findFiller(Value value) {
  value = stripViews(value);
  return sizeOf(value) == 1 ? value : Value();
}

static bool isElementwise(Operation *op) {
  return op->hasTrait<OpTrait::Elementwise>();
}

/// The type of a shard as a block of whole rows, if it is one.
static RankedTensorType findBlockType(Value whole, int64_t ranks) {
  Shape shape(shapeOf(whole));
  if (shape.empty() || shape[0] % ranks != 0 ||
      sizeOf(whole) % (ranks * kShardAlignment) != 0)
    return {};
  shape[0] /= ranks;
  return typeOf(whole).clone(shape);
}

/// As where each block of a quantized moment has a scale.
static bool worksRowByRow(Operation *op, int64_t ranks) {
  return isa<ReduceOp, BroadcastOp>(op) &&
         findBlockType(op->getOperand(0), ranks) &&
         findBlockType(op->getResult(0), ranks) &&
         shapeOf(op->getOperand(0))[0] == shapeOf(op->getResult(0))[0];
}

void quipc::shard(StateOp state, int64_t ranks) {
  state.setWhole(state.getType());
  state.setType(getShardType(state.getType(), ranks));
}

Value quipc::scatterSum(TensorBuilder &b, Value whole, int64_t ranks) {
  return b.create<ReduceScatterOp>(getShardType(typeOf(whole), ranks),
                                   fillShards(b, whole, ranks));
}

Value ShardBuilder::read(StateOp state) {
  Value own = b.read(state);
  return state.getWhole() ? b.create<AllGatherOp>(*state.getWhole(), own) : own;
}

void ShardBuilder::write(StateOp state, Value whole) {
  b.write(state, state.getWhole() ? getShard(whole) : whole);
}

Value ShardBuilder::share(Value whole) {
  return b.create<AllGatherOp>(whole.getType(), getShard(whole));
}

Value ShardBuilder::getShard(Value whole) {
  if (Value known = shards.lookup(whole))
    return known;
  Value own = buildShard(whole);
  return shards[whole] = own;
}

Value ShardBuilder::buildShard(Value whole) {
  int64_t ranks = editor.getRanks();
  RankedTensorType type = getShardType(typeOf(whole), ranks);
  Operation *op = whole.getDefiningOp();
  if (auto gather = dyn_cast<AllGatherOp>(op))
    return gather.getInput();
  if (auto reshape = dyn_cast<ReshapeOp>(op))
    return getShard(reshape.getInput());
  if (auto constant = dyn_cast<ConstantOp>(op))
    return ConstantOp::create(
        b.builder, b.location,
        cast<DenseElementsAttr>(constant.getValue()).resizeSplat(type));
  if (Value filler = findFiller(whole))
    return b.broadcast(b.reshape(filler, {1}), type.getShape());
  if (isElementwise(op)) {
    IRMapping operands;
    for (Value operand : op->getOperands())
      operands.map(operand, getShard(operand));
    Value own = b.builder.clone(*op, operands)->getResult(0);
    own.setType(type);
    return own;
  }
  if (worksRowByRow(op, ranks)) {
    Value input = op->getOperand(0);
    IRMapping operands;
    operands.map(input, b.reshape(getShard(input),
                                  findBlockType(input, ranks).getShape()));
    Value own = b.builder.clone(*op, operands)->getResult(0);
    own.setType(findBlockType(whole, ranks));
    return b.reshape(own, type.getShape());
  }
  int64_t size = type.getNumElements();
  Value all = b.reshape(fillShards(b, whole, ranks), {ranks, size});
  return b.reshape(b.gather(all, b.broadcast(editor.readRank(b), {1, size}), 0),
                   {size});
}

void quipc::roundBeforeGathering(func::FuncOp function, StepEditor &editor,
                                 bool scalarsAgree) {
  // What is computed elementwise from gathered tensors and numbers alone.
  DenseSet<Value> fromShards;
  for (Operation &op : function.front()) {
    auto isFromShards = [&](Value value) { return fromShards.contains(value); };
    auto isAtHand = [&](Value value) {
      return isFromShards(value) || value.getDefiningOp<ConstantOp>() ||
             (scalarsAgree && findFiller(value));
    };
    if (isa<AllGatherOp>(op))
      fromShards.insert(op.getResult(0));
    if (!isElementwise(&op) || llvm::none_of(op.getOperands(), isFromShards) ||
        !llvm::all_of(op.getOperands(), isAtHand))
      continue;
    Value result = op.getResult(0);
    fromShards.insert(result);
    if (isa<ConvertOp>(op) && isHalf(elementOf(result)) &&
        bytesOf(result) < bytesOf(op.getOperand(0))) {
      Inserter b(&op);
      result.replaceAllUsesWith(ShardBuilder(b, editor).share(result));
    }
  }
  eraseDeadOps(function);
}
