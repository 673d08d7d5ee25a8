//===- InlineTerms.cpp - Masks and biases stay formulas -------------------===//

#include "Formulas.h"
#include "quipc/Analysis/Indexing.h"

#include <deque>

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

static constexpr unsigned kQueryAndKey = 0b1100;
static constexpr int kDeepest = 32;

/// A bit for each dimension of the scores along which `index` varies.
static unsigned findDims(const Index &index) {
  unsigned dims = 0;
  for (unsigned dim : llvm::seq(4U))
    for (const IndexExpr &coordinate : index)
      dims |= coordinate.uses(dim) << dim;
  return dims;
}

namespace {
/// An element of a tensor, for each score.
struct Node {
  Value value;
  Index index;
  /// Those that lead from `value` to the scores' shape, last first.
  SmallVector<Operation *> views;
  /// Along which it varies.
  unsigned dims = 0;
  /// Without them it is a constant, or is read from memory.
  SmallVector<const Node *, 3> operands;
};

class Expansion {
public:
  Expansion(AttentionOp op, int depth)
      : op(op), scores(AnyAttention(op).getScoreShape()) {
    for (Value term : op.getTerms())
      addLeaves(
          roots.emplace_back(visit(term, getVariables(scores), {}, depth)));
  }

  size_t countTerms() const { return leaves.size(); }

  void apply() {
    Inserter b(op);
    op.getTermsMutable().assign(
        llvm::map_to_vector(leaves, [&](const Node *leaf) {
          return b.broadcast(buildSmallest(b, *leaf), scores);
        }));
    Block &old = op.getChange().front();
    setScoreChange(op, [&](TensorBuilder &inside, ValueRange arguments) {
      DenseMap<const Node *, Value> scalars;
      for (auto [leaf, argument] : llvm::zip(leaves, arguments.drop_front()))
        scalars[leaf] = argument;
      IRMapping mapping;
      mapping.map(old.getArgument(0), arguments.front());
      for (auto [term, root] :
           llvm::zip(old.getArguments().drop_front(), roots))
        mapping.map(term, buildScalar(inside, root, scalars));
      return SmallVector<Value>{applyFormula(
          inside, old.getTerminator()->getOperand(0), {}, mapping)};
    });
  }

private:
  const Node *visit(Value value, Index index, SmallVector<Operation *> views,
                    int depth) {
    for (; isView(value.getDefiningOp()); value = views.back()->getOperand(0)) {
      views.push_back(value.getDefiningOp());
      index = getOperandIndex(views.back(), 0, index);
    }
    for (const Node &known : nodes)
      if (known.value == value && known.index == index)
        return &known;

    Operation *step = value.getDefiningOp();
    Node node{
        value, index, views, matchNumber(value) ? 0 : findDims(index), {}};
    if (depth > 0 && (node.dims & kQueryAndKey) == kQueryAndKey && step &&
        step->hasTrait<OpTrait::Elementwise>() && !isa<StopGradientOp>(step)) {
      node.dims = 0;
      for (Value operand : step->getOperands())
        node.dims |=
            node.operands.emplace_back(visit(operand, index, views, depth - 1))
                ->dims;
      if (isBetterStored(node))
        node.operands.clear();
    }
    return &nodes.emplace_back(std::move(node));
  }

  /// A vector is, and so is a costly function of what is as large.
  static bool isBetterStored(const Node &node) {
    auto isAsLarge = [&](const Node *operand) {
      return operand->operands.empty() && operand->dims == node.dims;
    };
    return (node.dims & kQueryAndKey) != kQueryAndKey ||
           (node.value.getDefiningOp()->hasTrait<SpecialFunction>() &&
            llvm::any_of(node.operands, isAsLarge));
  }

  void addLeaves(const Node *node) {
    if (!seen.insert(node).second)
      return;
    if (node->operands.empty() && !matchNumber(node->value))
      leaves.push_back(node);
    for (const Node *operand : node->operands)
      addLeaves(operand);
  }

