//===- BatchAnalysis.cpp - How values depend on a batch's rows ------------===//

#include "BatchAnalysis.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;
using Kind = BatchDependence::Kind;

BatchAnalysis::BatchAnalysis(func::FuncOp function, int64_t rows,
                             StepEditor &editor)
    : rows(rows), editor(editor) {
  analyze(function.front());
}

std::optional<ReduceKind> BatchAnalysis::getReduction(Value value) const {
  Operation *op = value.getDefiningOp();
  if (!operandStrides.contains(op) || get(value).kind == Kind::Rows ||
      isa<CustomGradientOp>(op))
    return std::nullopt;
  auto reduce = dyn_cast<ReduceOp>(op);
  return reduce ? reduce.getKind() : ReduceKind::Sum;
}

void BatchAnalysis::analyze(Block &block) {
  for (Operation &op : block) {
    if (coupling || op.getNumResults() == 0)
      continue;
    LogicalResult isSeparate =
        TypeSwitch<Operation *, LogicalResult>(&op)
            .Case([&](ReadOp read) { return analyzeRead(read); })
            .Case([&](CustomGradientOp custom) {
              return analyzeCustomGradient(custom);
            })
            .Default([&](Operation *other) { return analyzeOp(other); });
    if (failed(isSeparate) && !coupling)
      coupling = &op;
  }
}

LogicalResult BatchAnalysis::analyzeRead(ReadOp read) {
  StateOp state = editor.getState(read);
  BatchDependence &result = dependences[read];
  result.needsModel =
      state.getRole() != Role::Input && state.getRole() != Role::Frozen;
  if (state.getRole() != Role::Input || state.getShared())
    return success();
  result.kind = Kind::Rows;
  result.stride = sizeOf(read) / rows;
  operandStrides[read] = {};
  return success(rankOf(read) == 0 ? rows == 1
                                   : shapeOf(read).front() % rows == 0);
}

/// Records `strides` if the operands that have rows have them there.
bool BatchAnalysis::accept(Operation *op,
                           const std::optional<PerOperand> &strides) {
  if (!strides)
    return false;
  for (auto [operand, stride] : llvm::zip_equal(op->getOperands(), *strides))
    if (get(operand).kind == Kind::Rows && stride != get(operand).stride)
      return false;
  operandStrides[op] = *strides;
  return true;
}

LogicalResult BatchAnalysis::followRows(OpOperand &operand,
                                        BatchDependence &result) {
  Operation *op = operand.getOwner();
  Value output = op->getResult(0);
  auto keepsRows = [&](int64_t stride) {
    result.stride = stride;
    return accept(op, findOperandStrides(op, stride, rows));
  };
  auto reducesRows = [&](const std::optional<PerOperand> &strides) {
    result.kind = result.needsModel ? Kind::Total : Kind::Count;
    result.passes += result.kind == Kind::Count;
    return success(accept(op, strides));
  };

  int64_t stride = get(operand.get()).stride;
  if (isa<ReshapeOp>(op) || op->hasTrait<OpTrait::Elementwise>())
    return success(keepsRows(stride) || rows == 1);
  if (auto place = RowPlace::find(operand.get(), stride, rows)) {
    if (std::optional<PerOperand> entries = getDimensionRule(op).findReduced(
            operand.getOperandNumber(), place->dim)) {
      for (auto [entry, input] : llvm::zip_equal(*entries, op->getOperands()))
        if (entry)
          entry = RowPlace{*entry, place->inner}.getStride(input);
      return reducesRows(entries);
    }
    SmallVector<RowPlace> candidates;
    for (int64_t dim : llvm::seq(rankOf(output)))
      candidates.push_back({dim, place->inner});
    if (auto slice = dyn_cast<SliceOp>(op);
        slice && place->inner % slice.getStep() == 0)
      candidates.push_back({place->dim, place->inner / slice.getStep()});
    if (llvm::any_of(candidates, [&](RowPlace candidate) {
          return keepsRows(candidate.getStride(output));
        }))
      return success();
  }

  // A single row's dimension is easily lost among the others of size 1.
  if (rows > 1 ||
      (isLibraryCall(op) && op->hasTrait<Bilinear>() && sizeOf(output) == 1 &&
       llvm::all_of(op->getOperands().take_front(2),
                    [&](Value side) { return get(side).kind == Kind::Rows; })))
    return failure();
  if (isa<ReduceOp>(op) && sizeOf(output) == 1)
    return reducesRows(PerOperand{stride});
  result.stride = sizeOf(output);
  return success();
}

LogicalResult BatchAnalysis::analyzeOp(Operation *op) {
  BatchDependence result;
  result.needsModel = isa<LibraryOpInterface, AttentionOp>(op);
  OpOperand *withRows = nullptr;
  bool usesTotal = false;
  for (OpOperand &operand : op->getOpOperands()) {
    BatchDependence input = get(operand.get());
    result.kind = std::max(result.kind, input.kind);
    result.needsModel |= input.needsModel;
    result.passes = std::max(result.passes, input.passes);
    usesTotal |= input.kind == Kind::Total;
    if (!withRows && input.kind == Kind::Rows)
      withRows = &operand;
  }
  // The parts may have to agree on its key first.
  if (isa<DropoutOp>(op) && result.isWhole())
    result.passes = std::max(result.passes, 1U);
  // The last three run only within a part.
  if (usesTotal && (withRows || isa<AttentionOp, CheckIndexOp, DropoutOp>(op)))
    return failure();
  if (withRows && failed(followRows(*withRows, result)))
    return failure();
  // A dimension rule describes the first result alone.
  if (op->getNumResults() > 1 && !result.isWhole())
    return failure();
  for (Value output : op->getResults())
    dependences[output] = result;
  return success();
}

LogicalResult BatchAnalysis::analyzeCustomGradient(CustomGradientOp op) {
  BatchDependence result = get(op.getValue());
  for (Value operand : op->getOperands()) {
    if (result.isWhole() && !get(operand).isWhole())
      return failure();
    result.needsModel |= get(operand).needsModel;
    result.passes = std::max(result.passes, get(operand).passes);
  }
  dependences[op] = result;

  // Each part has the whole gradient of a total, and a share of that of a whole
  // value.
  Block &body = *op.getBody();
  BatchDependence gradient = result;
  if (result.kind != Kind::Rows)
    gradient.kind = result.isWhole() ? Kind::Total : Kind::Shared;
  dependences[body.getArgument(0)] = gradient;
  for (auto [argument, saved] :
       llvm::zip_equal(body.getArguments().drop_front(), op.getSaved())) {
    BatchDependence outside = get(saved);
    dependences[argument] = outside;
  }
  for (Value argument : body.getArguments())
    dependences[argument].needsModel = true;
  analyze(body);

  PerOperand strides(op->getNumOperands());
  for (OpOperand &yielded : body.getTerminator()->getOpOperands()) {
    unsigned number = yielded.getOperandNumber();
    BatchDependence input = get(op.getInputs()[number]),
                    given = get(yielded.get());
    if (!input.isWhole() && !given.isWhole() &&
        (input.kind == Kind::Total || given.kind == Kind::Total ||
         (rows > 1 && input.stride != given.stride)))
      return failure();
    if (input.kind == Kind::Rows || given.kind == Kind::Rows)
      strides[1 + number] = (input.isWhole() ? given : input).stride;
  }
  operandStrides[op] = strides;
  return success();
}
