//===- SpelledAttention.cpp - Attention written as GEMMs and a softmax ----===//

#include "SpelledAttention.h"
#include "Formulas.h"
#include "quipc/Analysis/Indexing.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

static constexpr size_t kMostSteps = 24;

/// Whether it only regroups the matrices of a batch, or changes their type.
static bool keepsMatrices(Operation *op) {
  if (!isa<ReshapeOp, ConvertOp>(op))
    return false;
  Value input = op->getOperand(0), result = op->getResult(0);
  return isFloat(input) && isFloat(result) &&
         shapeOf(input).take_back(2) == shapeOf(result).take_back(2);
}

static Value stripRegrouping(Value value) {
  while (value.getDefiningOp() && keepsMatrices(value.getDefiningOp()))
    value = value.getDefiningOp()->getOperand(0);
  return value;
}

static bool isSameAlongRows(Value value) {
  Index index = getVariables(shapeOf(value));
  unsigned column = index.size() - 1;
  for (Operation *op;
       isView(op = value.getDefiningOp()) || isa_and_nonnull<ConvertOp>(op);
       value = op->getOperand(0))
    index = getOperandIndex(op, 0, index);
  return llvm::none_of(index, [&](const IndexExpr &coordinate) {
    return coordinate.uses(column);
  });
}

/// Finds the GEMM from which elementwise ops lead to `scores`, and appends
/// their operands on that way, last first. Nothing else may need what lies on
/// it, but for `scores` itself if it `mayBeShared`.
static MatmulOp findScoring(Value scores, SmallVectorImpl<OpOperand *> &way,
                            bool mayBeShared = false) {
  Operation *op = scores.getDefiningOp();
  if (!op || !(mayBeShared || scores.hasOneUse()) || !isFloat(scores) ||
      way.size() == kMostSteps)
    return {};
  if (auto product = dyn_cast<MatmulOp>(op))
    return rankOf(product) == 3 ? product : MatmulOp();
  if (!keepsMatrices(op) &&
      (!op->hasTrait<OpTrait::Elementwise>() || isa<StopGradientOp>(op)))
    return {};
  for (OpOperand &operand : op->getOpOperands()) {
    way.push_back(&operand);
    if (MatmulOp product = findScoring(operand.get(), way))
      return product;
    way.pop_back();
  }
  return {};
}

/// The same from a softmax. What is subtracted from a whole row, such as its
/// maximum, changes nothing. A last column that is joined on is the `sink`.
static MatmulOp findScoring(SoftmaxOp softmax,
                            SmallVectorImpl<OpOperand *> &way, Value &sink) {
  Value scores = softmax.getInput();
  auto shift = stripRegrouping(scores).getDefiningOp<SubOp>();
  bool isShifted = shift && isSameAlongRows(shift.getRhs());
  if (isShifted)
    scores = stripRegrouping(shift.getLhs());
  auto joined = stripRegrouping(scores).getDefiningOp<ConcatOp>();
  if (!joined)
    return findScoring(scores, way, isShifted);
  sink = joined.getInputs().back();
  return joined.getInputs().size() == 2 &&
                 joined.getDim() == rankOf(joined) - 1 &&
                 shapeOf(sink).back() == 1
             ? findScoring(joined.getInputs().front(), way)
             : MatmulOp();
}

/// Finds the GEMM that takes the weights of all `keys`, after at most one
/// dropout.
static MatmulOp findMixing(Value weights, int64_t keys, DropoutOp &dropout) {
  while (weights.hasOneUse()) {
    Operation *user = *weights.user_begin();
    if (auto product = dyn_cast<MatmulOp>(user))
      return product.getLhs() == weights && rankOf(product) == 3 &&
                     shapeOf(weights).back() == keys && !product.getAddend()
                 ? product
                 : MatmulOp();
    auto draw = dyn_cast<DropoutOp>(user);
    auto slice = dyn_cast<SliceOp>(user);
    bool dropsSink = slice && slice.getDim() == rankOf(slice) - 1 &&
                     slice.getStart() == 0 && slice.getStep() == 1;
    if (draw && !dropout && !draw.getAddsNoise() && !draw.getKey())
      dropout = draw;
    else if (!keepsMatrices(user) && !dropsSink)
      break;
    weights = user->getResult(0);
  }
  return {};
}

namespace {
/// What happens to the scores.
struct Step {
  OperationName name;
  /// Null stands for the score.
  SmallVector<Value, 3> operands;
};
} // namespace

static Value buildStep(TensorBuilder &b, const Step &step, Value score,
                       ValueRange &terms) {
  OperationState state(b.location, step.name);
  Value term;
  bool isF16 = false;
  for (Value operand : step.operands) {
    if (operand) {
      term = std::exchange(terms, terms.drop_front()).front();
      isF16 = elementOf(term).isF16();
      term = isFloat(term) ? b.convert(term, elementOf(score)) : term;
    }
    state.addOperands(operand ? term : score);
  }
  state.addTypes(score.getType());
  Operation *own = b.builder.create(state);
  score = own->getResult(0);
  if (!isa<AddOp>(own) || !isF16)
    return score;
  // In f16 the lowest penalty absorbs a score, as that of f32 does there.
  Value rounded = b.widen(b.convert(score, b.builder.getF16Type()));
  return b.select(b.compare(Comparison::Le, term, kHidingPenalty), rounded,
                  score);
}

