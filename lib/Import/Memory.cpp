//===- Memory.cpp - PyTorch's mutable tensors over pure values ------------===//

#include "Memory.h"

#include "llvm/Support/Error.h"

namespace quipc::importer {

using View = Tensor::View;

Shape invertPermutation(Dims permutation) {
  Shape inverse(permutation.size());
  for (auto [position, dim] : llvm::enumerate(permutation))
    inverse[dim] = static_cast<int64_t>(position);
  return inverse;
}

Tensor *Memory::allocateEmpty(Dims shape, Type element) {
  Tensor &tensor = tensors.emplace_back();
  tensor.shape = Shape(shape);
  tensor.element = element;
  return &tensor;
}

Storage *Memory::addStorage() {
  Storage &storage = storages.emplace_back();
  storage.serial = storages.size() - 1;
  return &storage;
}

Tensor *Memory::allocate(Value value) {
  Tensor *tensor = allocateEmpty(shapeOf(value), elementOf(value));
  tensor->storage = addStorage();
  tensor->storage->value = value;
  return tensor;
}

Tensor *Memory::bind(StateOp state, bool isParameter) {
  auto type = llvm::cast<mlir::ShapedType>(state.getType());
  Tensor *tensor = allocateEmpty(type.getShape(), type.getElementType());
  tensor->storage = addStorage();
  tensor->storage->state = state;
  tensor->storage->isParameter = isParameter;
  return tensor;
}

Tensor *Memory::addView(Tensor *base, View view, Dims shape, Dims parameters) {
  Tensor *tensor = allocateEmpty(shape, base->element);
  if (llvm::is_contained(shape, 0))
    return tensor;
  tensor->storage = base->storage;
  tensor->base = base;
  tensor->view = view;
  tensor->parameters = Shape(parameters);
  return tensor;
}

Tensor *Memory::reshape(Tensor *base, Dims shape) {
  return addView(base, View::Reshape, shape);
}

Tensor *Memory::transpose(Tensor *base, Dims permutation) {
  Shape shape;
  for (int64_t dim : permutation)
    shape.push_back(base->shape[dim]);
  return addView(base, View::Transpose, shape, permutation);
}

Tensor *Memory::slice(Tensor *base, int64_t dim, int64_t start, int64_t size,
                      int64_t step) {
  Shape shape = base->shape;
  shape[dim] = size;
  return addView(base, View::Slice, shape, {dim, start, size > 1 ? step : 1});
}

Tensor *Memory::broadcast(Tensor *base, Dims shape) {
  bool repeats = mlir::ShapedType::getNumElements(shape) !=
                 mlir::ShapedType::getNumElements(base->shape);
  return addView(base, repeats ? View::Broadcast : View::Reshape, shape);
}

Tensor *Memory::detach(Tensor *base) {
  return addView(base, View::Detach, base->shape);
}

Value Memory::read(TensorBuilder &b, Tensor *tensor) {
  Storage &storage = *tensor->storage;
  if (!storage.value) {
    storage.value = b.read(storage.state);
    if (storage.state.getRole() == Role::Parameter)
      withGradient.insert(storage.value);
  }
  if (storage.serial < firstOfBackward)
    storage.whyFixed = "it changes a tensor that the backward of an "
                       "autograd.Function reads; clone() that first";

  SmallVector<Tensor *> stale;
  for (; tensor->base && tensor->cachedVersion != storage.version;
       tensor = tensor->base)
    stale.push_back(tensor);
  Value value = tensor->base ? tensor->cached : storage.value;
  for (Tensor *view : llvm::reverse(stale)) {
    view->cached = value = applyView(b, *view, value);
    view->cachedVersion = storage.version;
  }
  return value;
}

/// The view's value, given that of its base.
Value Memory::applyView(TensorBuilder &b, const Tensor &view, Value value) {
  Dims parameters = view.parameters;
  switch (view.view) {
  case View::Reshape:
    return b.reshape(value, view.shape);
  case View::Transpose:
    return b.transpose(value, parameters);
  case View::Slice:
    return b.slice(value, parameters[0], parameters[1],
                   view.shape[parameters[0]], parameters[2]);
  case View::Broadcast:
    return b.broadcast(value, view.shape);
  case View::Detach:
    return stopGradient(b, value);
  }
  llvm_unreachable("unknown kind of view");
}

/// `whole`, with `part` in place of the slice that it was.
static Value replaceSlice(TensorBuilder &b, Value whole, Value part,
                          int64_t dim, int64_t start, int64_t step) {
  int64_t size = shapeOf(whole)[dim];
  if (step != 1) {
    Shape line(rankOf(whole), 1);
    line[dim] = shapeOf(part)[dim];
    Value ones = b.constant(line, b.builder.getI1Type(), 1);
    return b.select(b.unslice(ones, dim, start, size, step),
                    b.unslice(part, dim, start, size, step), whole);
  }
  int64_t end = start + shapeOf(part)[dim];
  SmallVector<Value> pieces;
  if (start > 0)
    pieces.push_back(b.slice(whole, dim, 0, start));
  pieces.push_back(part);
  if (end < size)
    pieces.push_back(b.slice(whole, dim, end, size - end));
  return b.concat(pieces, dim);
}

/// The value of the view's base once the view holds `value`.
Value Memory::undoView(TensorBuilder &b, const Tensor &view, Value value) {
  Dims parameters = view.parameters;
  switch (view.view) {
  case View::Reshape:
    return b.reshape(value, view.base->shape);
  case View::Transpose:
    return b.transpose(value, invertPermutation(parameters));
  case View::Slice:
    return replaceSlice(b, read(b, view.base), value, parameters[0],
                        parameters[1], parameters[2]);
  case View::Detach:
    return value;
  case View::Broadcast:
    break;
  }
  llvm_unreachable("a broadcast has no inverse");
}

llvm::Error Memory::write(TensorBuilder &b, Tensor *tensor, Value value,
                          bool gradEnabled) {
  Storage &storage = *tensor->storage;
  if (storage.isParameter)
    return llvm::createStringError(
        "it changes the parameter '" + storage.state.getDisplayName() +
        "'; change parameters between steps, or register a buffer");

  if (storage.serial < firstOfBackward)
    return llvm::createStringError("the backward of an autograd.Function may "
                                   "change only tensors that it makes itself");
  if (!storage.whyFixed.empty())
    return llvm::createStringError(storage.whyFixed);

  bool isDetached = false;
  Tensor *root = tensor;
  for (; root->base; root = root->base) {
    if (root->view == View::Broadcast)
      return llvm::createStringError(
          "it writes to an expanded tensor; clone() that first");
    isDetached |= root->view == View::Detach;
  }
  if (!gradEnabled)
    value = stopGradient(b, value);
  // PyTorch would give the new contents the old ones' gradient.
  if ((isDetached || !gradEnabled) && carriesGradient(read(b, root)))
    return llvm::createStringError(
        "it changes a tensor that has a gradient, under no_grad or through "
        "detach(); for a straight-through gradient write x + (y - x).detach()");
  // One storage would need two histories.
  if (isDetached && carriesGradient(value))
    return llvm::createStringError(
        "it writes a value that has a gradient into a detached tensor; write "
        "detach().clone() instead");

  for (Tensor *view = tensor; view->base; view = view->base)
    value = undoView(b, *view, value);
  storage.value = value;
  ++storage.version;
  return llvm::Error::success();
}

void Memory::writeBuffers(TensorBuilder &b) {
  for (Storage &storage : storages) {
    if (!storage.state || storage.version == 0 ||
        storage.state.getRole() == Role::Input)
      continue;
    b.write(storage.state, stopGradient(b, storage.value));
  }
}

void Memory::scan() {
  auto next =
      lastScanned ? std::next(lastScanned->getIterator()) : block.begin();
  for (mlir::Operation &op : llvm::make_range(next, block.end())) {
    lastScanned = &op;
    ++opCount;
    if (op.getNumResults() == 1 && isFloat(op.getResult(0)) &&
        !llvm::isa<StopGradientOp>(op) &&
        llvm::any_of(op.getOperands(), [&](Value operand) {
          return withGradient.contains(operand);
        }))
      withGradient.insert(op.getResult(0));
  }
}

bool Memory::carriesGradient(Value value) {
  scan();
  return withGradient.contains(value);
}

Value Memory::stopGradient(TensorBuilder &b, Value value) {
  return carriesGradient(value) ? b.unary<StopGradientOp>(value) : value;
}

} // namespace quipc::importer
