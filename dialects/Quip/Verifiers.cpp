//===- Verifiers.cpp - Shape and type rules of the quip ops ---------------===//

#include "dialects/Quip/Attention.h"
#include "dialects/Quip/QuantOps.h"

using namespace mlir;
using namespace quipc::quip;

static LogicalResult verifyAccess(Operation *op, FlatSymbolRefAttr name,
                                  Type type, SymbolTableCollection &symbols) {
  auto state = symbols.lookupNearestSymbolFrom<StateOp>(op, name);
  if (!state)
    return op->emitOpError() << name << " is not a state";
  if (state.getType() != type)
    return op->emitOpError() << name << " has type " << state.getType();
  return success();
}

LogicalResult ReadOp::verifySymbolUses(SymbolTableCollection &symbols) {
  return verifyAccess(*this, getStateAttr(), getType(), symbols);
}

LogicalResult WriteOp::verifySymbolUses(SymbolTableCollection &symbols) {
  return verifyAccess(*this, getStateAttr(), getValue().getType(), symbols);
}

LogicalResult ProgramOp::verifySymbolUses(SymbolTableCollection &symbols) {
  for (auto name : getFunctions().getAsRange<FlatSymbolRefAttr>())
    if (!symbols.lookupNearestSymbolFrom(*this, name))
      return emitOpError() << name << " is not defined";
  return success();
}

LogicalResult TransferOp::verify() {
  if (getFrom() < 0 || getTo() < 0 || getFrom() == getTo())
    return emitOpError("needs two different stages");
  return success();
}

LogicalResult AllReduceOp::verify() {
  if (getKind() == ReduceKind::Mean)
    return emitOpError("takes a sum, a max or a min");
  return success();
}

LogicalResult ConstantOp::verify() {
  if (!isa<SplatElementsAttr>(getValue()))
    return emitOpError("must hold one number");
  return success();
}

LogicalResult RandomBitsOp::verify() {
  if (rankOf(getKey()) != 0)
    return emitOpError("needs a scalar key");
  return success();
}

LogicalResult ReshapeOp::verify() {
  if (sizeOf(getInput()) != sizeOf(getResult()))
    return emitOpError("changes the number of elements");
  return success();
}

static bool broadcastsTo(ArrayRef<int64_t> from, ArrayRef<int64_t> to) {
  return llvm::equal(from, to, [](int64_t small, int64_t large) {
    return small == 1 || small == large;
  });
}

LogicalResult BroadcastOp::verify() {
  if (!broadcastsTo(shapeOf(getInput()), shapeOf(getResult())))
    return emitOpError("may only repeat dimensions of size 1");
  return success();
}

LogicalResult TransposeOp::verify() {
  Shape sorted(getPermutation());
  llvm::sort(sorted);
  if (!llvm::equal(sorted, llvm::seq(rankOf(getInput()))))
    return emitOpError("needs a permutation of the input's dimensions");
  auto permuted = llvm::map_range(
      getPermutation(), [&](int64_t dim) { return shapeOf(getInput())[dim]; });
  if (!llvm::equal(permuted, shapeOf(getResult())))
    return emitOpError("result is not the permuted input");
  return success();
}

/// Checks that `dim` exists, and that the shapes differ nowhere else.
static LogicalResult verifySameExcept(Operation *op, Value lhs, Value rhs,
                                      int64_t dim) {
  if (dim < 0 || dim >= rankOf(lhs))
    return op->emitOpError() << "has no dimension " << dim;
  Shape expected(shapeOf(lhs));
  if (rankOf(rhs) == rankOf(lhs))
    expected[dim] = shapeOf(rhs)[dim];
  if (ArrayRef(expected) != shapeOf(rhs))
    return op->emitOpError() << "shapes must agree outside dimension " << dim;
  return success();
}

