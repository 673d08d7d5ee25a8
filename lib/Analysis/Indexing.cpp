//===- Indexing.cpp - Which elements an op reads --------------------------===//

#include "quipc/Analysis/Indexing.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

Index quipc::getOperandIndex(Operation *op, unsigned operand,
                             ArrayRef<IndexExpr> index) {
  ArrayRef<int64_t> shape = shapeOf(op->getOperand(operand));
  if (auto reshape = dyn_cast<ReshapeOp>(op))
    return delinearize(linearize(index, shapeOf(reshape)), shape);

  Index result(index);
  if (auto transpose = dyn_cast<TransposeOp>(op)) {
    for (auto [dim, source] : llvm::enumerate(transpose.getPermutation()))
      result[source] = index[dim];
  } else if (auto slice = dyn_cast<SliceOp>(op)) {
    result[slice.getDim()] =
        index[slice.getDim()] * slice.getStep() + slice.getStart();
  } else if (auto concat = dyn_cast<ConcatOp>(op)) {
    for (Value earlier : concat.getInputs().take_front(operand))
      result[concat.getDim()] =
          result[concat.getDim()] - shapeOf(earlier)[concat.getDim()];
  }
  for (auto [coordinate, size] : llvm::zip_equal(result, shape))
    if (size == 1)
      coordinate = 0;
  return result;
}

std::optional<StridedLayout> quipc::getLayoutIn(Value view, Value base) {
  StridedLayout layout = StridedLayout::dense(shapeOf(view));
  Index index = getVariables(shapeOf(view));
  for (; view != base; view = view.getDefiningOp()->getOperand(0))
    index = getOperandIndex(view.getDefiningOp(), 0, index);
  IndexExpr position = linearize(index, shapeOf(base));

  layout.offset = position.getConstant();
  for (auto [stride, size] : llvm::zip(layout.strides, layout.shape))
    if (size != 1)
      stride = 0;
  for (const auto &[digit, factor] : position.getTerms()) {
    if (!digit.isVariable())
      return std::nullopt;
    layout.strides[digit.variable] = factor;
  }
  return layout;
}

std::optional<StridedLayout> quipc::getLibraryLayout(OpOperand &operand,
                                                     Value base) {
  std::optional<StridedLayout> layout = getLayoutIn(operand.get(), base);
  if (!layout || !cast<LibraryOpInterface>(operand.getOwner())
                      .acceptLayout(operand.getOperandNumber(), *layout))
    return std::nullopt;
  return layout;
}

Value quipc::stripViews(Value value) {
  while (isView(value.getDefiningOp()))
    value = value.getDefiningOp()->getOperand(0);
  return value;
}

Value quipc::stripReshapes(Value value) {
  while (auto reshape = value.getDefiningOp<ReshapeOp>())
    value = reshape.getInput();
  return value;
}

Value quipc::getAccumulator(Value result) {
  if (auto scatter = result.getDefiningOp<ScatterAddOp>())
    return scatter.getInput();
  auto call = result.getDefiningOp<LibraryOpInterface>();
  OpOperand *operand = call ? call.getInPlaceOperand() : nullptr;
  Operation *before = operand ? operand->get().getDefiningOp() : nullptr;
  return before && before->getName() == call->getName() && before->hasOneUse()
             ? operand->get()
             : Value();
}

ReductionDomain::ReductionDomain(ReduceOp op) {
  ArrayRef<int64_t> input = shapeOf(op.getInput()), result = shapeOf(op);
  int64_t lastReduced = -1;
  for (int64_t dim : llvm::seq(rankOf(op))) {
    if (input[dim] == 1)
      continue;
    reducesRows = result[dim] == 1;
    if (reducesRows)
      lastReduced = dim;
  }

  // Kept dimensions that come before a reduced one, the reduced ones, the rest.
  auto getPart = [&](int64_t dim) {
    return dim > lastReduced ? 2 : input[dim] != result[dim] ? 1 : 0;
  };
  order = llvm::to_vector<4>(llvm::seq(rankOf(op)));
  llvm::sort(order, [&](int64_t lhs, int64_t rhs) {
    return std::pair(getPart(lhs), lhs) < std::pair(getPart(rhs), rhs);
  });
  std::array<int64_t, 3> parts = {1, 1, 1};
  for (int64_t dim : order) {
    sizes.push_back(input[dim]);
    parts[getPart(dim)] *= input[dim];
  }
  chunk = reducesRows ? 1 : parts[1];
  rows = parts[0] * chunk;
  columns = reducesRows ? parts[1] : parts[2];
}

Index ReductionDomain::getInputIndex(const IndexExpr &position) const {
  Index walked = delinearize(position, sizes), index(order.size());
  for (auto [dim, coordinate] : llvm::zip_equal(order, walked))
    index[dim] = coordinate;
  return index;
}

//===----------------------------------------------------------------------===//
// LinearValues
//===----------------------------------------------------------------------===//

