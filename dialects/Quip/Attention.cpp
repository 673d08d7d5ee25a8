//===- Attention.cpp - What the attention ops share -----------------------===//

#include "dialects/Quip/Attention.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

std::optional<AnyAttention> AnyAttention::ofFused(Operation *op) {
  if (auto forward = dyn_cast<FusedAttentionOp>(op))
    return forward;
  if (auto backward = dyn_cast<FusedAttentionBackwardOp>(op))
    return backward;
  return std::nullopt;
}

Band AnyAttention::getBand() const {
  Band band = window ? Band{window->front(), window->back()} : Band();
  return band.intersect({.highest = causal ? 0 : Band::kFar});
}

Shape AnyAttention::getScoreShape() const {
  ArrayRef<int64_t> shape = shapeOf(query);
  return {shape[0], shape[2], shape[1], shapeOf(key)[1]};
}

target::Attention AnyAttention::getSizes() const {
  Shape scores = getScoreShape();
  return {.batches = scores[0],
          .heads = scores[1],
          .keyHeads = shapeOf(key)[2],
          .queries = scores[2],
          .keys = scores[3],
          .size = shapeOf(key)[3],
          .valueSize = shapeOf(value)[3],
          .hasBias = false,
          .hasDropout = dropout != 0,
          .deterministic = TargetAttr::of(op).getDeterministic()};
}

void AttentionOp::build(OpBuilder &builder, OperationState &state, Value query,
                        Value key, Value value, double scale, double dropout,
                        int64_t stream) {
  Shape shape(shapeOf(query));
  shape.back() = shapeOf(value).back();
  build(builder, state, typeOf(query).clone(shape), query, key, value,
        /*terms=*/{}, /*sink=*/{}, APFloat(scale), /*causal=*/false,
        /*window=*/{}, APFloat(dropout), /*blind_is_nan=*/false, stream);
}

SmallVector<Type> quip::getScoreArguments(const AnyAttention &attention) {
  Builder b(attention.op);
  Type element = elementOf(attention.query);
  SmallVector<Type> types = {isHalf(element) ? b.getF32Type() : element};
  for (Value term : attention.terms)
    types.push_back(elementOf(term));
  if (!isa<AttentionOp>(attention.op))
    types.push_back(b.getI1Type());
  for (Type &type : types)
    type = RankedTensorType::get({}, type);
  return types;
}

void quip::setScoreChange(const AnyAttention &attention,
                          ScoreChangeBuilder build) {
  Location location = attention.op->getLoc();
  Region old;
  old.takeBody(attention.change);
  Block &body = attention.change.emplaceBlock();
  for (Type type : getScoreArguments(attention))
    body.addArgument(type, location);
  auto builder = OpBuilder::atBlockEnd(&body);
  TensorBuilder b(builder, location);
  YieldOp::create(builder, location, build(b, body.getArguments()));
  for (Operation &step : llvm::make_early_inc_range(llvm::reverse(body)))
    if (step.use_empty() && !isa<YieldOp>(step))
      step.erase();
}

void quip::setMask(AttentionOp op, Value mask) {
  if (!mask)
    return;
  op.getTermsMutable().assign(mask);
  setScoreChange(op, [](TensorBuilder &b, ValueRange arguments) {
    Value score = arguments[0], term = arguments[1];
    return SmallVector<Value>{
        isFloat(term) ? b.add(score, b.convert(term, elementOf(score)))
                      : b.select(term, score, kHiddenScore)};
  });
}

Value quip::applyFormula(TensorBuilder &b, Value value, ArrayRef<int64_t> shape,
                         IRMapping &mapping) {
  if (Value known = mapping.lookupOrNull(value))
    return known;
  Operation *step = value.getDefiningOp();
  for (Value operand : step->getOperands())
    applyFormula(b, operand, shape, mapping);
  Operation *own = b.builder.clone(*step, mapping);
  own->setLoc(b.location);
  Value result = own->getResult(0);
  result.setType(typeOf(value).clone(shape));
  if (auto constant = dyn_cast<ConstantOp>(own)) {
    constant.setValueAttr(cast<DenseElementsAttr>(constant.getValue())
                              .resizeSplat(typeOf(result)));
  } else if (SmallVector<Value> folded;
             succeeded(b.builder.tryFold(own, folded)) && !folded.empty()) {
    own->erase();
    result = folded.front();
  }
  mapping.map(value, result);
  return result;
}