LogicalResult SliceOp::verify() {
  if (failed(verifySameExcept(*this, getInput(), getResult(), getDim())))
    return failure();
  int64_t last = getStart() + (shapeOf(getResult())[getDim()] - 1) * getStep();
  if (getStart() < 0 || getStep() < 1 || last >= shapeOf(getInput())[getDim()])
    return emitOpError("reaches outside its input");
  return success();
}

LogicalResult ConcatOp::verify() {
  int64_t total = 0;
  for (Value input : getInputs()) {
    if (failed(verifySameExcept(*this, input, getResult(), getDim())))
      return failure();
    total += shapeOf(input)[getDim()];
  }
  if (total != shapeOf(getResult())[getDim()])
    return emitOpError("sizes do not add up to the result's");
  return success();
}

LogicalResult GatherOp::verify() {
  return verifySameExcept(*this, getInput(), getIndices(), getDim());
}
LogicalResult ScatterAddOp::verify() {
  return verifySameExcept(*this, getInput(), getIndices(), getDim());
}

LogicalResult ReduceOp::verify() {
  Shape expected(shapeOf(getInput()));
  for (int64_t dim : getDims()) {
    if (dim < 0 || dim >= rankOf(getInput()))
      return emitOpError() << "has no dimension " << dim;
    expected[dim] = 1;
  }
  if (ArrayRef(expected) != shapeOf(getResult()))
    return emitOpError(
        "result must be the input with size 1 in the reduced dimensions");
  Type element = elementOf(getInput());
  bool isExtreme = getKind() == ReduceKind::Max || getKind() == ReduceKind::Min;
  bool fits = isFloat(getInput())
                  ? !isHalf(element)
                  : isExtreme ||
                        (getKind() == ReduceKind::Sum && element.isInteger(64));
  if (!fits)
    return emitOpError() << "cannot take the " << stringifyReduceKind(getKind())
                         << " of " << element;
  return success();
}

LogicalResult MatmulOp::verify() {
  ArrayRef<int64_t> lhs = shapeOf(getLhs()), rhs = shapeOf(getRhs());
  size_t rank = lhs.size();
  if ((rank != 2 && rank != 3) || rhs.size() != rank)
    return emitOpError("needs two matrices, or two batches of them");
  Shape expected(lhs);
  expected.back() = rhs.back();
  if (lhs.drop_back(2) != rhs.drop_back(2) || lhs.back() != rhs[rank - 2] ||
      ArrayRef(expected) != shapeOf(getResult()))
    return emitOpError("shapes do not multiply");
  Type element = elementOf(getLhs()), result = elementOf(getResult());
  if (result != element && !(isHalf(element) && result.isF32()))
    return emitOpError() << "cannot give " << result << " from " << element;
  if (getAddend() && getAddend().getType() != getType())
    return emitOpError("addend must have the result's type");
  return success();
}

static LogicalResult verifyHasRows(Operation *op) {
  if (rankOf(op->getOperand(0)) == 0)
    return op->emitOpError("needs at least one dimension");
  return success();
}

LogicalResult SoftmaxOp::verify() { return verifyHasRows(*this); }
LogicalResult LogSoftmaxOp::verify() { return verifyHasRows(*this); }
LogicalResult NormalizeOp::verify() { return verifyHasRows(*this); }
LogicalResult CumsumOp::verify() { return verifyHasRows(*this); }

LogicalResult CrossEntropyOp::verify() {
  if (rankOf(getLogits()) != 2 ||
      shapeOf(getLogits()).drop_back() != shapeOf(getLabels()))
    return emitOpError("needs a matrix of logits and a label for each row");
  return success();
}

std::array<Value, 3> ConvolutionOp::getTensors() {
  if (getKind() == ConvolutionKind::Input)
    return {getResult(), getLhs(), getRhs()};
  if (getKind() == ConvolutionKind::Filter)
    return {getLhs(), getResult(), getRhs()};
  return {getLhs(), getRhs(), getResult()};
}

