//===- ScoreChange.cpp - The region of an attention -----------------------===//

#include "dialects/Quip/ScoreChange.h"
#include "mlir/IR/IRMapping.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

SmallVector<Type> quip::getScoreArguments(AttentionOp op, ValueRange terms) {
  Type element = elementOf(op);
  SmallVector<Type> types = {RankedTensorType::get(
      {}, isHalf(element) ? Float32Type::get(op.getContext()) : element)};
  for (Value term : terms)
    types.push_back(RankedTensorType::get({}, elementOf(term)));
  return types;
}

void quip::setScoreChange(
    AttentionOp op, ValueRange terms,
    function_ref<Value(TensorBuilder &, Value, ValueRange)> build) {
  op.getTermsMutable().assign(terms);
  Region region;
  Block &body = region.emplaceBlock();
  for (Type type : getScoreArguments(op, op.getTerms()))
    body.addArgument(type, op.getLoc());
  op.getChange().takeBody(region);
  auto builder = OpBuilder::atBlockEnd(&body);
  TensorBuilder b(builder, op.getLoc());
  YieldOp::create(
      builder, op.getLoc(),
      build(b, body.getArgument(0), body.getArguments().drop_front()));
}

void quip::setMask(AttentionOp op, Value mask) {
  if (!mask) {
    Region none;
    op.getChange().takeBody(none);
    op.getTermsMutable().clear();
    return;
  }
  setScoreChange(op, mask, [](TensorBuilder &b, Value score, ValueRange terms) {
    return isFloat(terms[0])
               ? b.add(score, b.convert(terms[0], elementOf(score)))
               : b.select(terms[0], score, kHiddenScore);
  });
}

Value quip::getMask(AttentionOp op) {
  if (op.getTerms().size() != 1)
    return {};
  Block &body = op.getChange().front();
  Value score = body.getArgument(0), term = body.getArgument(1),
        changed = body.getTerminator()->getOperand(0);
  auto isTerm = [&](Value value) {
    auto convert = value.getDefiningOp<ConvertOp>();
    return isFloat(term) && (convert ? convert.getInput() : value) == term;
  };
  auto select = changed.getDefiningOp<SelectOp>();
  auto add = changed.getDefiningOp<AddOp>();
  bool hides = select && select.getCondition() == term &&
               select.getOnTrue() == score &&
               matchNumber(select.getOnFalse()) == kHiddenScore;
  bool adds = add && add.getLhs() == score && isTerm(add.getRhs());
  return hides || adds ? op.getTerms().front() : Value();
}

Value quip::applyScoreChange(TensorBuilder &b, AttentionOp op, Value scores,
                             ValueRange terms) {
  if (op.getChange().empty())
    return scores;
  Block &body = op.getChange().front();
  IRMapping whole;
  whole.map(body.getArgument(0), scores);
  whole.map(body.getArguments().drop_front(), terms);
  for (Operation &step : body.without_terminator()) {
    Value result = b.builder.clone(step, whole)->getResult(0);
    result.setType(typeOf(scores).clone(elementOf(result)));
    if (auto constant = result.getDefiningOp<ConstantOp>())
      constant.setValueAttr(cast<DenseElementsAttr>(constant.getValue())
                                .resizeSplat(typeOf(result)));
  }
  return whole.lookup(body.getTerminator()->getOperand(0));
}

Value quip::buildCausalMask(TensorBuilder &b, AttentionOp op) {
  Shape shape = {shapeOf(op.getQuery())[1], shapeOf(op.getKey())[1]};
  Value keys = b.iota(shape, 1);
  return b.compare(Comparison::Le, keys, b.iota(shape, 0));
}

SmallVector<Value> quip::getSmallestTerms(TensorBuilder &b, AttentionOp op) {
  SmallVector<Value> terms = op.getTerms();
  Shape shape = {1, 1, shapeOf(op.getQuery())[1], shapeOf(op.getKey())[1]};
  for (Value &term : terms) {
    if (auto broadcast = term.getDefiningOp<BroadcastOp>())
      term = broadcast.getInput();
    for (int64_t dim : {0, 1})
      shape[dim] = std::max(shape[dim], shapeOf(term)[dim]);
  }
  for (Value &term : terms)
    term = b.broadcast(term, shape);
  return terms;
}

Value quip::buildSeesAny(TensorBuilder &b, AttentionOp op) {
  SmallVector<Value> terms = getSmallestTerms(b, op);
  Value visible = terms.front();
  if (!getMask(op) || isFloat(visible)) {
    Value zeros = b.constant(shapeOf(visible),
                             elementOf(op.getChange().getArgument(0)), 0);
    visible = b.compare(Comparison::Ne, applyScoreChange(b, op, zeros, terms),
                        kHiddenScore);
  }
  if (op.getCausal())
    visible = b.both(visible, buildCausalMask(b, op));
  return b.reduceRows(ReduceKind::Max, visible);
}
