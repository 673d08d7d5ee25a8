//===- Products.cpp - Matrix products and einsum --------------------------===//

#include "Ops/Formulas.h"

#include "llvm/ADT/StringExtras.h"

namespace quipc::importer {

static LogicalResult expectSameType(Call &call, Value lhs, Value rhs) {
  if (elementOf(lhs) == elementOf(rhs))
    return success();
  return call.error(
      "it mixes " + describe(elementOf(lhs)) + " and " +
      describe(elementOf(rhs)) +
      ", which needs autocast: use precision bf16, or convert one");
}

/// A product of rank 2 or 3.
static Value contract(TensorBuilder &b, Value lhs, Value rhs,
                      Value addend = {}) {
  // An outer product has nothing to add up, and this way it can be fused.
  if (shapeOf(lhs).back() == 1 && !addend)
    return b.mul(lhs, rhs);
  return b.matmul(lhs, rhs, addend);
}

/// torch.matmul, plus an addend that broadcasts to the result.
static FailureOr<Value> multiply(Call &call, Value lhs, Value rhs,
                                 Value addend = {}) {
  TensorBuilder &b = call.b;
  if (failed(expectSameType(call, lhs, rhs)) ||
      (addend && failed(expectSameType(call, lhs, addend))))
    return failure();
  Shape left(shapeOf(lhs)), right(shapeOf(rhs));
  if (left.size() == 1)
    left.insert(left.begin(), 1);
  if (right.size() == 1)
    right.push_back(1);
  std::optional<Shape> batch;
  if (!left.empty() && !right.empty() && left.back() == right.end()[-2])
    batch = broadcastShapes(Dims(left).drop_back(2), Dims(right).drop_back(2));
  if (!batch)
    return call.error("it cannot multiply " + describe(shapeOf(lhs)) + " by " +
                      describe(shapeOf(rhs)));

  int64_t rows = left.end()[-2], inner = left.back(), columns = right.back();
  Shape shape = *batch;
  if (rankOf(lhs) > 1)
    shape.push_back(rows);
  if (rankOf(rhs) > 1)
    shape.push_back(columns);
  if (addend && !broadcastsTo(shapeOf(addend), shape))
    return call.error("it cannot add " + describe(shapeOf(addend)) + " to " +
                      describe(shape));

  bool isBiasRow = addend && rankOf(addend) <= 1 && rankOf(rhs) > 1;
  int64_t batches = product(*batch);
  Shape flat{batches * rows, columns};
  if (product(Dims(right).drop_back(2)) == 1) {
    lhs = b.reshape(lhs, {batches * rows, inner});
    rhs = b.reshape(rhs, {inner, columns});
  } else {
    auto stack = [&](Value x, Dims full) {
      Dims matrix = full.take_back(2);
      auto rank = static_cast<int64_t>(batch->size());
      x = b.broadcast(b.reshape(x, full), replaceDims(*batch, rank, 0, matrix));
      return b.reshape(x, {batches, matrix[0], matrix[1]});
    };
    lhs = stack(lhs, left);
    rhs = stack(rhs, right);
    flat = {batches, rows, columns};
  }
  if (addend && !isBiasRow)
    addend = b.reshape(b.broadcast(addend, shape), flat);
  return b.reshape(contract(b, lhs, rhs, addend), shape);
}

static LogicalResult giveProduct(Call &call, Value lhs, Value rhs,
                                 Value addend = {}) {
  FailureOr<Value> result = multiply(call, lhs, rhs, addend);
  return failed(result) ? failure() : call.give(*result);
}

/// For an op whose only arguments are the two factors.
static LogicalResult importMatmul(Call &call) {
  return giveProduct(call, call.valueAt(0), call.valueAt(1));
}

/// With `out_dtype`, a product of 16-bit factors is not rounded.
static LogicalResult importMatrixProduct(Call &call) {
  Value lhs = call.valueAt(0), rhs = call.valueAt(1);
  Type element = call.dtype("out_dtype", elementOf(lhs));
  if (element == elementOf(lhs))
    return giveProduct(call, lhs, rhs);
  if (element != widenType(elementOf(lhs)) ||
      call.memory.carriesGradient(lhs) || call.memory.carriesGradient(rhs))
    return call.error("out_dtype may only be float32, for 16-bit factors that "
                      "need no gradient");
  if (failed(expectSameType(call, lhs, rhs)))
    return failure();
  Dims left = shapeOf(lhs), right = shapeOf(rhs);
  if (left.size() < 2 || left.size() > 3 || right.size() != left.size() ||
      left.drop_back(2) != right.drop_back(2) || left.back() != right.end()[-2])
    return call.error("it cannot multiply " + describe(left) + " by " +
                      describe(right));
  return call.give(call.b.matmul(lhs, rhs, {}, element));
}

static LogicalResult importLinear(Call &call) {
  Value weight = call.value("weight");
  if (rankOf(weight) > 2)
    return call.error("the weight must be a matrix or a vector");
  if (rankOf(weight) == 2)
    weight = call.b.transposeMatrix(weight);
  return giveProduct(call, call.value("input"), weight, call.value("bias"));
}

/// beta * self + alpha * (second argument @ third argument).
static LogicalResult importAddProduct(Call &call) {
  TensorBuilder &b = call.b;
  Value lhs = call.valueAt(1), rhs = call.valueAt(2);
  double alpha = call.number("alpha"), beta = call.number("beta");
  if (alpha == 1 && beta == 1)
    return giveProduct(call, lhs, rhs, call.value("self"));

  FailureOr<Value> term = multiply(call, lhs, rhs);
  if (failed(term))
    return failure();
  Value result = b.mul(b.widen(*term), alpha);
  // With beta 0, not even NaN in `self` counts.
  if (beta != 0) {
    Value self = call.as("self", elementOf(result));
    if (!broadcastsTo(shapeOf(self), shapeOf(result)))
      return call.error("it cannot add " + describe(shapeOf(self)) + " to " +
                        describe(shapeOf(result)));
    result = b.add(result, b.mul(self, beta));
  }
  return call.give(b.convert(result, elementOf(lhs)));
}

static LogicalResult importBilinear(Call &call) {
  TensorBuilder &b = call.b;
  Value first = call.value("input1"), second = call.value("input2"),
        weight = call.value("weight");
  Dims sizes = shapeOf(weight);
  if (sizes.size() != 3 || rankOf(first) == 0 ||
      shapeOf(second) !=
          Dims(replaceDims(shapeOf(first), rankOf(first) - 1, 1, sizes[2])) ||
      (call.has("bias") && call.tensor("bias")->shape != Shape{sizes[0]}))
    return call.error("a weight of " + describe(sizes) +
                      " does not fit its inputs or its bias");
  FailureOr<Value> forms = multiply(
      call, first,
      b.reshape(b.swapDims(weight, 0, 1), {sizes[1], sizes[0] * sizes[2]}));
  if (failed(forms))
    return failure();
  int64_t last = rankOf(first) - 1;
  Value matrices = b.widen(
      b.reshape(*forms, replaceDims(shapeOf(second), last, 0, sizes[0])));
  Value rows = b.reshape(b.convert(second, elementOf(matrices)),
                         replaceDims(shapeOf(second), last, 0, {1}));
  Value result = b.reshape(b.reduceRows(ReduceKind::Sum, b.mul(matrices, rows)),
                           shapeOf(matrices).drop_back());
  if (call.has("bias"))
    result = b.add(result, call.as("bias", elementOf(result)));
  return call.give(b.convert(result, elementOf(first)));
}

static LogicalResult importOuter(Call &call) {
  TensorBuilder &b = call.b;
  Type element =
      promoteTypes(call.tensor("self")->element, call.tensor("vec2")->element);
  Value column = call.as("self", element), row = call.as("vec2", element);
  column = b.reshape(column, {sizeOf(column), 1});
  row = b.reshape(row, sizeOf(row));
  return call.give(isBoolType(element) ? b.both(column, row)
                                       : b.mul(column, row));
}

//===----------------------------------------------------------------------===//
// einsum
//===----------------------------------------------------------------------===//

/// One label for each dimension: its letter, or for one that "..." stands for,
/// its negative position from the end of those.
static std::optional<Shape> parseSubscripts(StringRef text, int64_t rank) {
  auto [head, tail] = text.split("...");
  auto unnamed = rank - static_cast<int64_t>(head.size() + tail.size());
  if (unnamed < 0 || (unnamed > 0 && !text.contains("...")) ||
      !llvm::all_of(head, llvm::isAlpha) || !llvm::all_of(tail, llvm::isAlpha))
    return std::nullopt;
  Shape labels(head.begin(), head.end());
  llvm::append_range(labels, dimRange(-unnamed, 0));
  llvm::append_range(labels, tail);
  return labels;
}

/// Takes the diagonal of each two dimensions that share a label, and leaves its
/// label once. Fails if they differ in size.
static LogicalResult takeDiagonals(TensorBuilder &b, Value &x, Shape &labels) {
  for (int64_t dim : llvm::reverse(llvm::seq(rankOf(x)))) {
    int64_t first = llvm::find(labels, labels[dim]) - labels.begin(),
            size = shapeOf(x)[dim];
    if (first == dim)
      continue;
    if (shapeOf(x)[first] != size)
      return failure();
    Shape order = replaceDims(replaceDims(dimRange(0, rankOf(x)), dim, 1, {}),
                              first, 0, dim);
    x = b.transpose(x, order);
    x = b.slice(b.reshape(x, replaceDims(shapeOf(x), first, 2, size * size)),
                first, 0, size, size + 1);
    labels.erase(labels.begin() + dim);
  }
  return success();
}

/// Without "->", the result has "..." and the letters that appear once.
static Shape implicitOutput(ArrayRef<Shape> inputs) {
  Shape all, output;
  for (const Shape &labels : inputs)
    llvm::append_range(all, labels);
  for (int64_t label : all)
    if (label < 0 || llvm::count(all, label) == 1)
      output.push_back(label);
  llvm::sort(output);
  output.erase(llvm::unique(output), output.end());
  return output;
}

/// Gives `x` a dimension for each label of `order`, of size 1 if it has none.
static Value align(TensorBuilder &b, Value x, Dims labels, Dims order) {
  Shape permutation, shape;
  for (int64_t label : order) {
    const int64_t *found = llvm::find(labels, label);
    if (found != labels.end())
      permutation.push_back(found - labels.begin());
    shape.push_back(found == labels.end() ? 1 : shapeOf(x)[permutation.back()]);
  }
  return b.reshape(b.transpose(x, permutation), shape);
}

/// Multiplies aligned tensors, and sums over `summed`. The rank stays.
static Value contractAligned(TensorBuilder &b, Value lhs, Value rhs,
                             Dims summed) {
  enum Group : uint8_t { Batch, Rows, Inner, Columns };
  std::array<Shape, 4> groups;
  for (int64_t dim : llvm::seq(rankOf(lhs))) {
    bool inLhs = shapeOf(lhs)[dim] > 1, inRhs = shapeOf(rhs)[dim] > 1;
    bool isSummed = llvm::is_contained(summed, dim);
    if (isSummed && inLhs != inRhs) {
      Value &alone = inLhs ? lhs : rhs;
      alone = b.reduce(ReduceKind::Sum, alone, dim);
    }
    Group shared = isSummed ? Inner : Batch, own = inRhs ? Columns : Rows;
    groups[inLhs && inRhs ? shared : own].push_back(dim);
  }

  auto join = [&](std::initializer_list<Group> order) {
    Shape dims;
    for (Group group : order)
      llvm::append_range(dims, groups[group]);
    return dims;
  };
  auto extent = [&](Value x, Group group) {
    int64_t size = 1;
    for (int64_t dim : groups[group])
      size *= shapeOf(x)[dim];
    return size;
  };
  Value left =
      b.reshape(b.transpose(lhs, join({Batch, Rows, Inner, Columns})),
                {extent(lhs, Batch), extent(lhs, Rows), extent(lhs, Inner)});
  Value right =
      b.reshape(b.transpose(rhs, join({Batch, Inner, Columns, Rows})),
                {extent(rhs, Batch), extent(rhs, Inner), extent(rhs, Columns)});

  Shape order = join({Batch, Rows, Columns, Inner}), shape;
  for (int64_t dim : order)
    shape.push_back(llvm::is_contained(summed, dim)
                        ? 1
                        : std::max(shapeOf(lhs)[dim], shapeOf(rhs)[dim]));
  return b.transpose(b.reshape(contract(b, left, right), shape),
                     invertPermutation(order));
}

static LogicalResult importEinsum(Call &call) {
  TensorBuilder &b = call.b;
  ArrayRef<Tensor *> tensors = call.tensors("tensors");
  std::string equation = call.text("equation").str();
  llvm::erase(equation, ' ');
  auto refuse = [&] {
    return call.error("'" + equation + "' does not fit its operands");
  };
  auto [inputText, outputText] = StringRef(equation).split("->");
  SmallVector<Shape> inputs;
  for (StringRef text : llvm::split(inputText, ',')) {
    std::optional<Shape> labels;
    if (inputs.size() < tensors.size())
      labels = parseSubscripts(text, tensors[inputs.size()]->rank());
    if (!labels)
      return refuse();
    inputs.push_back(*labels);
  }
  auto rank = static_cast<int64_t>(call.recorded().layout.shape.size());
  std::optional<Shape> output = StringRef(equation).contains("->")
                                    ? parseSubscripts(outputText, rank)
                                    : implicitOutput(inputs);
  if (inputs.size() != tensors.size() || !output ||
      llvm::any_of(*output, [&](int64_t label) {
        return llvm::count(*output, label) > 1;
      }))
    return refuse();

  Shape order = *output;
  for (const Shape &labels : inputs)
    for (int64_t label : labels)
      if (!llvm::is_contained(order, label))
        order.push_back(label);
  SmallVector<Value> factors;
  std::optional<Shape> sizes = Shape();
  for (auto [tensor, labels] : llvm::zip(tensors, inputs)) {
    Value factor = call.read(tensor);
    if (failed(takeDiagonals(b, factor, labels)))
      return refuse();
    factors.push_back(align(b, factor, labels, order));
    if (!isFloat(factors.back()))
      return call.error("it needs floats");
    if (failed(expectSameType(call, factors.front(), factors.back())))
      return failure();
    sizes = broadcastShapes(*sizes, shapeOf(factors.back()));
    if (!sizes)
      return refuse();
  }

  Shape summed = dimRange(static_cast<int64_t>(output->size()),
                          static_cast<int64_t>(order.size()));
  Value result = factors.front();
  if (factors.size() == 1 && !summed.empty())
    result = b.reduce(ReduceKind::Sum, result, summed);
  for (size_t next = 1; next < factors.size(); ++next) {
    Shape finished;
    for (int64_t dim : summed)
      if (llvm::all_of(llvm::drop_begin(factors, next + 1),
                       [&](Value later) { return shapeOf(later)[dim] == 1; }))
        finished.push_back(dim);
    result = contractAligned(b, result, factors[next], finished);
  }
  return call.give(b.reshape(result, Dims(*sizes).take_front(output->size())));
}

void addProducts(OpTable &table) {
  constexpr Autocast kLower = Autocast::Lower;
  table.add("matmul linalg_matmul", "FloatTensor self, FloatTensor other",
            importMatmul, kLower);
  table.add("mm bmm",
            "FloatTensor self, FloatTensor mat2, ScalarType? out_dtype",
            importMatrixProduct, kLower);
  table.add("mv", "FloatTensor self, FloatTensor vec", importMatmul, kLower);
  table.add("dot", "FloatTensor self, FloatTensor tensor", importMatmul,
            Autocast::Widest);
  table.add("linear",
            "FloatTensor input, FloatTensor weight, FloatTensor? bias",
            importLinear, kLower);
  StringRef scales = ", Number beta=1, Number alpha=1";
  table.add("addmm",
            "FloatTensor self, FloatTensor mat1, FloatTensor mat2" + scales,
            importAddProduct, kLower);
  table.add("addmv",
            "FloatTensor self, FloatTensor mat, FloatTensor vec" + scales,
            importAddProduct, kLower);
  table.add("baddbmm",
            "FloatTensor self, FloatTensor batch1, FloatTensor batch2" + scales,
            importAddProduct, kLower);
  table.add("bilinear",
            "FloatTensor input1, FloatTensor input2, FloatTensor weight, "
            "FloatTensor? bias",
            importBilinear, Autocast::Widest);
  table.add("outer", "Tensor self, Tensor vec2", importOuter);
  table.add("einsum", "String equation, Tensors tensors, Hint path",
            importEinsum, kLower);
}

} // namespace quipc::importer
