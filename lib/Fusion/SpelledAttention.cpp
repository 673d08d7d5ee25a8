//===- SpelledAttention.cpp - Attention written as GEMMs and a softmax ----===//

#include "SpelledAttention.h"
#include "AttentionMasks.h"
#include "dialects/Quip/ScoreChange.h"
#include "quipc/Analysis/Indexing.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

/// The lowest f16. A key with this penalty has no weight beside one without.
static constexpr double kHidingPenalty = -65504;
static constexpr size_t kMostSteps = 24;

/// Whether it only regroups the matrices of a batch, or changes their type.
static bool keepsMatrices(Operation *op) {
  if (!isa<ReshapeOp, ConvertOp>(op))
    return false;
  Value input = op->getOperand(0), result = op->getResult(0);
  return isFloat(input) && isFloat(result) &&
         shapeOf(input).take_back(2) == shapeOf(result).take_back(2);
}

/// Finds the GEMM from which elementwise ops lead to `scores`, and appends
/// their operands on that way, last first. Nothing else may need what lies on
/// it.
static MatmulOp findScoring(Value scores, SmallVectorImpl<OpOperand *> &way) {
  Operation *op = scores.getDefiningOp();
  if (!scores.hasOneUse() || !isFloat(scores) || way.size() == kMostSteps)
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

/// Finds the GEMM that takes the softmax's weights, after at most one dropout.
static MatmulOp findMixing(Value weights, DropoutOp &dropout) {
  while (weights.hasOneUse()) {
    Operation *user = *weights.user_begin();
    if (auto product = dyn_cast<MatmulOp>(user))
      return product.getLhs() == weights && rankOf(product) == 3 &&
                     !product.getAddend()
                 ? product
                 : MatmulOp();
    auto draw = dyn_cast<DropoutOp>(user);
    if (draw && !dropout && !draw.getAddsNoise() && !draw.getKey())
      dropout = draw;
    else if (!keepsMatrices(user))
      break;
    weights = user->getResult(0);
  }
  return {};
}

namespace {
/// Sorts what happens to the scores into the op's scale, its causal flag, one
/// mask, and the rest.
class ChangeBuilder {
public:
  /// With `takesPenalties`, a finite one under a causal mask hides keys too.
  ChangeBuilder(Inserter &b, AttentionOp op, Shape shape, bool takesPenalties)
      : b(b), op(op), shape(std::move(shape)), takesPenalties(takesPenalties) {}

  void addTerm(Value term) {
    std::optional<TwoLevels> levels = TwoLevels::match(b, toScores(term));
    if (matchNumber(term) != 0.0 &&
        (!levels || !hide(levels->visible, levels->penalty)))
      keep(OperationName(AddOp::getOperationName(), op.getContext()),
           {Value(), term});
  }

  void add(OpOperand &score) {
    Operation *step = score.getOwner();
    unsigned own = score.getOperandNumber();
    if (keepsMatrices(step))
      return;
    if (isa<AddOp>(step))
      return addTerm(step->getOperand(1 - own));
    if (isa<MulOp, DivOp>(step) && own == 0 && steps.empty() && !hasPenalty) {
      double number = matchNumber(step->getOperand(1)).value_or(0);
      if (number > 0 && std::isfinite(number)) {
        scale *= isa<MulOp>(step) ? number : 1 / number;
        return;
      }
    }
    if (auto select = dyn_cast<SelectOp>(step)) {
      Value condition = toScores(select.getCondition());
      if (hide(own == 1 ? condition : b.logicalNot(condition),
               matchNumber(step->getOperand(3 - own)).value_or(0)))
        return;
    }
    SmallVector<Value> operands = step->getOperands();
    operands[own] = Value();
    keep(step->getName(), operands);
  }

  /// False if the op's region cannot say it.
  bool finish() {
    SmallVector<Value> terms;
    for (const Step &step : steps)
      for (Value operand : step.operands)
        if (operand && !matchNumber(operand))
          terms.push_back(toScores(operand));
    if (visible)
      terms.push_back(visible);
    // A query whose keys all have a penalty still sees them. Only a causal mask
    // alone is sure to leave it one without.
    if (hasChangeAfterMask || (hasPenalty && !terms.empty()))
      return false;
    op.setScale(APFloat(scale));
    op.setCausal(isCausal);
    if (steps.empty()) {
      setMask(op, visible);
      return true;
    }
    setScoreChange(op, terms,
                   [&](TensorBuilder &inside, Value score, ValueRange own) {
                     return buildRegion(inside, score, own);
                   });
    return true;
  }

private:
  struct Step {
    OperationName name;
    /// Null stands for the score.
    SmallVector<Value, 3> operands;
  };

  Value toScores(Value term) { return b.reshape(term, shape); }

  bool hide(Value mask, double penalty) {
    MaskConditions conditions = MaskConditions::of(mask);
    bool isFinite = penalty != kHiddenScore;
    if (!(penalty <= kHidingPenalty) ||
        (isFinite &&
         (conditions.hasOthers || (conditions.hasCausal && !takesPenalties))))
      return false;
    hasPenalty |= isFinite && conditions.hasCausal;
    isCausal |= conditions.hasCausal;
    if (conditions.hasOthers)
      visible = visible ? b.both(visible, mask) : mask;
    return true;
  }

  void keep(OperationName name, ArrayRef<Value> operands) {
    // What is hidden stays so only under a sum.
    hasChangeAfterMask |= (isCausal || visible) &&
                          name.getStringRef() != AddOp::getOperationName();
    steps.push_back({name, SmallVector<Value, 3>(operands)});
  }

  Value buildRegion(TensorBuilder &inside, Value score, ValueRange terms) {
    Type wide = elementOf(score);
    for (const Step &step : steps) {
      OperationState state(op.getLoc(), step.name);
      for (Value operand : step.operands) {
        Value own = score;
        if (std::optional<double> number =
                operand ? matchNumber(operand) : std::nullopt)
          own = inside.constant({}, elementOf(operand), *number);
        else if (operand)
          own = std::exchange(terms, terms.drop_front()).front();
        state.addOperands(isFloat(own) ? inside.convert(own, wide) : own);
      }
      state.addTypes(score.getType());
      score = inside.builder.create(state)->getResult(0);
    }
    return visible ? inside.select(terms.front(), score, kHiddenScore) : score;
  }

  Inserter &b;
  AttentionOp op;
  Shape shape;
  SmallVector<Step> steps;
  Value visible;
  double scale = 1;
  bool takesPenalties, isCausal = false, hasPenalty = false,
                       hasChangeAfterMask = false;
};
} // namespace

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

std::optional<SpelledAttention> SpelledAttention::match(SoftmaxOp softmax) {
  SmallVector<OpOperand *> way;
  DropoutOp dropout;
  MatmulOp scoring = findScoring(softmax.getInput(), way),
           mixing = findMixing(softmax, dropout);
  if (!scoring || !mixing ||
      elementOf(scoring.getLhs()) != elementOf(mixing.getRhs()))
    return std::nullopt;
  int64_t heads = rankOf(softmax) > 3 ? shapeOf(softmax).end()[-3] : 1;
  Shape scores = {shapeOf(scoring)[0] / heads, heads, shapeOf(scoring)[1],
                  shapeOf(scoring)[2]};

  Inserter b(mixing);
  b.location = softmax.getLoc();
  Value query = toHeads(b, scoring.getLhs(), scores),
        key = toHeads(b, transposeKeys(b, scoring.getRhs()), scores),
        value = toHeads(b, mixing.getRhs(), scores);
  Shape shape(shapeOf(query));
  shape.back() = shapeOf(value).back();
  auto op = AttentionOp::create(
      b.builder, b.location, typeOf(query).clone(shape), query, key, value,
      ValueRange(), APFloat(1.0), /*causal=*/false,
      dropout ? dropout.getProbability() : APFloat(0.0),
      dropout ? dropout.getStream() : 0);

  Inserter before(op);
  for (bool takesPenalties : {true, false}) {
    ChangeBuilder change(before, op, scores, takesPenalties);
    if (scoring.getAddend())
      change.addTerm(scoring.getAddend());
    for (OpOperand *score : llvm::reverse(way))
      change.add(*score);
    if (change.finish())
      return SpelledAttention{op, mixing};
  }
  return std::nullopt;
}

void SpelledAttention::replace() {
  Inserter b(mixing);
  Value output = b.swapDims(attention, 1, 2);
  // The softmax of a row that is all hidden is NaN.
  if (!attention.getTerms().empty())
    output = b.select(buildSeesAny(b, attention), output,
                      std::numeric_limits<double>::quiet_NaN());
  mixing.replaceAllUsesWith(
      b.convert(b.reshape(output, shapeOf(mixing)), elementOf(mixing)));
}