LogicalResult ConvolutionOp::verify() {
  std::array<Value, 3> tensors = getTensors();
  ArrayRef<int64_t> input = shapeOf(tensors[0]), filter = shapeOf(tensors[1]),
                    output = shapeOf(tensors[2]);
  if (input.size() != 4 || filter.size() != 4 || output.size() != 4 ||
      getStride().size() != 2 || getPadding().size() != 2 ||
      getDilation().size() != 2)
    return emitOpError("needs two spatial dimensions");
  bool agrees = getGroups() > 0 && input[0] == output[0] &&
                input[3] == filter[3] * getGroups() && output[3] == filter[0] &&
                filter[0] % getGroups() == 0;
  for (auto [dim, stride, padding, dilation] :
       llvm::enumerate(getStride(), getPadding(), getDilation())) {
    int64_t room =
        input[dim + 1] + 2 * padding - dilation * (filter[dim + 1] - 1) - 1;
    agrees = agrees && stride > 0 && dilation > 0 && padding >= 0 &&
             room >= 0 && output[dim + 1] == room / stride + 1;
  }
  return agrees ? success()
                : emitOpError("input, filter and output shapes do not agree");
}

LogicalResult CustomGradientOp::verifyRegions() {
  SmallVector<Type> arguments = {getType()};
  llvm::append_range(arguments, getSaved().getTypes());
  auto yield =
      getBody()->empty() ? YieldOp() : dyn_cast<YieldOp>(getBody()->back());
  if (!yield || !llvm::equal(getBody()->getArgumentTypes(), arguments) ||
      !llvm::equal(yield.getValues().getTypes(), getInputs().getTypes()))
    return emitOpError("body must take the gradient and the saved tensors, and "
                       "yield the inputs' gradients");
  return success();
}

static LogicalResult verifyProbability(Operation *op,
                                       const APFloat &probability) {
  double number = probability.convertToDouble();
  if (number >= 0 && number <= 1)
    return success();
  return op->emitOpError("dropout probability must lie between 0 and 1");
}

LogicalResult DropoutOp::verify() {
  return verifyProbability(*this, getProbability());
}

/// The region yields `yields` numbers.
static LogicalResult verifyAttention(const AnyAttention &attention,
                                     Value output, size_t yields) {
  Operation *op = attention.op;
  ArrayRef<int64_t> query = shapeOf(attention.query),
                    key = shapeOf(attention.key),
                    value = shapeOf(attention.value);
  if (query.size() != 4 || key.size() != 4 || value.size() != 4 ||
      query[0] != key[0] || query[3] != key[3] ||
      key.drop_back() != value.drop_back() || query[2] % key[2] != 0 ||
      !llvm::equal(shapeOf(output),
                   Shape{query[0], query[1], query[2], value[3]}))
    return op->emitOpError("query, key, value and output shapes do not agree");
  bool isFused = !isa<AttentionOp>(op);
  Shape scores = attention.getScoreShape();
  for (Value term : attention.terms)
    if (rankOf(term) != 4 || !(isFused ? broadcastsTo(shapeOf(term), scores)
                                       : shapeOf(term) == ArrayRef(scores)))
      return op->emitOpError("terms must be [batch, heads, queries, keys]");
  if (Value spans = attention.spans;
      spans && !llvm::is_contained({Shape{1, query[1] + key[1], 4},
                                    Shape{query[0], query[1] + key[1], 4}},
                                   Shape(shapeOf(spans))))
    return op->emitOpError("spans must be [batch or 1, queries + keys, 4]");
  if (isFused && (attention.dropout == 0) == static_cast<bool>(attention.seed))
    return op->emitOpError("needs a seed exactly when it has dropout");
  if (failed(verifyProbability(op, llvm::APFloat(attention.dropout))))
    return failure();

  if (attention.change.empty() && attention.terms.empty())
    return success();
  SmallVector<Type> arguments = getScoreArguments(attention);
  auto isOnScalars = [](Operation &step) {
    return (isa<ConstantOp>(step) || step.hasTrait<OpTrait::Elementwise>()) &&
           rankOf(step.getResult(0)) == 0;
  };
  Block *body = attention.change.empty() ? nullptr : &attention.change.front();
  if (!body || !llvm::equal(body->getArgumentTypes(), arguments) ||
      !llvm::all_of(body->without_terminator(), isOnScalars) ||
      !llvm::equal(body->back().getOperandTypes(),
                   SmallVector<Type>(yields, arguments.front())))
    return op->emitOpError("needs a region of elementwise ops that turns a "
                           "score, and an element of each term, into a score");
  return success();
}

