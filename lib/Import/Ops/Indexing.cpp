//===- Indexing.cpp - Reading and writing at run-time positions -----------===//

#include "Ops/Formulas.h"

#include "dialects/Quip/SortOps.h"
#include "quipc/Analysis/Indexing.h"

namespace quipc::importer {

static Value checkedAlong(Call &call, StringRef name, int64_t size) {
  return checkIndices(call.b, call.value(name), 0, size);
}

/// Lets indices count from the end.
static Value wrapIndices(TensorBuilder &b, Value indices, int64_t size) {
  indices = checkIndices(b, indices, -size, size);
  return b.select(b.compare(Comparison::Lt, indices, 0.0),
                  b.add(indices, static_cast<double>(size)), indices);
}

//===----------------------------------------------------------------------===//
// Advanced indexing
//===----------------------------------------------------------------------===//

namespace {
/// Index tensors, reduced to one that picks along one dimension.
struct LinearIndex {
  /// Brings the indexed dimensions together.
  Shape permutation;
  Shape permutedShape;
  /// With the indexed dimensions merged into `dim`.
  Shape mergedShape;
  int64_t dim = 0;
  Value indices;
  /// Whether the first index just counts through its dimension, as in
  /// x[arange(len(x)), y]. That dimension is then not merged, but comes before
  /// `dim`, and each of its positions has indices of its own.
  bool isBatched = false;

  /// Of the elements that the indices name in `merged`.
  Shape getTakenShape() const {
    return replaceDims(mergedShape, dim - isBatched, 1 + isBatched,
                       shapeOf(indices));
  }
  /// The indices of a batched gather or scatter, before they are broadcast.
  Value alignBatched(TensorBuilder &b) const {
    int64_t batch = mergedShape[dim - 1];
    Shape shape = lineShape(std::ssize(mergedShape), dim - 1, batch);
    shape[dim] = sizeOf(indices) / batch;
    return b.reshape(indices, shape);
  }
  Shape getBatchedShape() const {
    return replaceDims(mergedShape, dim, 1,
                       sizeOf(indices) / mergedShape[dim - 1]);
  }

