//===- Masks.cpp - The masks in an attention's region ---------------------===//

#include "Masks.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

static bool isHiding(Value value) {
  return matchNumber(value).value_or(0) <= kHidingPenalty;
}

Masks::Masks(AttentionOp op)
    : terms(op.getTerms()), op(op), b(op),
      shape(AnyAttention(op).getScoreShape()) {
  shape[0] = shape[1] = 1;
  for (Value &term : terms) {
    if (auto broadcast = term.getDefiningOp<BroadcastOp>())
      term = broadcast.getInput();
    for (int64_t dim : {0, 1})
      shape[dim] = std::max(shape[dim], shapeOf(term)[dim]);
  }
  if (op.getChange().empty())
    return;
  body = &op.getChange().front();
  for (auto [argument, term] :
       llvm::zip(body->getArguments().drop_front(), terms))
    whole.map(argument, b.broadcast(term, shape));
  usesScore.insert(body->getArgument(0));
  for (Operation &step : body->without_terminator())
    if (llvm::any_of(step.getOperands(), [&](Value operand) {
          return usesScore.contains(operand);
        }))
      usesScore.insert(step.getResult(0));
  DenseSet<Value> seen;
  findGates(getChangedScore(op.getChange()), seen);
}

void Masks::findGates(Value value, DenseSet<Value> &seen) {
  if (!seen.insert(value).second)
    return;
  Operation *step = value.getDefiningOp();
  auto select = dyn_cast_or_null<SelectOp>(step);
  if (select && !usesScore.contains(select.getCondition()) &&
      llvm::any_of(select->getOperands().drop_front(), isHiding)) {
    Gate gate{value, select, isHiding(select.getOnFalse())};
    findGates(gate.getPassed(), seen);
    gates.push_back(gate);
  } else if (bool isLeaf =
                 !step || (isa<MulOp>(step) &&
                           llvm::any_of(step->getOperands(), isHiding));
             isLeaf && isFloat(value) && !usesScore.contains(value) &&
             mayBeMask(value)) {
    gates.push_back({value});
  } else if (step) {
    for (Value operand : step->getOperands())
      findGates(operand, seen);
  } else {
    hasBias |= !usesScore.contains(value);
  }
}

/// Whether the floats come from the batch or from a hiding constant, and from
/// no weight.
bool Masks::mayBeMask(Value floats) const {
  SetVector<Value> sources;
  sources.insert(floats);
  bool mayHide = false;
  for (size_t next = 0; next < sources.size(); ++next) {
    Value value = sources[next];
    if (!isFloat(value))
      continue;
    if (auto argument = dyn_cast<BlockArgument>(value)) {
      if (argument.getOwner()->getParentOp() != op)
        return false;
      sources.insert(terms[argument.getArgNumber() - 1]);
    } else if (auto read = value.getDefiningOp<ReadOp>()) {
      Role role = SymbolTable::lookupNearestSymbolFrom<StateOp>(
                      read, read.getStateAttr())
                      .getRole();
      if (role == Role::Parameter)
        return false;
      mayHide |= role == Role::Input;
    } else if (isa<LibraryOpInterface, AttentionOp>(value.getDefiningOp())) {
      return false;
    } else {
      mayHide |= isHiding(value);
      sources.insert_range(value.getDefiningOp()->getOperands());
    }
  }
  return mayHide;
}

Value Masks::buildOpen(Gate gate) {
  if (!gate.select)
    return b.compare(Comparison::Eq, applyFormula(b, gate.value, shape, whole),
                     0.0);
  Value condition = applyFormula(b, gate.select.getCondition(), shape, whole);
  return gate.opensOn ? condition : b.logicalNot(condition);
}

Value Masks::buildOpen() {
  Value open = buildBand();
  for (Gate gate : gates)
    open = open ? b.both(open, buildOpen(gate)) : buildOpen(gate);
  return open;
}

Value Masks::buildBand() {
  Band band = AnyAttention(op).getBand();
  Value key = b.iota(shape, 3), distance = b.sub(key, b.iota(shape, 2)), inside;
  for (auto [comparison, bound] : {std::pair(Comparison::Ge, band.lowest),
                                   {Comparison::Le, band.highest}}) {
    if (std::abs(bound) == Band::kFar)
      continue;
    Value holds = b.compare(comparison, distance, static_cast<double>(bound));
    inside = inside ? b.both(inside, holds) : holds;
  }
  return inside;
}

/// Whether a huge penalty in an operand stays one in the result.
static bool passesPenalties(Operation &step) {
  return isa<AddOp, SubOp, ConvertOp, SelectOp, MaxOp>(step) ||
         (isa<MulOp, DivOp>(step) && matchNumber(step.getOperand(1)));
}

Value Masks::buildPenalties() {
  Type wide = getElementTypeOrSelf(getScoreArguments(op).front());
  Value penalties = b.constant(shape, wide, 0);
  if (body) {
    IRMapping mapping = whole;
    mapping.map(op.getChange().getArgument(0), penalties);
    for (Operation &step : body->without_terminator())
      if (Value result = step.getResult(0);
          usesScore.contains(result) && !passesPenalties(step))
        mapping.map(result, b.constant(shape, elementOf(result), 0));
    penalties =
        applyFormula(b, getChangedScore(op.getChange()), shape, mapping);
  }
  Value band = buildBand();
  return band ? b.select(band, penalties, kHiddenScore) : penalties;
}

Value Masks::buildChange(TensorBuilder &inside, ValueRange arguments,
                         Value isOpen) const {
  IRMapping mapping;
  mapping.map(body->getArguments(), arguments);
  auto build = [&](Value value) {
    return applyFormula(inside, value, {}, mapping);
  };
  for (Gate gate : gates) {
    Value passed = gate.select ? build(gate.getPassed())
                               : inside.constant({}, elementOf(gate.value), 0);
    Value masked = build(gate.value);
    mapping.map(gate.value, inside.select(isOpen, passed, masked));
  }
  return build(body->getTerminator()->getOperand(0));
}

/// [batch or 1, rows, 4], valid for all heads.
static Value buildRowSpans(TensorBuilder &b, Value open, Value visible) {
  Shape shape(shapeOf(open));
  // A GPU compares f32 faster than i64.
  Type position = shape[3] < 1 << 24 ? Type(b.builder.getF32Type())
                                     : b.builder.getF64Type();
  Value column = b.convert(b.iota(shape, 3), position),
        next = b.add(column, 1.0);
  auto findEnd = [&](Value among) {
    return b.reduce(ReduceKind::Max, b.select(among, next, 0.0), {1, 3});
  };
  Value end = findEnd(open), isBefore = b.compare(Comparison::Lt, column, end);
  Value first = findEnd(b.both(isBefore, b.logicalNot(open)));
  Value isInRun = b.both(isBefore, b.compare(Comparison::Ge, column, first));
  Value isInRest = b.both(visible, b.logicalNot(isInRun));
  Value restFirst = b.reduce(
      ReduceKind::Min,
      b.select(isInRest, column, static_cast<double>(shape[3])), {1, 3});
  Value spans = b.concat({first, end, restFirst, findEnd(isInRest)}, 3);
  return b.reshape(b.convert(spans, b.builder.getI32Type()),
                   {shape[0], shape[2], 4});
}

Value quipc::buildSpans(TensorBuilder &b, Value open, Value visible) {
  Value ofQueries = buildRowSpans(b, open, visible);
  Value ofKeys =
      buildRowSpans(b, b.transposeMatrix(open), b.transposeMatrix(visible));
  return b.concat({ofQueries, ofKeys}, 1);
}