static LogicalResult verifySink(const AnyAttention &attention, Value sink) {
  if (sink && shapeOf(sink) != ArrayRef(attention.getScoreShape()).drop_back())
    return attention.op->emitOpError("sink must be [batch, heads, queries]");
  return success();
}

LogicalResult AttentionOp::verifyRegions() {
  return success(succeeded(verifyAttention(*this, getResult(), 1)) &&
                 succeeded(verifySink(*this, getSink())));
}

LogicalResult FusedAttentionOp::verifyRegions() {
  return success(succeeded(verifyAttention(*this, getOutput(), 1)) &&
                 succeeded(verifySink(*this, getSink())));
}

LogicalResult FusedAttentionBackwardOp::verifyRegions() {
  if (failed(verifyAttention(*this, getOutput(), 2)))
    return failure();
  if (getOfTerm()) {
    Shape scores = AnyAttention(*this).getScoreShape();
    Value parts = getNumResults() == 1 ? getResult(0) : Value();
    if (!parts || !elementOf(parts).isF32() || rankOf(parts) != 4 ||
        shapeOf(parts).drop_front() != ArrayRef(scores).drop_front() ||
        scores[0] % shapeOf(parts)[0] != 0)
      return emitOpError("must give f32 [parts, heads, queries, keys]");
    return success();
  }
  ValueRange inputs = getOperands().take_front(3);
  Shape joined(shapeOf(getQuery()));
  joined[2] = shapeOf(getKey())[2];
  bool canJoin = llvm::equal(shapeOf(getKey()), joined) &&
                 llvm::equal(shapeOf(getValue()), joined);
  joined[2] = shapeOf(getQuery())[2] + 2 * joined[2];
  if (!llvm::equal(getResultTypes(), inputs.getTypes()) &&
      !(canJoin && getNumResults() == 1 &&
        getType(0) == typeOf(getQuery()).clone(joined)))
    return emitOpError("must give three gradients, or all their heads in one");
  return success();
}

LogicalResult FusionOp::verifyRegions() {
  auto yield = dyn_cast<YieldOp>(getBody()->back());
  if (!yield ||
      !llvm::equal(getBody()->getArgumentTypes(), getInputs().getTypes()) ||
      !llvm::equal(yield.getValues().getTypes(), getResultTypes()) ||
      getLevels().size() != getNumResults())
    return emitOpError("body and levels must match the operands and results");
  if (getChunk() < 1 || getRows() % getChunk() != 0)
    return emitOpError("chunk must divide the rows");
  for (auto [index, value] : llvm::enumerate(yield.getValues())) {
    auto scatter = value.getDefiningOp<ScatterAddOp>();
    Level level = getLevel(index);
    int64_t rows = level == Level::Column ? getRows() / getChunk() : getRows();
    int64_t expected = rows * (level == Level::Row ? 1 : getColumns());
    // A kernel may walk over one piece of a concat, and compute them all.
    auto concat = value.getDefiningOp<ConcatOp>();
    if (concat && level == Level::Element &&
        sizeOf(concat.getInputs()[0]) == expected)
      continue;
    // So it may over the rows of a transform and of what goes with them.
    if (level == Level::Element && sizeOf(value) % expected == 0 &&
        !getBody()->getOps<HadamardOp>().empty())
      continue;
    if (sizeOf(scatter ? Value(scatter.getUpdates()) : value) != expected)
      return emitOpError() << "result " << index << " must have " << expected
                           << " elements";
  }
  return success();
}
