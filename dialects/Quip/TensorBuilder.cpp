//===- TensorBuilder.cpp - Builds quip ops like array code ----------------===//

#include "dialects/Quip/TensorBuilder.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

std::optional<Shape> quip::broadcastShapes(ArrayRef<int64_t> lhs,
                                           ArrayRef<int64_t> rhs) {
  if (lhs.size() < rhs.size())
    std::swap(lhs, rhs);
  Shape result(lhs);
  for (auto [size, other] :
       llvm::zip(llvm::reverse(result), llvm::reverse(rhs))) {
    if (size == 1)
      size = other;
    else if (other != 1 && other != size)
      return std::nullopt;
  }
  return result;
}

static RankedTensorType withShape(Value value, ArrayRef<int64_t> shape) {
  return RankedTensorType::get(shape, elementOf(value));
}

static Shape withSize(Value value, int64_t dim, int64_t size) {
  Shape shape(shapeOf(value));
  shape[dim] = size;
  return shape;
}

Value TensorBuilder::constant(Dims shape, Type element, double number) {
  return ConstantOp::create(
      builder, location,
      getSplat(RankedTensorType::get(shape, element), number));
}

Value TensorBuilder::integer(Dims shape, Type element, int64_t number) {
  return ConstantOp::create(
      builder, location,
      getIntegerSplat(RankedTensorType::get(shape, element), number));
}

Value TensorBuilder::identity(ReduceKind kind, Dims shape, Type element) {
  if (kind == ReduceKind::Sum)
    return constant(shape, element, 0);
  bool isMin = kind == ReduceKind::Min;
  if (isa<FloatType>(element))
    return constant(shape, element,
                    (isMin ? 1 : -1) * std::numeric_limits<double>::infinity());
  if (isUnsigned(element))
    return integer(shape, element, isMin ? -1 : 0);
  unsigned bits = element.getIntOrFloatBitWidth();
  return integer(shape, element,
                 isMin ? llvm::maxIntN(bits) : llvm::minIntN(bits));
}

Value TensorBuilder::iota(Dims shape) {
  return create<IotaOp>(RankedTensorType::get(shape, builder.getI64Type()));
}

Value TensorBuilder::iota(Dims shape, int64_t dim) {
  Shape line(shape.size(), 1);
  line[dim] = shape[dim];
  return broadcast(iota(line), shape);
}

Value TensorBuilder::read(StateOp state) {
  return create<ReadOp>(state.getType(), state.getSymName());
}

void TensorBuilder::write(StateOp state, Value value,
                          std::optional<ReduceKind> combine) {
  WriteOp::create(builder, location, state.getSymName(), value,
                  ReduceKindAttr())
      .setCombine(combine);
}

Value TensorBuilder::reshape(Value input, Dims shape) {
  return create<ReshapeOp>(withShape(input, shape), input);
}

Value TensorBuilder::broadcast(Value input, Dims shape) {
  if (shapeOf(input) == shape)
    return input;
  Shape padded(shape.size() - rankOf(input), 1);
  llvm::append_range(padded, shapeOf(input));
  return create<BroadcastOp>(withShape(input, shape), reshape(input, padded));
}

Value TensorBuilder::transpose(Value input, Dims permutation) {
  Shape shape = llvm::map_to_vector<4>(
      permutation, [&](int64_t dim) { return shapeOf(input)[dim]; });
  return create<TransposeOp>(withShape(input, shape), input, permutation);
}

Value TensorBuilder::swapDims(Value input, int64_t first, int64_t second) {
  Shape permutation = llvm::to_vector<4>(llvm::seq(rankOf(input)));
  std::swap(permutation[first], permutation[second]);
  return transpose(input, permutation);
}

Value TensorBuilder::slice(Value input, int64_t dim, int64_t start,
                           int64_t size, int64_t step) {
  return create<SliceOp>(withShape(input, withSize(input, dim, size)), input,
                         dim, start, size == 1 ? 1 : step);
}

Value TensorBuilder::applyView(Operation *view, Value input) {
  Dims shape = shapeOf(view->getResult(0));
  if (auto op = dyn_cast<TransposeOp>(view))
    return transpose(input, op.getPermutation());
  if (auto op = dyn_cast<SliceOp>(view))
    return slice(input, op.getDim(), op.getStart(), shape[op.getDim()],
                 op.getStep());
  return isa<ReshapeOp>(view) ? reshape(input, shape) : broadcast(input, shape);
}

Value TensorBuilder::concat(ValueRange inputs, int64_t dim) {
  int64_t total = 0;
  for (Value input : inputs)
    total += shapeOf(input)[dim];
  return create<ConcatOp>(withShape(inputs[0], withSize(inputs[0], dim, total)),
                          inputs, dim);
}

