//===- Reductions.cpp - Reductions, scans and softmax ---------------------===//

#include "Ops/Formulas.h"

namespace quipc::importer {

/// No dimensions means all.
static Shape reducedDims(Call &call) {
  Dims dims = call.integers("dim");
  return dims.empty() ? dimRange(0, call.tensor("self")->rank()) : Shape(dims);
}

/// Drops `dims` from `reduced`, unless the call keeps them.
static LogicalResult giveReduced(Call &call, Value reduced, Dims dims) {
  Shape shape;
  for (int64_t dim : llvm::seq(rankOf(reduced)))
    if (call.flag("keepdim") || !llvm::is_contained(dims, dim))
      shape.push_back(shapeOf(reduced)[dim]);
  return call.give(call.b.reshape(reduced, shape));
}

template <ReduceKind Kind>
static LogicalResult importSum(Call &call) {
  if (Kind == ReduceKind::Mean && !isFloatType(totalType(call)))
    return call.error("it needs floats");
  Shape dims = reducedDims(call);
  Value reduced = call.b.reduce(Kind, accumulated(call), dims);
  return giveReduced(call, call.b.convert(reduced, totalType(call)), dims);
}

template <ReduceKind Kind>
static LogicalResult importExtreme(Call &call) {
  Shape dims = reducedDims(call);
  return giveReduced(call, extreme(call.b, Kind, call.value("self"), dims),
                     dims);
}

/// `any` is the largest truth value, and `all` the smallest.
template <ReduceKind Kind>
static LogicalResult importTruth(Call &call) {
  TensorBuilder &b = call.b;
  Value x = call.value("self");
  Shape dims =
      call.has("dim") ? Shape(call.integers("dim")) : reducedDims(call);
  Value truth = extreme(b, Kind, toBool(b, x), dims);
  if (elementOf(x).isUnsignedInteger())
    truth = b.convert(truth, elementOf(x));
  return giveReduced(call, truth, dims);
}

template <ReduceKind Kind>
static LogicalResult importArgExtreme(Call &call) {
  TensorBuilder &b = call.b;
  Value x = call.value("self");
  if (call.has("dim")) {
    int64_t dim = call.integer("dim");
    return giveReduced(call, findExtreme(b, Kind, x, dim), dim);
  }
  Value position = findExtreme(b, Kind, b.reshape(x, sizeOf(x)), 0);
  return giveReduced(call, b.reshape(position, Shape(rankOf(x), 1)),
                     dimRange(0, rankOf(x)));
}

/// Unlike in `amax`, only the element that was found gets the gradient.
template <ReduceKind Kind>
static LogicalResult importExtremeWithIndex(Call &call) {
  Value x = call.value("self");
  int64_t dim = call.integer("dim");
  Value position = findExtreme(call.b, Kind, x, dim);
  if (failed(giveReduced(call, call.b.gather(x, position, dim), dim)))
    return failure();
  return giveReduced(call, position, dim);
}

template <bool TakesRoot, bool GivesMean>
static LogicalResult importVariance(Call &call) {
  TensorBuilder &b = call.b;
  Shape dims = reducedDims(call);
  Type element = call.tensor("self")->element;
  Value x = b.widen(call.value("self"));
  Value mean = b.reduce(ReduceKind::Mean, x, dims);
  Value deviation = b.sub(x, mean);
  int64_t count = sizeOf(x) / sizeOf(mean);
  double correction = call.has("correction") ? call.number("correction")
                                             : call.flag("unbiased");
  Value spread =
      b.div(b.reduce(ReduceKind::Sum, b.mul(deviation, deviation), dims),
            std::max(static_cast<double>(count) - correction, 0.0));
  if (TakesRoot)
    spread = root(b, spread, 0.5);
  if (failed(giveReduced(call, b.convert(spread, element), dims)))
    return failure();
  return GivesMean ? giveReduced(call, b.convert(mean, element), dims)
                   : success();
}

static LogicalResult importLogSumExp(Call &call) {
  TensorBuilder &b = call.b;
  Shape dims = reducedDims(call);
  Value x = b.widen(call.value("self"));
  Value shift = b.reduce(ReduceKind::Max, call.memory.stopGradient(b, x), dims);
  shift = b.select(isInfinite(b, shift), 0.0, shift);
  Value sum = b.reduce(ReduceKind::Sum, b.unary<ExpOp>(b.sub(x, shift)), dims);
  return giveReduced(call,
                     b.convert(b.add(b.unary<LogOp>(sum), shift),
                               call.tensor("self")->element),
                     dims);
}

static LogicalResult giveNorm(Call &call, double order) {
  if (!isFloatType(totalType(call)))
    return call.error("it needs floats");
  Shape dims = reducedDims(call);
  Value norm = vectorNorm(call.b, accumulated(call), order, dims);
  return giveReduced(call, call.b.convert(norm, totalType(call)), dims);
}

static LogicalResult importLinalgNorm(Call &call) {
  if (!call.has("ord"))
    return giveNorm(call, 2);
  if (reducedDims(call).size() != 1)
    return call.error("matrix norms other than the default are not supported");
  return giveNorm(call, call.number("ord"));
}

/// Applies an op of the dialect that works along the last dimension.
template <typename OpT>
static LogicalResult giveAlongDim(Call &call, Type element) {
  TensorBuilder &b = call.b;
  if (!std::is_same_v<OpT, CumsumOp> && !isFloatType(totalType(call)))
    return call.error("it needs floats");
  int64_t dim = call.integer("dim"), last = call.tensor("self")->rank() - 1;
  Value rows = b.unary<OpT>(b.swapDims(accumulated(call), dim, last));
  return call.give(b.convert(b.swapDims(rows, dim, last), element));
}

template <typename OpT>
static LogicalResult importAlongDim(Call &call) {
  return giveAlongDim<OpT>(call, totalType(call));
}

template <typename OpT>
static LogicalResult importWidening(Call &call) {
  return giveAlongDim<OpT>(call, call.flag("half_to_float")
                                     ? widenType(totalType(call))
                                     : totalType(call));
}

static LogicalResult importDiff(Call &call) {
  TensorBuilder &b = call.b;
  Tensor *self = call.tensor("self");
  int64_t dim = call.integer("dim"), order = call.integer("n");
  SmallVector<Tensor *> parts;
  Type element;
  for (StringRef name : {"prepend", "self", "append"}) {
    if (!call.has(name))
      continue;
    Tensor *part = parts.emplace_back(call.tensor(name));
    element = promoteTypes(element, part->element);
    if (part->rank() != self->rank() ||
        replaceDims(part->shape, dim, 1, self->shape[dim]) != self->shape)
      return call.error("it cannot join " + describe(self->shape) + " and " +
                        describe(part->shape));
  }
  SmallVector<Value> pieces;
  for (Tensor *part : parts)
    pieces.push_back(b.convert(call.read(part), element));
  Value x = b.concat(pieces, dim);
  if (order < 0 || order >= shapeOf(x)[dim])
    return call.error("n is out of range");
  if (failed(call.expectFewSteps(order)))
    return failure();
  for (; order > 0; --order) {
    int64_t size = shapeOf(x)[dim] - 1;
    Value later = b.slice(x, dim, 1, size), earlier = b.slice(x, dim, 0, size);
    x = isBoolType(element) ? b.binary<XorOp>(later, earlier)
                            : b.sub(later, earlier);
  }
  return call.give(x);
}

void addReductions(OpTable &table) {
  constexpr ReduceKind kMax = ReduceKind::Max, kMin = ReduceKind::Min;
  StringRef dims = "Dims? dim, Bool keepdim=False";
  std::string plain = ("Tensor self, " + dims).str();
  std::string typed = plain + ", ScalarType? dtype";
  table.add("sum", typed, importSum<ReduceKind::Sum>, Autocast::Fp32);
  table.add("mean", typed, importSum<ReduceKind::Mean>);
  table.add("amax max.default", plain, importExtreme<kMax>);
  table.add("amin min.default", plain, importExtreme<kMin>);
  table.add("any", plain, importTruth<kMax>);
  table.add("all", plain, importTruth<kMin>);
  table.add("count_nonzero", plain, [](Call &call) {
    TensorBuilder &b = call.b;
    Shape reduced = reducedDims(call);
    Value ones = toIndex(b, toBool(b, call.value("self")));
    return giveReduced(call, b.reduce(ReduceKind::Sum, ones, reduced), reduced);
  });

  StringRef oneDim = "Tensor self, Dim dim, Bool keepdim=False";
  StringRef optionalDim = "Tensor self, Dim? dim, Bool keepdim=False";
  table.add("max.dim", oneDim, importExtremeWithIndex<kMax>);
  table.add("min.dim", oneDim, importExtremeWithIndex<kMin>);
  table.add("argmax", optionalDim, importArgExtreme<kMax>);
  table.add("argmin", optionalDim, importArgExtreme<kMin>);

  std::string variance =
      ("FloatTensor self, Bool unbiased=True, Number? correction, " + dims)
          .str();
  table.add("var", variance, importVariance<false, false>);
  table.add("std", variance, importVariance<true, false>);
  table.add("var_mean", variance, importVariance<false, true>);
  table.add("std_mean", variance, importVariance<true, true>);
  table.add("logsumexp", "FloatTensor self, " + dims, importLogSumExp,
            Autocast::Fp32);

  table.add(
      "linalg_vector_norm", typed + ", Number ord=2",
      [](Call &call) { return giveNorm(call, call.number("ord")); },
      Autocast::Fp32);
  table.add(
      "norm", typed + ", Number p=2",
      [](Call &call) { return giveNorm(call, call.number("p")); },
      Autocast::Fp32);
  table.add("linalg_norm", typed + ", Number? ord", importLinalgNorm,
            Autocast::Fp32);

  StringRef along = "Tensor self, Dim dim, ScalarType? dtype";
  table.add("softmax", along, importAlongDim<SoftmaxOp>, Autocast::Fp32);
  table.add("log_softmax", along, importAlongDim<LogSoftmaxOp>, Autocast::Fp32);
  StringRef widening =
      "FloatTensor self, Dim dim, Bool half_to_float, ScalarType? dtype";
  table.add("_softmax", widening, importWidening<SoftmaxOp>);
  table.add("_log_softmax", widening, importWidening<LogSoftmaxOp>);
  table.add("cumsum", along, importAlongDim<CumsumOp>, Autocast::Fp32);
  table.add("diff",
            "Tensor self, Int n=1, Dim dim=-1, Tensor? prepend, Tensor? append",
            importDiff);
}

} // namespace quipc::importer