std::optional<IndexExpr> LinearValues::evaluate(Value value,
                                                ArrayRef<IndexExpr> index) {
  std::optional<IndexExpr> form = getForm(value);
  if (!form)
    return std::nullopt;
  IndexExpr result = form->getConstant();
  for (const auto &[digit, factor] : form->getTerms())
    result = result + index[digit.variable] * factor;
  return result;
}

std::optional<IndexExpr> LinearValues::getForm(Value value) {
  if (isFloat(value) || !value.getDefiningOp())
    return std::nullopt;
  if (auto known = forms.find(value); known != forms.end())
    return known->second;
  std::optional<IndexExpr> form = computeForm(value.getDefiningOp());

  // Values that wrap are not linear, and small ones cannot overflow a product
  // here.
  auto element = cast<IntegerType>(elementOf(value));
  bool isSigned = !element.isUnsigned() && element.getWidth() > 1;
  int64_t limit = int64_t(1) << std::min(element.getWidth() - isSigned, 31U);
  auto isLinear = [](const IndexExpr::Term &term) {
    return term.digit.isVariable();
  };
  if (form && (!llvm::all_of(form->getTerms(), isLinear) ||
               form->getMax() >= limit || form->getConstant() < -limit ||
               form->getMin() < (isSigned ? -limit : 0)))
    form.reset();
  return forms[value] = form;
}

/// The result, if the range of the operands' difference settles it.
static std::optional<IndexExpr> decide(Comparison comparison,
                                       const IndexExpr &difference) {
  auto holds = [&](int64_t sign) {
    std::array results = {sign == 0, sign != 0, sign < 0,
                          sign <= 0, sign > 0,  sign >= 0};
    return results[static_cast<size_t>(comparison)];
  };
  int64_t min = difference.getMin(), max = difference.getMax();
  if (holds(min) != holds(max) ||
      holds(min) != holds(std::clamp<int64_t>(0, min, max)))
    return std::nullopt;
  return IndexExpr(holds(min));
}

std::optional<IndexExpr> LinearValues::computeConcat(ConcatOp op) {
  int64_t dim = op.getDim();
  Value longest = *llvm::max_element(op.getInputs(), [&](Value lhs, Value rhs) {
    return shapeOf(lhs)[dim] < shapeOf(rhs)[dim];
  });
  // Extend the longest piece, and see whether all others lie on it.
  int64_t longestStart = 0;
  for (Value piece : llvm::make_range(op.getInputs().begin(),
                                      llvm::find(op.getInputs(), longest)))
    longestStart += shapeOf(piece)[dim];
  int64_t start = -longestStart;
  for (Value piece : op.getInputs()) {
    Index index = getVariables(shapeOf(piece));
    index[dim] = index[dim] + start;
    if (!getForm(piece) || getForm(piece) != evaluate(longest, index))
      return std::nullopt;
    start += shapeOf(piece)[dim];
  }
  Index index = getVariables(shapeOf(op));
  index[dim] = index[dim] - longestStart;
  return evaluate(longest, index);
}

std::optional<IndexExpr> LinearValues::computeForm(Operation *op) {
  Value result = op->getResult(0);
  Index index = getVariables(shapeOf(result));
  if (std::optional<int64_t> constant = matchInteger(result))
    return IndexExpr(*constant);
  if (isa<IotaOp>(op))
    return linearize(index, shapeOf(result));
  if (isView(op))
    return evaluate(op->getOperand(0), getOperandIndex(op, 0, index));
  if (auto concat = dyn_cast<ConcatOp>(op))
    return computeConcat(concat);

  std::optional<IndexExpr> lhs =
      op->getNumOperands() ? getForm(op->getOperand(0)) : std::nullopt;
  if (!lhs)
    return std::nullopt;
  if (isa<ConvertOp, CheckIndexOp>(op))
    return lhs;
  if (isa<NegOp>(op))
    return *lhs * -1;
  if (lhs->isConstant() && isa<GatherOp>(op))
    return lhs;
  if (lhs->isConstant() && isa<CumsumOp>(op))
    return (index.back() + 1) * lhs->getConstant();
  if (lhs->isConstant() && isa<SelectOp>(op))
    return getForm(op->getOperand(lhs->getConstant() ? 1 : 2));

  std::optional<IndexExpr> rhs =
      op->getNumOperands() == 2 ? getForm(op->getOperand(1)) : std::nullopt;
  if (!rhs)
    return std::nullopt;
  if (isa<AddOp>(op))
    return *lhs + *rhs;
  if (isa<SubOp>(op))
    return *lhs - *rhs;
  if (isa<MulOp>(op) && (lhs->isConstant() || rhs->isConstant()))
    return lhs->isConstant() ? *rhs * lhs->getConstant()
                             : *lhs * rhs->getConstant();
  if (auto compare = dyn_cast<CompareOp>(op))
    return decide(compare.getComparison(), *lhs - *rhs);
  return std::nullopt;
}
