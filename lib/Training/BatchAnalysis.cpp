//===- BatchAnalysis.cpp - How values depend on a batch's rows ------------===//

#include "BatchAnalysis.h"
#include "dialects/Quip/QuantOps.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;
using Kind = BatchDependence::Kind;

BatchAnalysis::BatchAnalysis(Value loss, StepEditor &editor) {
  DenseSet<Operation *> needed = {loss.getDefiningOp()};
  for (Operation &op : llvm::reverse(*loss.getParentBlock())) {
    if (!needed.contains(&op))
      continue;
    ops.push_back(&op);
    for (Value operand : op.getOperands())
      needed.insert(operand.getDefiningOp());
  }
  std::reverse(ops.begin(), ops.end());
  for (Operation *op : ops)
    dependences[op->getResult(0)] = analyze(op, editor);
}

static int64_t countBefore(Value value, int64_t dim) {
  return ShapedType::getNumElements(shapeOf(value).take_front(dim));
}

/// The dimension that holds all the rows, perhaps merged with something else.
std::optional<int64_t> BatchAnalysis::findRowDim(Value value) const {
  int64_t sweeps = get(value).sweeps;
  for (int64_t dim : llvm::seq(rankOf(value))) {
    int64_t before = countBefore(value, dim),
            through = before * shapeOf(value)[dim];
    if (sweeps % before == 0 && through % (sweeps * rows) == 0 &&
        (before == sweeps || through > sweeps))
      return dim;
  }
  return std::nullopt;
}

bool BatchAnalysis::reducesRows(Operation *op) const {
  auto reduce = dyn_cast<ReduceOp>(op);
  if (!reduce || get(reduce.getInput()).kind != Kind::Rows)
    return false;
  std::optional<int64_t> dim = findRowDim(reduce.getInput());
  return dim ? llvm::is_contained(reduce.getDims(), *dim) : sizeOf(reduce) == 1;
}

/// The result's sweeps, unless the op mixes the rows of this operand.
std::optional<int64_t> BatchAnalysis::followRows(OpOperand &operand) const {
  Operation *op = operand.getOwner();
  Value input = operand.get();
  int64_t sweeps = get(input).sweeps;
  if (isa<ReshapeOp, DropoutOp, CustomGradientOp>(op) ||
      op->hasTrait<OpTrait::Elementwise>())
    return sweeps;
  std::optional<int64_t> found = findRowDim(input);
  if (!found)
    return std::nullopt;

  int64_t dim = *found, last = rankOf(input) - 1;
  unsigned number = operand.getOperandNumber();
  bool mixes =
      TypeSwitch<Operation *, bool>(op)
          .Case<SliceOp, ConcatOp, ScatterAddOp>(
              [&](auto along) { return along.getDim() == dim; })
          .Case([&](GatherOp gather) {
            return number == 0 && gather.getDim() == dim;
          })
          .Case<SoftmaxOp, LogSoftmaxOp, NormalizeOp, CumsumOp, HadamardOp>(
              [&](auto) { return dim == last; })
          .Case([&](MatmulOp) {
            return (number == 0 && dim == last) ||
                   (number == 1 && dim == last - 1);
          })
          .Case<AttentionOp, CrossEntropyOp, ConvolutionOp>(
              [&](auto) { return dim != 0; })
          .Default(false);
  if (mixes)
    return std::nullopt;
  int64_t within = sweeps / countBefore(input, dim);
  if (auto transpose = dyn_cast<TransposeOp>(op))
    dim = llvm::find(transpose.getPermutation(), dim) -
          transpose.getPermutation().begin();
  return countBefore(op->getResult(0), dim) * within;
}

BatchDependence BatchAnalysis::analyze(Operation *op, StepEditor &editor) {
  BatchDependence result;
  if (auto read = dyn_cast<ReadOp>(op)) {
    Role role = editor.getState(read).getRole();
    result.isFromInputs = role == Role::Input || role == Role::Frozen;
    if (role == Role::Input && rankOf(read) > 0) {
      result.kind = Kind::Rows;
      rows = shapeOf(read).front();
    }
    return result;
  }

  result.isFromInputs =
      !isa<MatmulOp, ConvolutionOp, AttentionOp, DropoutOp>(op);
  for (BatchDependence operand : llvm::map_range(
           op->getOperands(), [&](Value value) { return get(value); })) {
    result.kind = std::max(result.kind, operand.kind);
    result.isFromInputs &= operand.isFromInputs;
    result.usesCount |= operand.usesCount;
  }
  if (reducesRows(op)) {
    result.kind =
        result.isFromInputs && !result.usesCount ? Kind::Count : Kind::Total;
    result.usesCount |= result.kind == Kind::Count;
  }
  if (result.kind != Kind::Rows)
    return result;

  std::optional<int64_t> agreed;
  for (OpOperand &operand : op->getOpOperands()) {
    Kind kind = get(operand.get()).kind;
    std::optional<int64_t> sweeps =
        kind == Kind::Rows ? followRows(operand) : std::nullopt;
    agreed = agreed ? agreed : sweeps;
    if (!coupling && kind >= Kind::Total && (!sweeps || sweeps != agreed))
      coupling = op;
  }
  result.sweeps = agreed.value_or(1);
  return result;
}