  Value merge(TensorBuilder &b, Value x) const {
    return b.reshape(b.transpose(x, permutation), mergedShape);
  }
  Value unmerge(TensorBuilder &b, Value x) const {
    return b.transpose(b.reshape(x, permutedShape),
                       invertPermutation(permutation));
  }
};
} // namespace

static bool isMask(Tensor *index) {
  return index &&
         (isBoolType(index->element) || index->element.isUnsignedInteger());
}

/// Whether `index` counts to `size` along the first dimension of all `indices`.
static bool countsThrough(Call &call, Tensor *index, int64_t size) {
  for (Tensor *other : call.tensors("indices"))
    if (other && (other->rank() > index->rank() ||
                  (other->rank() == index->rank() && other->rank() > 0 &&
                   other->shape.front() > size)))
      return false;
  return index->rank() > 0 && index->shape.front() == size &&
         LinearValues().getForm(call.read(index)) ==
             getVariables(index->shape).front();
}

static FailureOr<LinearIndex> linearize(Call &call) {
  TensorBuilder &b = call.b;
  Tensor *self = call.tensor("self");
  Shape indexed;
  LinearIndex linear;
  int64_t positions = 1;
  for (auto [position, index] : llvm::enumerate(call.tensors("indices"))) {
    auto dim = static_cast<int64_t>(position);
    if (!index)
      continue;
    if (isMask(index))
      return call.error("a mask makes the number of elements depend on its "
                        "values; write torch.where(mask, new, old)");
    if (dim >= self->rank() || isFloatType(index->element))
      return call.error("it needs integer indices, for at most " +
                        Twine(self->rank()) + " dimensions");
    if (linear.indices &&
        !broadcastShapes(shapeOf(linear.indices), index->shape))
      return call.error("the indices' shapes do not broadcast");
    int64_t size = self->shape[dim];
    if (indexed.empty() && countsThrough(call, index, size)) {
      linear.isBatched = true;
      linear.indices = b.integer(index->shape, b.builder.getI64Type(), 0);
      indexed.push_back(dim);
      continue;
    }
    Value wrapped = wrapIndices(b, call.read(index), size);
    linear.indices =
        linear.indices
            ? b.add(b.mul(linear.indices, static_cast<double>(size)), wrapped)
            : wrapped;
    positions *= size;
    indexed.push_back(dim);
  }
  if (indexed.empty())
    return call.error("it has no indices");

  // As in NumPy, indexed dimensions that are not adjacent go to the front.
  auto count = static_cast<int64_t>(indexed.size());
  linear.dim = indexed.back() - indexed.front() < count ? indexed.front() : 0;
  for (int64_t dim : llvm::seq(self->rank()))
    if (!llvm::is_contained(indexed, dim))
      linear.permutation.push_back(dim);
  linear.permutation = replaceDims(linear.permutation, linear.dim, 0, indexed);
  for (int64_t dim : linear.permutation)
    linear.permutedShape.push_back(self->shape[dim]);
  linear.dim += linear.isBatched;
  linear.mergedShape = replaceDims(linear.permutedShape, linear.dim,
                                   count - linear.isBatched, positions);
  return linear;
}

static LogicalResult importIndex(Call &call) {
  FailureOr<LinearIndex> linear = linearize(call);
  if (failed(linear))
    return failure();
  TensorBuilder &b = call.b;
  Value merged = linear->merge(b, call.value("self"));
  if (!linear->isBatched)
    return call.give(take(b, merged, linear->dim, linear->indices));
  Value indices =
      b.broadcast(linear->alignBatched(b), linear->getBatchedShape());
  return call.give(b.reshape(b.gather(merged, indices, linear->dim),
                             linear->getTakenShape()));
}

//===----------------------------------------------------------------------===//
// Writing
//===----------------------------------------------------------------------===//

/// `indices` has the rank of `updates`, and broadcasts to its shape.
static Value scatterAdd(TensorBuilder &b, Value input, Value indices,
                        Value updates, int64_t dim) {
  Type element = elementOf(input);
  // The dialect scatters only floats, and f64 counts exactly up to 2^53.
  Type sumType = isFloat(input) ? element : b.builder.getF64Type();
  Value sums = b.scatterAdd(b.convert(input, sumType),
                            b.broadcast(indices, shapeOf(updates)),
                            b.convert(updates, sumType), dim);
  return b.convert(sums, element);
}

/// For each of `size` positions, the last of `indices` that names it, or -1.
static Value findLastNaming(TensorBuilder &b, Value indices, int64_t dim,
                            int64_t size) {
  // Comparing all pairs fuses with its neighbours, and sorting does not.
  constexpr int64_t kMostCompared = 32;
  Dims shape = shapeOf(indices);
  if (std::min(shape[dim], size) <= kMostCompared) {
    Shape pairs = replaceDims(shape, dim, 0, size);
    Value hits = b.compare(Comparison::Eq, b.iota(pairs, dim),
                           b.reshape(indices, replaceDims(shape, dim, 0, {1})));
    Value last = b.reduce(
        ReduceKind::Max, b.select(hits, b.iota(pairs, dim + 1), -1.0), dim + 1);
    return b.reshape(last, replaceDims(shape, dim, 1, size));
  }
  int64_t inner = rankOf(indices) - 1;
  Value keys = b.swapDims(indices, dim, inner),
        order = b.create<ArgsortOp>(keys, /*descending=*/false),
        sorted = b.gather(keys, order, inner);
  Value next =
      b.pad(b.slice(sorted, inner, 1, shape[dim] - 1), inner, 0, 1, -1);
  Value none = b.integer(replaceDims(shapeOf(keys), inner, 1, size),
                         elementOf(order), -1);
  Value raises =
      b.select(b.compare(Comparison::Ne, sorted, next), b.add(order, 1.0), 0.0);
  return b.swapDims(scatterAdd(b, none, sorted, raises, inner), dim, inner);
}

/// Like `scatterAdd`, but replaces. The last update wins, so the outcome is
/// fixed even where PyTorch's is not.
static Value scatterReplace(TensorBuilder &b, Value input, Value indices,
                            Value updates, int64_t dim) {
  Value last = findLastNaming(b, indices, dim, shapeOf(input)[dim]);
  Value chosen = b.gather(
      updates, b.broadcast(b.binary<MaxOp>(last, 0.0), shapeOf(input)), dim);
  return b.select(b.compare(Comparison::Ge, last, 0.0), chosen, input);
}

static LogicalResult expectFit(Call &call, Value updates, Dims taken) {
  if (broadcastsTo(shapeOf(updates), taken))
    return success();
  return call.error("values of shape " + describe(shapeOf(updates)) +
                    " do not fit " + describe(taken));
}

static FailureOr<Value> putBatched(Call &call, Value merged,
                                   const LinearIndex &linear, Value updates,
                                   bool accumulate) {
  TensorBuilder &b = call.b;
  if (failed(expectFit(call, updates, linear.getTakenShape())))
    return failure();
  updates = b.reshape(b.broadcast(updates, linear.getTakenShape()),
                      linear.getBatchedShape());
  return (accumulate ? scatterAdd : scatterReplace)(
      b, merged, linear.alignBatched(b), updates, linear.dim);
}

/// The inverse of `take`. `updates` broadcasts to the shape that it gives.
static FailureOr<Value> put(Call &call, Value input, int64_t dim, Value indices,
                            Value updates, bool accumulate) {
  TensorBuilder &b = call.b;
  Shape taken = replaceDims(shapeOf(input), dim, 1, shapeOf(indices));
  if (failed(expectFit(call, updates, taken)))
    return failure();
  int64_t count = sizeOf(indices);
  updates = b.reshape(b.broadcast(updates, taken),
                      replaceDims(shapeOf(input), dim, 1, count));
  indices = b.reshape(indices, lineShape(rankOf(input), dim, count));
  return (accumulate ? scatterAdd : scatterReplace)(b, input, indices, updates,
                                                    dim);
}

/// x[mask] = y has a fixed shape as long as y is the same for every position.
static FailureOr<Value> putWhereMask(Call &call, Value x, Value values) {
  TensorBuilder &b = call.b;
  ArrayRef<Tensor *> indices = call.tensors("indices");
  Tensor *mask = indices.back();
  auto first = static_cast<int64_t>(indices.size() - 1);
  int64_t after = rankOf(x) - first - mask->rank();
  if (after < 0 || shapeOf(x).slice(first, mask->rank()) != Dims(mask->shape))
    return call.error("the mask's shape does not match the tensor's");
  Dims rest = shapeOf(x).take_back(after);
  if (sizeOf(values) == 1)
    values = b.reshape(values, {});
  if (!broadcastsTo(shapeOf(values), rest))
    return call.error("a mask makes the number of elements depend on its "
                      "values; write torch.where(mask, new, old)");
  Value chosen =
      b.reshape(toBool(b, call.read(mask)),
                replaceDims(mask->shape, mask->rank(), 0, Shape(after, 1)));
  return b.select(chosen, call.flag("accumulate") ? b.add(x, values) : values,
                  x);
}

static LogicalResult importIndexPut(Call &call) {
  TensorBuilder &b = call.b;
  Value x = call.value("self"), values = call.as("values", elementOf(x));
  ArrayRef<Tensor *> indices = call.tensors("indices");
  if (!indices.empty() && isMask(indices.back()) &&
      llvm::none_of(indices.drop_back(), [](Tensor *index) { return index; })) {
    FailureOr<Value> result = putWhereMask(call, x, values);
    return failed(result) ? failure() : call.give(*result);
  }
  FailureOr<LinearIndex> linear = linearize(call);
  if (failed(linear))
    return failure();
  bool accumulate = call.flag("accumulate");
  FailureOr<Value> result =
      linear->isBatched
          ? putBatched(call, linear->merge(b, x), *linear, values, accumulate)
          : put(call, linear->merge(b, x), linear->dim, linear->indices, values,
                accumulate);
  return failed(result) ? failure() : call.give(linear->unmerge(b, *result));
}

/// The checked `index` of an op that picks whole slices, as a vector.
static Value sliceIndices(Call &call) {
  Value indices = checkedAlong(call, "index",
                               call.tensor("self")->shape[call.integer("dim")]);
  return call.b.reshape(indices, sizeOf(indices));
}

static LogicalResult givePutSlices(Call &call, Value updates, bool accumulate) {
  FailureOr<Value> result = put(call, call.value("self"), call.integer("dim"),
                                sliceIndices(call), updates, accumulate);
  return failed(result) ? failure() : call.give(*result);
}

static LogicalResult importIndexAdd(Call &call) {
  TensorBuilder &b = call.b;
  Value source = b.widen(call.as("source", call.tensor("self")->element));
  if (call.number("alpha") != 1)
    source = b.mul(source, call.as("alpha", elementOf(source)));
  return givePutSlices(call, source, /*accumulate=*/true);
}

//===----------------------------------------------------------------------===//
// One index for each element
//===----------------------------------------------------------------------===//

/// The leading part of `x` that has `shape`, leaving `keptDim` whole.
static FailureOr<Value> cropTo(Call &call, Value x, Dims shape,
                               int64_t keptDim = -1) {
  Dims whole = shapeOf(x);
  bool fits = whole.size() == shape.size();
  for (int64_t dim = 0; fits && dim < rankOf(x); ++dim) {
    fits = dim == keptDim || shape[dim] <= whole[dim];
    if (fits && dim != keptDim && shape[dim] < whole[dim])
      x = call.b.slice(x, dim, 0, shape[dim]);
  }
  if (!fits)
    return call.error("an index of shape " + describe(shape) +
                      " does not fit " + describe(whole));
  return x;
}

static LogicalResult importGather(Call &call) {
  if (call.flag("sparse_grad"))
    return call.error("sparse gradients are not supported");
  int64_t dim = call.integer("dim");
  FailureOr<Value> input =
      cropTo(call, call.value("self"), call.tensor("index")->shape, dim);
  if (failed(input))
    return failure();
  Value indices = checkedAlong(call, "index", shapeOf(*input)[dim]);
  return call.give(call.b.gather(*input, indices, dim));
}

static LogicalResult importTakeAlongDim(Call &call) {
  TensorBuilder &b = call.b;
  Value x = call.value("self"), indices = call.value("indices");
  if (!call.has("dim")) {
    x = b.reshape(x, sizeOf(x));
    indices = b.reshape(indices, sizeOf(indices));
  }
  int64_t dim = call.integer("dim"), size = shapeOf(x)[dim];
  std::optional<Shape> shape =
      broadcastShapes(replaceDims(shapeOf(x), dim, 1, {1}), shapeOf(indices));
  if (!shape || rankOf(x) != rankOf(indices))
    return call.error("an index of shape " + describe(shapeOf(indices)) +
                      " does not fit " + describe(shapeOf(x)));
  return call.give(b.gather(b.broadcast(x, replaceDims(*shape, dim, 1, size)),
                            b.broadcast(wrapIndices(b, indices, size), *shape),
                            dim));
}

using Scatter = llvm::function_ref<Value(
    TensorBuilder &b, Value input, Value indices, Value updates, int64_t dim)>;

static LogicalResult giveScattered(Call &call, StringRef source,
                                   Scatter scatter) {
  TensorBuilder &b = call.b;
  Tensor *self = call.tensor("self");
  Dims shape = call.tensor("index")->shape;
  int64_t dim = call.integer("dim");
  Value values = call.as(source, self->element);
  FailureOr<Value> updates = call.isNumber(source)
                                 ? b.broadcast(values, shape)
                                 : cropTo(call, values, shape);
  if (failed(updates))
    return failure();
  FailureOr<Value> touched = cropTo(call, call.read(self), shape, dim);
  if (failed(touched))
    return failure();
  if (failed(
          call.expectCountable(replaceDims(shape, dim, 0, self->shape[dim]))))
    return failure();
  Value result =
      scatter(b, *touched, checkedAlong(call, "index", self->shape[dim]),
              *updates, dim);

  // The index may cover only the leading part of the other dimensions.
  Tensor *whole = call.memory.allocate(call.read(self)), *part = whole;
  for (int64_t other : llvm::seq(self->rank()))
    if (other != dim && shape[other] < self->shape[other])
      part = call.memory.slice(part, other, 0, shape[other]);
  llvm::cantFail(call.memory.write(b, part, result, /*gradEnabled=*/true));
  return call.give(call.read(whole));
}

/// `reduction` is one of scatter_reduce's. A position that no update names
/// keeps its value.
static Value scatterReduce(TensorBuilder &b, Value input, Value indices,
                           Value updates, int64_t dim, StringRef reduction,
                           bool includesInput) {
  Value hits = scatterAdd(b, b.constantLike(input, 0), indices,
                          b.constantLike(updates, 1), dim);
  Value counts = includesInput ? b.constant({}, b.builder.getI1Type(), 1)
                               : b.compare(Comparison::Eq, hits, 0.0);
  if (reduction == "sum" || reduction == "mean") {
    Value sum =
        scatterAdd(b, b.select(counts, input, 0.0), indices, updates, dim);
    return reduction == "sum"
               ? sum
               : b.div(sum, b.add(hits, b.convert(counts, elementOf(hits))));
  }

  ReduceKind kind = reduction == "amax" ? ReduceKind::Max : ReduceKind::Min;
  Value neutral = reduction == "prod" ? b.constant({}, elementOf(input), 1)
                                      : b.identity(kind, {}, elementOf(input));
  auto spread = [&](Value x, int64_t at) {
    return b.reshape(x, replaceDims(shapeOf(x), at, 0, {1}));
  };
  Shape pairs = replaceDims(shapeOf(updates), dim, 0, shapeOf(input)[dim]);
  Value named = b.select(
      b.compare(Comparison::Eq, b.iota(pairs, dim), spread(indices, dim)),
      spread(updates, dim), neutral);
  Value all = b.concat(
      {spread(b.select(counts, input, neutral), dim + 1), named}, dim + 1);
  return b.reshape(reduction == "prod" ? productAlong(b, all, dim + 1)
                                       : b.reduce(kind, all, dim + 1),
                   shapeOf(input));
}

static LogicalResult importScatterReduce(Call &call) {
  StringRef reduction = call.text("reduce");
  Type element = call.tensor("self")->element;
  if (!llvm::is_contained({"sum", "mean", "prod", "amax", "amin"}, reduction))
    return call.error("reduce must be sum, mean, prod, amax or amin");
  if (isBoolType(element) || (reduction == "mean" && !isFloatType(element)))
    return call.error("it needs floats");
  return giveScattered(
      call, "src",
      [&](TensorBuilder &b, Value input, Value indices, Value updates,
          int64_t dim) {
        Type wide =
            isFloatType(element) ? widenType(element) : b.builder.getI64Type();
        return b.convert(scatterReduce(b, b.convert(input, wide), indices,
                                       b.convert(updates, wide), dim, reduction,
                                       call.flag("include_self")),
                         element);
      });
}

/// The n-th position that the mask picks gets the source's n-th element. A mask
/// that picks whole rows, as that of image tokens does, counts only those.
static LogicalResult importMaskedScatter(Call &call) {
  TensorBuilder &b = call.b;
  Value mask = call.value("mask"), source = call.as("source", call.commonType);
  while (auto spread = mask.getDefiningOp<BroadcastOp>())
    mask = spread.getInput();
  Shape rows = call.commonShape;
  int64_t width = 1;
  if (rankOf(mask) > 0 && shapeOf(mask).back() == 1 &&
      sizeOf(source) % rows.back() == 0)
    std::swap(width, rows.back());
  mask = b.reshape(b.broadcast(mask, rows), product(rows));
  int64_t count = sizeOf(source) / width;
  Value positions =
      b.select(mask, b.sub(b.unary<CumsumOp>(toIndex(b, mask)), 1.0), 0.0);
  Value picked = take(b, b.reshape(source, {count, width}), 0,
                      checkIndices(b, positions, 0, count));
  return call.give(b.select(call.value("mask"),
                            b.reshape(picked, call.commonShape),
                            call.operand("self")));
}

//===----------------------------------------------------------------------===//
// Embeddings
//===----------------------------------------------------------------------===//

static LogicalResult importEmbedding(Call &call) {
  TensorBuilder &b = call.b;
  if (call.flag("scale_grad_by_freq") || call.flag("sparse"))
    return call.error("scale_grad_by_freq and sparse are not supported");
  Value weight = call.value("weight");
  if (rankOf(weight) != 2)
    return call.error("the weight must be a matrix");
  Value indices = checkedAlong(call, "indices", shapeOf(weight)[0]);
  Value rows = take(b, weight, 0, indices);
  if (call.integer("padding_idx") < 0 || !call.memory.carriesGradient(rows))
    return call.give(rows);
  Value isPadding = b.compare(
      Comparison::Eq,
      b.reshape(indices, replaceDims(shapeOf(rows), rankOf(indices), 1, {1})),
      call.number("padding_idx"));
  return call.give(b.select(isPadding, b.unary<StopGradientOp>(rows), rows));
}

/// The bag of each of `count` indices, from where the bags start.
static Value findBags(TensorBuilder &b, Value offsets, int64_t count) {
  Value starts = scatterAdd(b, b.constant(count + 1, elementOf(offsets), 0),
                            offsets, b.constantLike(offsets, 1), 0);
  return b.sub(b.unary<CumsumOp>(b.slice(starts, 0, 0, count)), 1.0);
}

static LogicalResult importEmbeddingBag(Call &call) {
  TensorBuilder &b = call.b;
  constexpr StringRef kReductions[] = {"sum", "mean", "amax"};
  Tensor *weight = call.tensor("weight"), *offsets = call.tensor("offsets");
  int64_t count = product(call.tensor("indices")->shape),
          mode = call.integer("mode");
  if (call.flag("scale_grad_by_freq") || call.flag("sparse"))
    return call.error("scale_grad_by_freq and sparse are not supported");
  if (weight->rank() != 2 || offsets->rank() != 1 || mode < 0 || mode > 2 ||
      (call.has("per_sample_weights") &&
       product(call.tensor("per_sample_weights")->shape) != count))
    return call.error("it needs a matrix, a vector of offsets, a known mode, "
                      "and no weights or one for each index");
  int64_t bags = offsets->shape[0] - call.integer("include_last_offset"),
          width = weight->shape[1];
  if (failed(call.expectResults(4)) ||
      failed(call.expectShape({bags, width})) ||
      failed(call.expectCountable({bags + 1, count, width})))
    return failure();

  Value indices =
      b.reshape(checkedAlong(call, "indices", weight->shape[0]), count);
  Value rows = b.widen(take(b, call.read(weight), 0, indices));
  if (call.has("per_sample_weights"))
    rows = b.mul(rows, b.reshape(call.as("per_sample_weights", elementOf(rows)),
                                 {count, 1}));
  // Padding goes to a further bag, as does what follows a last offset.
  Value places = findBags(b, checkedAlong(call, "offsets", count + 1), count);
  if (int64_t padding = call.integer("padding_idx"); call.has("padding_idx"))
    places = b.select(
        b.compare(Comparison::Eq, indices,
                  asNumber(padding < 0 ? padding + weight->shape[0] : padding)),
        asNumber(bags), places);
  Value result =
      scatterReduce(b, b.constant({bags + 1, width}, elementOf(rows), 0),
                    b.reshape(places, {count, 1}), rows, 0, kReductions[mode],
                    /*includesInput=*/false);
  if (failed(
          call.give(b.convert(b.slice(result, 0, 0, bags), weight->element))))
    return failure();
  // The other results serve PyTorch's own backward.
  return success(llvm::all_of(llvm::seq(3), [&](int) {
    return succeeded(call.giveArgument(nullptr));
  }));
}

static LogicalResult importOneHot(Call &call) {
  TensorBuilder &b = call.b;
  Tensor *self = call.tensor("self");
  int64_t classes = call.integer("num_classes");
  if (failed(
          call.expectShape(replaceDims(self->shape, self->rank(), 0, classes))))
    return failure();
  Value labels = b.reshape(checkedAlong(call, "self", classes),
                           replaceDims(self->shape, self->rank(), 0, {1}));
  return call.give(
      toIndex(b, b.compare(Comparison::Eq, labels, b.iota(classes))));
}

void addIndexing(OpTable &table) {
  table.add("embedding",
            "Tensor weight, IndexTensor indices, Int padding_idx=-1, Bool "
            "scale_grad_by_freq=False, Bool sparse=False",
            importEmbedding);
  table.add(
      "embedding_bag",
      "FloatTensor weight, IndexTensor indices, IndexTensor offsets, Bool "
      "scale_grad_by_freq=False, Int mode=0, Bool sparse=False, FloatTensor? "
      "per_sample_weights, Bool include_last_offset=False, Int? padding_idx",
      importEmbeddingBag);
  table.add("masked_scatter", "Operand self, Mask mask, Tensor source",
            importMaskedScatter);
  table.add("one_hot", "IndexTensor self, Int num_classes=-1", importOneHot);
  table.add("index", "Tensor self, OptionalTensors indices", importIndex);
  table.add("index_put",
            "Tensor self, OptionalTensors indices, Tensor values, Bool "
            "accumulate=False",
            importIndexPut, Autocast::Widest);
  table.add("take_along_dim", "Tensor self, IndexTensor indices, Dim? dim",
            importTakeAlongDim);

  StringRef indexed = "Tensor self, Dim dim, IndexTensor index";
  table.add("index_select", indexed, [](Call &call) {
    return call.give(take(call.b, call.value("self"), call.integer("dim"),
                          sliceIndices(call)));
  });
  table.add("index_add", indexed + ", Tensor source, Number alpha=1",
            importIndexAdd);
  table.add("index_copy", indexed + ", Tensor source", [](Call &call) {
    return givePutSlices(call, call.as("source", call.tensor("self")->element),
                         /*accumulate=*/false);
  });
  table.add("scatter_reduce",
            indexed + ", Tensor src, String reduce, Bool include_self=True",
            importScatterReduce);
  table.add("gather", indexed + ", Bool sparse_grad=False", importGather);
  table.add("scatter.src", indexed + ", Tensor src", [](Call &call) {
    return giveScattered(call, "src", scatterReplace);
  });
  table.add("scatter.value", indexed + ", Number value", [](Call &call) {
    return giveScattered(call, "value", scatterReplace);
  });
  table.add(
      "scatter_add", indexed + ", Tensor src",
      [](Call &call) { return giveScattered(call, "src", scatterAdd); },
      Autocast::Widest);
}

} // namespace quipc::importer