static void setSteps(AttentionOp op, MatmulOp scoring,
                     ArrayRef<OpOperand *> way) {
  SmallVector<Step> steps;
  if (scoring.getAddend())
    steps.push_back({OperationName(AddOp::getOperationName(), op.getContext()),
                     {Value(), scoring.getAddend()}});
  for (OpOperand *score : llvm::reverse(way)) {
    if (keepsMatrices(score->getOwner()))
      continue;
    steps.push_back(
        {score->getOwner()->getName(), score->getOwner()->getOperands()});
    steps.back().operands[score->getOperandNumber()] = Value();
  }
  Inserter b(op);
  for (const Step &step : steps)
    for (Value operand : step.operands)
      if (operand)
        op.getTermsMutable().append(
            b.reshape(operand, AnyAttention(op).getScoreShape()));
  setScoreChange(op, [&](TensorBuilder &inside, ValueRange arguments) {
    Value score = arguments.front();
    ValueRange terms = arguments.drop_front();
    for (const Step &step : steps)
      score = buildStep(inside, step, score, terms);
    return SmallVector{score};
  });
}

/// [batch, length, heads, size], from a batch of [length, size] matrices.
static Value toHeads(Inserter &b, Value matrices, ArrayRef<int64_t> scores) {
  return b.swapDims(
      b.reshape(matrices, {scores[0], scores[1], shapeOf(matrices).end()[-2],
                           shapeOf(matrices).back()}),
      1, 2);
}

static Value transposeKeys(Inserter &b, Value keys) {
  Value transposed = stripReshapes(keys);
  return b.transposeMatrix(shapeOf(transposed).take_back(2) ==
                                   shapeOf(keys).take_back(2)
                               ? transposed
                               : keys);
}

/// Whether all that it holds are numbers of the type `element`.
static bool fitsIn(Value value, Type element) {
  while (isView(value.getDefiningOp()))
    value = value.getDefiningOp()->getOperand(0);
  auto convert = value.getDefiningOp<ConvertOp>();
  return elementOf(value) == element ||
         (convert &&
          isExactConversion(elementOf(convert.getInput()), elementOf(value)) &&
          fitsIn(convert.getInput(), element));
}

/// One that loses nothing. A model may widen its queries and keys only to get
/// f32 scores, which the kernels have anyway.
static Type chooseElement(MatmulOp scoring, MatmulOp mixing) {
  Type ofValues = elementOf(mixing.getRhs()),
       ofKeys = elementOf(scoring.getRhs());
  if (fitsIn(scoring.getLhs(), ofValues) && fitsIn(scoring.getRhs(), ofValues))
    return ofValues;
  Builder builder(scoring);
  return ofKeys.isF64() || ofValues.isF64() ? builder.getF64Type()
                                            : builder.getF32Type();
}

std::optional<SpelledAttention> SpelledAttention::match(SoftmaxOp softmax) {
  SmallVector<OpOperand *> way;
  DropoutOp dropout;
  Value sink;
  MatmulOp scoring = findScoring(softmax, way, sink),
           mixing = scoring ? findMixing(softmax, shapeOf(scoring)[2], dropout)
                            : MatmulOp();
  if (!mixing)
    return std::nullopt;
  int64_t heads = rankOf(softmax) > 3 ? shapeOf(softmax).end()[-3] : 1;
  Shape scores = {shapeOf(scoring)[0] / heads, heads, shapeOf(scoring)[1],
                  shapeOf(scoring)[2]};

  Inserter b(mixing);
  b.location = softmax.getLoc();
  Type element = chooseElement(scoring, mixing);
  auto take = [&](Value matrices) {
    return toHeads(b, b.convert(matrices, element), scores);
  };
  Value query = take(scoring.getLhs()),
        key = take(transposeKeys(b, scoring.getRhs())),
        value = take(mixing.getRhs());
  if (sink)
    sink = b.convert(b.reshape(sink, ArrayRef(scores).drop_back()),
                     elementOf(query).isF64() ? elementOf(query)
                                              : b.builder.getF32Type());
  auto op = AttentionOp::create(
      b.builder, b.location, query, key, value, /*scale=*/1.0,
      dropout ? dropout.getProbability().convertToDouble() : 0,
      dropout ? dropout.getStream() : 0);
  if (sink)
    op.getSinkMutable().assign(sink);
  op.setBlindIsNan(true);
  setSteps(op, scoring, way);
  return SpelledAttention{op, mixing};
}

void SpelledAttention::replace() {
  Inserter b(mixing);
  mixing.replaceAllUsesWith(
      b.convert(b.reshape(b.swapDims(attention, 1, 2), shapeOf(mixing)),
                elementOf(mixing)));
}