Value TensorBuilder::pad(Value input, int64_t dim, int64_t before,
                         int64_t after, double number) {
  SmallVector<Value, 3> pieces;
  if (before > 0)
    pieces.push_back(
        constant(withSize(input, dim, before), elementOf(input), number));
  pieces.push_back(input);
  if (after > 0)
    pieces.push_back(
        constant(withSize(input, dim, after), elementOf(input), number));
  return concat(pieces, dim);
}

Value TensorBuilder::unslice(Value input, int64_t dim, int64_t start,
                             int64_t size, int64_t step) {
  int64_t count = shapeOf(input)[dim];
  if (step > 1 && count > 1) {
    Shape split(shapeOf(input));
    split.insert(split.begin() + dim + 1, 1);
    // Such slices, as of even and odd columns, can join their gradients.
    if (size == count * step)
      return reshape(
          pad(reshape(input, split), dim + 1, start, step - 1 - start),
          withSize(input, dim, size));
    Value spread = reshape(pad(reshape(input, split), dim + 1, 0, step - 1),
                           withSize(input, dim, count * step));
    count = (count - 1) * step + 1;
    input = slice(spread, dim, 0, count);
  }
  return pad(input, dim, start, size - start - count);
}

Value TensorBuilder::gather(Value input, Value indices, int64_t dim) {
  return create<GatherOp>(withShape(input, shapeOf(indices)), input, indices,
                          dim);
}

Value TensorBuilder::scatterAdd(Value input, Value indices, Value updates,
                                int64_t dim) {
  Value wide = widen(input);
  return convert(
      create<ScatterAddOp>(wide.getType(), wide, indices, widen(updates), dim),
      elementOf(input));
}

Value TensorBuilder::convert(Value input, Type element) {
  if (elementOf(input) == element)
    return input;
  return create<ConvertOp>(typeOf(input).clone(element), input);
}

Value TensorBuilder::widen(Value input) {
  return isHalf(elementOf(input)) ? convert(input, builder.getF32Type())
                                  : input;
}

std::pair<Value, Value> TensorBuilder::match(Operand lhs, Operand rhs) {
  if (!lhs.value)
    return {constantLike(rhs.value, lhs.number), rhs.value};
  if (!rhs.value)
    return {lhs.value, constantLike(lhs.value, rhs.number)};
  // Shapes that do not broadcast are left for the verifier to report.
  std::optional<Shape> shape =
      broadcastShapes(shapeOf(lhs.value), shapeOf(rhs.value));
  if (!shape)
    return {lhs.value, rhs.value};
  return {broadcast(lhs.value, *shape), broadcast(rhs.value, *shape)};
}

Value TensorBuilder::compare(Comparison comparison, Operand lhs, Operand rhs) {
  auto [left, right] = match(lhs, rhs);
  return create<CompareOp>(typeOf(left).clone(builder.getI1Type()), comparison,
                           left, right);
}

Value TensorBuilder::select(Value condition, Operand onTrue, Operand onFalse) {
  auto [left, right] = match(onTrue, onFalse);
  std::tie(condition, left) = match(condition, left);
  return create<SelectOp>(left.getType(), condition, left,
                          broadcast(right, shapeOf(left)));
}

Value TensorBuilder::reduce(ReduceKind kind, Value input, Dims dims) {
  Shape shape(shapeOf(input));
  for (int64_t dim : dims)
    shape[dim] = 1;
  Value wide = widen(input);
  return convert(create<ReduceOp>(withShape(wide, shape), kind, wide, dims),
                 elementOf(input));
}

Value TensorBuilder::reduceAll(ReduceKind kind, Value input) {
  return reshape(reduce(kind, input, llvm::to_vector(llvm::seq(rankOf(input)))),
                 {});
}

Value TensorBuilder::sumTo(Value input, Dims shape) {
  Shape dims;
  for (auto [dim, size] : llvm::enumerate(shape))
    if (size != shapeOf(input)[dim])
      dims.push_back(static_cast<int64_t>(dim));
  return dims.empty() ? input : reduce(ReduceKind::Sum, input, dims);
}

Value TensorBuilder::matmul(Value lhs, Value rhs, Value addend, Type element) {
  Shape shape = withSize(lhs, rankOf(lhs) - 1, shapeOf(rhs).back());
  return create<MatmulOp>(
      RankedTensorType::get(shape, element ? element : elementOf(lhs)), lhs,
      rhs, addend ? broadcast(addend, shape) : Value());
}

StateOp quip::createState(SymbolTable &symbols, Location location, Role role,
                          StringRef label, RankedTensorType type,
                          int64_t copies) {
  OpBuilder builder(location.getContext());
  bool isNamedByModule = role == Role::Parameter || role == Role::Frozen ||
                         role == Role::Buffer || role == Role::Input ||
                         label == stringifyRole(role);
  std::string symbol =
      isNamedByModule ? label.str() : (label + "." + stringifyRole(role)).str();
  auto state = StateOp::create(builder, location, symbol, role, type);
  if (copies != 1)
    state.setCopies(copies);
  if (symbols.insert(state) != label)
    state.setLabel(label);
  return state;
}