  Value buildSmallest(Inserter &b, const Node &leaf) const {
    Shape shape = scores;
    for (unsigned dim : llvm::seq(4U))
      if (!(leaf.dims >> dim & 1))
        shape[dim] = 1;
    if (sizeOf(leaf.value) == llvm::product_of(shape) &&
        linearize(leaf.index, shapeOf(leaf.value)) ==
            linearize(getVariables(shape), shape))
      return b.reshape(leaf.value, shape);
    Value term = leaf.value;
    for (Operation *view : llvm::reverse(leaf.views))
      term = b.applyView(view, term);
    for (int64_t dim : llvm::seq(4))
      term = b.slice(term, dim, 0, shape[dim]);
    return term;
  }

  static Value buildScalar(TensorBuilder &b, const Node *node,
                           DenseMap<const Node *, Value> &scalars) {
    if (Value known = scalars.lookup(node))
      return known;
    IRMapping mapping;
    SmallVector<Value> operands =
        llvm::map_to_vector(node->operands, [&](const Node *operand) {
          return buildScalar(b, operand, scalars);
        });
    mapping.map(node->value.getDefiningOp()->getOperands(), operands);
    return scalars[node] = applyFormula(b, node->value, {}, mapping);
  }

  AttentionOp op;
  Shape scores;
  std::deque<Node> nodes;
  SmallVector<const Node *> roots, leaves;
  DenseSet<const Node *> seen;
};
} // namespace

void quipc::inlineTerms(AttentionOp op, size_t mostTerms) {
  if (op.getTerms().empty())
    return;
  for (int depth = kDeepest;; --depth)
    if (Expansion expansion(op, depth);
        depth == 0 || expansion.countTerms() <= mostTerms)
      return expansion.apply();
}

static bool isPositive(double number) {
  return number > 0 && std::isfinite(number);
}

/// The kernels take a row's maximum before they scale it.
static void moveScaleInside(AttentionOp op) {
  Block *old = op.getChange().empty() ? nullptr : &op.getChange().front();
  setScoreChange(op, [&](TensorBuilder &b, ValueRange arguments) {
    Value score = b.mul(arguments.front(), op.getScale().convertToDouble());
    if (!old)
      return SmallVector{score};
    IRMapping mapping;
    mapping.map(old->getArguments(), arguments);
    mapping.map(old->getArgument(0), score);
    return SmallVector{
        applyFormula(b, old->getTerminator()->getOperand(0), {}, mapping)};
  });
  op.setScale(APFloat(1.0));
}

static void takeFactors(AttentionOp op) {
  for (Value score = op.getChange().getArgument(0); score.hasOneUse();) {
    Operation *step = *score.user_begin();
    if (!isa<MulOp, DivOp>(step))
      return;
    bool isLeft = step->getOperand(0) == score;
    double number = matchNumber(step->getOperand(isLeft)).value_or(0);
    if (!isPositive(number) || (isa<DivOp>(step) && !isLeft))
      return;
    op.setScale(APFloat(op.getScale().convertToDouble() *
                        (isa<MulOp>(step) ? number : 1 / number)));
    step->getResult(0).replaceAllUsesWith(score);
    step->erase();
  }
}

void quipc::tidyChange(AttentionOp op) {
  if (!isPositive(op.getScale().convertToDouble()))
    moveScaleInside(op);
  if (op.getChange().empty())
    return;
  takeFactors(op);
  Block &body = op.getChange().front();
  for (unsigned term :
       llvm::reverse(llvm::seq<unsigned>(op.getTerms().size()))) {
    if (!body.getArgument(term + 1).use_empty())
      continue;
    body.eraseArgument(term + 1);
    op.getTermsMutable().erase(term);
  }
  if (op.getTerms().empty() &&
      getChangedScore(op.getChange()) == body.getArgument(0))
    Region().takeBody(op.getChange());
}
