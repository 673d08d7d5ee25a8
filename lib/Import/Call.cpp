//===- Call.cpp - One ATen call, as its rule sees it ----------------------===//

#include "Call.h"

#include "llvm/Support/InterleavedRange.h"

namespace quipc::importer {

using Kind = Parameter::Kind;
using Given = Argument::Kind;

//===----------------------------------------------------------------------===//
// Types
//===----------------------------------------------------------------------===//

Type convertScalarType(mlir::MLIRContext *context, int64_t scalarType) {
  // The numbers of the export schema's ScalarType.
  enum : uint8_t {
    Byte = 1,
    Char,
    Short,
    Int,
    Long,
    Half,
    Float,
    Double,
    Bool = 12,
    BFloat16
  };
  mlir::Builder builder(context);
  switch (scalarType) {
  case Byte:
    return builder.getIntegerType(8, /*isSigned=*/false);
  case Char:
    return builder.getI8Type();
  case Short:
    return builder.getI16Type();
  case Int:
    return builder.getI32Type();
  case Long:
    return builder.getI64Type();
  case Half:
    return builder.getF16Type();
  case Float:
    return builder.getF32Type();
  case Double:
    return builder.getF64Type();
  case Bool:
    return builder.getI1Type();
  case BFloat16:
    return builder.getBF16Type();
  default:
    return {};
  }
}

Type promoteTypes(Type lhs, Type rhs) {
  if (!lhs || !rhs || lhs == rhs)
    return lhs ? lhs : rhs;
  if (isFloatType(lhs) != isFloatType(rhs))
    return isFloatType(lhs) ? lhs : rhs;
  unsigned lhsBits = lhs.getIntOrFloatBitWidth();
  unsigned rhsBits = rhs.getIntOrFloatBitWidth();
  if (lhsBits != rhsBits)
    return lhsBits > rhsBits ? lhs : rhs;
  // f16 with bf16, or i8 with ui8.
  mlir::Builder builder(lhs.getContext());
  return isFloatType(lhs) ? Type(builder.getF32Type()) : builder.getI16Type();
}

Type widenType(Type element) {
  return isHalf(element) ? mlir::Float32Type::get(element.getContext())
                         : element;
}

/// Bool, integer or float, in rising order.
static int categoryOf(Type element) {
  if (isFloatType(element))
    return 2;
  return isBoolType(element) ? 0 : 1;
}

/// A weaker operand counts only if it is of a higher category.
static Type promoteWeakly(Type strong, Type weak) {
  if (!strong || (weak && categoryOf(weak) > categoryOf(strong)))
    return weak;
  return strong;
}

std::string describe(Dims shape) { return llvm::interleaved_array(shape); }

std::string describe(Type element) {
  std::string text;
  llvm::raw_string_ostream(text) << element;
  return text;
}

//===----------------------------------------------------------------------===//
// Binding arguments
//===----------------------------------------------------------------------===//

static bool accepts(Kind kind, const Argument &argument) {
  Given given = argument.kind;
  switch (kind) {
  case Kind::Tensor:
  case Kind::FloatTensor:
  case Kind::IndexTensor:
  case Kind::AnyTensor:
  case Kind::Mask:
    return given == Given::Tensor;
  case Kind::Tensors:
  case Kind::AnyTensors:
    return given == Given::Tensors && !argument.names.empty() &&
           !llvm::is_contained(argument.names, "");
  case Kind::OptionalTensors:
    return given == Given::Tensors;
  case Kind::Operand:
  case Kind::FloatOperand:
  case Kind::Filler:
    return given == Given::Tensor || argument.isNumber();
  case Kind::Number:
    return argument.isNumber();
  case Kind::Int:
  case Kind::Dim:
    return given == Given::Int;
  case Kind::Ints:
  case Kind::Dims:
    return given == Given::Ints || given == Given::Int;
  case Kind::Floats:
    return given == Given::Floats || given == Given::Ints;
  case Kind::Bool:
    return given == Given::Bool;
  case Kind::String:
    return given == Given::String;
  case Kind::ScalarType:
    return given == Given::ScalarType;
  case Kind::Layout:
    return given == Given::Layout;
  case Kind::Hint:
    return true;
  }
  llvm_unreachable("unknown kind of parameter");
}

LogicalResult Call::wrapDim(int64_t &dim, int64_t rank) {
  if (dim < -rank || dim >= rank)
    return error("dimension " + Twine(dim) + " is out of range for rank " +
                 Twine(rank));
  dim = dim < 0 ? dim + rank : dim;
  return success();
}

LogicalResult Call::checkDims(Binding &binding) {
  ArrayRef<Tensor *> first = bindings.front().tensors;
  int64_t rank = first.empty() ? 0 : first.front()->rank();
  if (binding.parameter->kind == Kind::Dim)
    return wrapDim(binding.argument.integer, rank);

  std::vector<int64_t> &dims = binding.argument.integers;
  for (int64_t &dim : dims)
    if (failed(wrapDim(dim, std::max<int64_t>(rank, 1))))
      return failure();
  for (int64_t dim : dims)
    if (llvm::count(dims, dim) > 1)
      return error("dimension " + Twine(dim) + " appears twice");
  // PyTorch lets a scalar pass for a vector here.
  if (rank == 0)
    dims.clear();
  return success();
}

LogicalResult Call::check(Binding &binding) {
  Kind kind = binding.parameter->kind;
  Argument &argument = binding.argument;
  auto reject = [&](const Twine &reason) {
    return error("argument '" + binding.parameter->name + "' " + reason);
  };
  if (argument.kind == Given::None)
    return binding.parameter->isOptional ? success() : reject("is missing");
  if (!accepts(kind, argument))
    return reject("has a kind of value that is not supported");

  for (Tensor *tensor : binding.tensors) {
    if (!tensor || kind == Kind::Hint)
      continue;
    if (tensor->isEmpty() && kind != Kind::AnyTensor &&
        kind != Kind::AnyTensors)
      return reject("has no elements, which is not supported");
    Type element = tensor->element;
    if (kind == Kind::FloatTensor && !isFloatType(element))
      return reject("must hold floats, not " + describe(element));
    if (kind == Kind::IndexTensor && categoryOf(element) != 1)
      return reject("must hold integers, not " + describe(element));
    if (kind == Kind::Mask && !isBoolType(element))
      return reject("must hold bools, not " + describe(element));
  }
  if (kind == Kind::ScalarType &&
      !convertScalarType(b.builder.getContext(), argument.integer))
    return reject("is a dtype that is not supported");
  if ((kind == Kind::Ints || kind == Kind::Dims) && argument.kind == Given::Int)
    argument.integers = {argument.integer};
  for (int64_t integer : argument.integers)
    if (integer < -kMaxElements || integer > kMaxElements)
      return reject("holds a number that is too large");
  if (kind == Kind::Dim || kind == Kind::Dims)
    return checkDims(binding);
  return success();
}

LogicalResult Call::bind(OpTable::Match match,
                         const llvm::StringMap<Tensor *> &scope) {
  for (const Parameter &parameter : match.definition->parameters)
    bindings.push_back({&parameter, parameter.defaultValue, {}});
  for (const NamedArgument &input : node.inputs) {
    auto binding = llvm::find_if(bindings, [&](const Binding &candidate) {
      return candidate.parameter->name == input.name;
    });
    // In-place variants call their first argument self, as in dropout_.
    if (binding == bindings.end() && match.inPlace && input.name == "self")
      binding = bindings.begin();
    if (binding == bindings.end())
      return error("argument '" + input.name + "' is not supported");
    if (input.argument.kind == Given::None)
      continue;
    binding->argument = input.argument;
    binding->tensors.clear();
    for (const std::string &name : input.argument.names)
      binding->tensors.push_back(name.empty() ? nullptr : scope.lookup(name));
  }
  for (Binding &binding : bindings)
    if (failed(check(binding)))
      return failure();
  return success();
}

void Call::autocast(Autocast policy) {
  if (policy == Autocast::None || !context.autocastType)
    return;
  SmallVector<Tensor **> eligible;
  for (Binding &binding : bindings)
    for (Tensor *&tensor : binding.tensors)
      if (tensor && isFloatType(tensor->element) && !tensor->element.isF64())
        eligible.push_back(&tensor);

  Type target =
      policy == Autocast::Fp32 ? b.builder.getF32Type() : context.autocastType;
  if (policy == Autocast::Widest)
    for (Tensor **tensor : eligible)
      target = promoteTypes(target, (*tensor)->element);
  for (Tensor **tensor : eligible)
    if ((*tensor)->element != target)
      *tensor = memory.allocate(b.convert(read(*tensor), target));
}

/// torch.result_type: tensors with dimensions outrank those without, which
/// outrank numbers.
LogicalResult Call::promoteOperands() {
  Type ranked, scalars, numbers;
  bool needsFloat = false;
  for (const Binding &binding : bindings) {
    Kind kind = binding.parameter->kind;
    bool promotes = kind == Kind::Operand || kind == Kind::FloatOperand;
    if (!promotes && kind != Kind::Filler && kind != Kind::Mask)
      continue;
    needsFloat |= kind == Kind::FloatOperand;
    if (!binding.tensors.empty()) {
      const Tensor &tensor = *binding.tensors.front();
      std::optional<Shape> shape = broadcastShapes(commonShape, tensor.shape);
      if (!shape || !countElements(*shape))
        return error("shapes " + describe(commonShape) + " and " +
                     describe(tensor.shape) + " do not broadcast");
      commonShape = *shape;
      Type &group = tensor.shape.empty() ? scalars : ranked;
      if (promotes)
        group = promoteTypes(group, tensor.element);
    } else if (promotes && binding.argument.kind == Given::Float) {
      numbers = defaultFloatType();
    } else if (promotes && binding.argument.isNumber()) {
      unsigned bits = binding.argument.kind == Given::Bool ? 1 : 64;
      numbers = promoteTypes(numbers, b.builder.getIntegerType(bits));
    }
  }
  commonType = promoteWeakly(ranked, promoteWeakly(scalars, numbers));
  if (needsFloat)
    commonType = promoteWeakly(commonType, defaultFloatType());
  return success();
}

//===----------------------------------------------------------------------===//
// Running a rule
//===----------------------------------------------------------------------===//

LogicalResult Call::run(OpTable::Match op,
                        const llvm::StringMap<Tensor *> &scope) {
  if (failed(bind(op, scope)))
    return failure();
  if (!op.inPlace)
    autocast(op.definition->autocast);
  if (failed(promoteOperands()) || failed(op.definition->rule(*this)))
    return failure();
  if (op.inPlace && failed(writeResultInPlace()))
    return failure();
  return checkResults();
}

LogicalResult Call::writeResultInPlace() {
  const Binding &self = bindings.front();
  if (self.argument.kind != Given::Tensor || results.size() != 1 ||
      self.tensors.front()->isEmpty() || results.front()->isEmpty())
    return error("it has no in-place form");
  Tensor *target = self.tensors.front(), *result = results.front();
  // An op such as unsqueeze_ changes no element, and the graph goes on with
  // its result in place of the argument.
  if (result->storage == target->storage)
    return success();
  if (result->shape != target->shape ||
      categoryOf(result->element) > categoryOf(target->element))
    return error("a result of " + describe(result->element) +
                 describe(result->shape) + " does not fit in place of " +
                 describe(target->element) + describe(target->shape));
  results.front() = target;
  return write(target, b.convert(read(result), target->element));
}

LogicalResult Call::checkResults() {
  if (failed(expectResults(results.size())))
    return failure();
  for (auto [result, record] : llvm::zip(results, records)) {
    if (!result)
      continue;
    // Autocast on the exporting device may have picked another float type.
    Type element =
        convertScalarType(b.builder.getContext(), record->scalarType);
    if (result->shape != record->layout.shape ||
        (result->element != element &&
         !(isFloatType(result->element) && isFloatType(element))))
      return error("it gives " + describe(result->element) +
                   describe(result->shape) + ", but the graph records " +
                   describe(element) + describe(record->layout.shape));
    if (!result->layout)
      result->layout = record->layout;
  }
  return success();
}

//===----------------------------------------------------------------------===//
// What rules use
//===----------------------------------------------------------------------===//

const Call::Binding &Call::find(StringRef name) const {
  for (const Binding &binding : bindings)
    if (binding.parameter->name == name)
      return binding;
  llvm::reportFatalInternalError("the signature of " + Twine(node.target) +
                                 " has no " + name);
}

const Argument &Call::argument(StringRef name) const {
  return find(name).argument;
}

bool Call::has(StringRef name) const {
  return argument(name).kind != Given::None;
}

Type Call::dtype(StringRef name, Type ifNone) const {
  return has(name) ? convertScalarType(b.builder.getContext(), integer(name))
                   : ifNone;
}

ArrayRef<Tensor *> Call::tensors(StringRef name) const {
  return find(name).tensors;
}

Value Call::value(StringRef name) {
  return has(name) ? read(tensor(name)) : Value();
}

Value Call::as(StringRef name, Type element) {
  if (!isNumber(name))
    return b.convert(value(name), element);
  if (isFloatType(element))
    return b.constant({}, element, number(name));
  Value exact = argument(name).kind == Given::Float
                    ? b.constant({}, b.builder.getF64Type(), number(name))
                    : b.integer({}, b.builder.getI64Type(), integer(name));
  return b.convert(exact, element);
}

Value Call::wideOperand(StringRef name) {
  return isNumber(name) ? as(name, widenType(commonType))
                        : b.widen(operand(name));
}

Type Call::recordedType() const {
  return convertScalarType(b.builder.getContext(), recorded().scalarType);
}

Type Call::defaultFloatType() const {
  // Only the result's record shows that the default was changed.
  return recordedType().isF64() ? recordedType() : b.builder.getF32Type();
}

LogicalResult Call::expectShape(Dims shape) {
  if (shape == Dims(recorded().layout.shape) && !recorded().isEmpty())
    return success();
  return error("it gives the shape " + describe(shape) +
               ", but the graph records " + describe(recorded().layout.shape));
}

LogicalResult Call::expectResults(size_t count) {
  if (count == records.size())
    return success();
  return error("it has " + Twine(count) + " results, but the graph records " +
               Twine(records.size()));
}

LogicalResult Call::expectCountable(Dims shape) {
  if (countElements(shape).value_or(0) > 0)
    return success();
  return error("it needs a tensor of shape " + describe(shape) +
               ", which is empty or too large");
}

LogicalResult Call::expectFewSteps(int64_t count) {
  if (count <= kMaxUnrolledSteps)
    return success();
  return error("it takes " + Twine(count) + " steps, above the limit of " +
               Twine(kMaxUnrolledSteps));
}

LogicalResult Call::give(Value value) {
  if (!context.gradEnabled)
    value = memory.stopGradient(b, value);
  return giveArgument(memory.allocate(value));
}

LogicalResult Call::giveView(Tensor *view) {
  if (!context.gradEnabled)
    view = memory.detach(view);
  // Reading now gives the view's ops this call's location.
  if (!view->isEmpty())
    read(view);
  return giveArgument(view);
}

LogicalResult Call::giveCopyForView(Tensor *base, Value value) {
  if (failed(give(value)))
    return failure();
  for (Tensor *tensor : {base, results.back()})
    tensor->storage->whyFixed = "it changes memory that as_strided() or "
                                "unfold() shares; clone() that first";
  return success();
}

LogicalResult Call::giveArgument(Tensor *tensor) {
  results.push_back(tensor);
  return success();
}

LogicalResult Call::write(Tensor *tensor, Value value) {
  if (llvm::Error refusal = memory.write(b, tensor, value, context.gradEnabled))
    return error(llvm::toString(std::move(refusal)));
  return success();
}

LogicalResult Call::error(const Twine &reason) {
  message = reason.str();
  return failure();
}

} // namespace quipc::importer
