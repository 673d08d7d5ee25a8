//===- Normalization.cpp - Layer, RMS, group, batch and instance norm -----===//

#include "Ops/Formulas.h"

namespace quipc::importer {

/// The native_ ops also give the mean and the inverse deviation.
enum class Statistics : bool { Hidden, Given };

/// The optional argument `name`, shaped to broadcast against `x`.
static FailureOr<Value> coefficients(Call &call, StringRef name, Value x,
                                     Dims shape) {
  if (!call.has(name))
    return Value();
  if (product(call.tensor(name)->shape) != product(shape))
    return call.error("argument '" + name + "' must have " +
                      Twine(product(shape)) + " elements");
  return call.b.reshape(call.as(name, elementOf(x)), shape);
}

namespace {
/// The mean is `shift + offset`. Sums are taken of `shifted`, which is small
/// enough for one pass to give both moments, and the gradient then needs just
/// one pass of sums too.
struct Moments {
  Value getMean(TensorBuilder &b) const {
    return shift ? b.add(shift, offset) : offset;
  }

  Value shifted, shift, offset, variance;
};
} // namespace

/// `average` takes a tensor like `input` to one that broadcasts against it.
static Moments findMoments(Call &call, Value input,
                           llvm::function_ref<Value(Value)> average) {
  TensorBuilder &b = call.b;
  Moments moments{b.widen(input), {}, {}, {}};
  // What f32 loses of a bf16 tensor's variance without a shift is far less than
  // the noise of its own rounding.
  if (!elementOf(input).isBF16()) {
    moments.shift = average(call.memory.stopGradient(b, moments.shifted));
    moments.shifted = b.sub(moments.shifted, moments.shift);
  }
  moments.offset = average(moments.shifted);
  Value variance = b.sub(average(b.mul(moments.shifted, moments.shifted)),
                         b.mul(moments.offset, moments.offset));
  moments.variance =
      b.select(b.compare(Comparison::Lt, variance, 0.0), 0.0, variance);
  return moments;
}

static Value invertDeviation(Call &call, Value variance) {
  return call.b.unary<RsqrtOp>(call.b.add(variance, call.number("eps")));
}

static LogicalResult giveStatistics(Call &call, const Moments &moments,
                                    Dims shape) {
  TensorBuilder &b = call.b;
  for (Value statistic :
       {moments.getMean(b), invertDeviation(call, moments.variance)})
    if (failed(call.give(
            call.memory.stopGradient(b, b.reshape(statistic, shape)))))
      return failure();
  return success();
}

//===----------------------------------------------------------------------===//
// Over the last dimensions
//===----------------------------------------------------------------------===//

/// Applies the optional weight and bias, and rounds to the input's type.
static LogicalResult giveAffine(Call &call, Value rows) {
  Dims shape = call.integers("normalized_shape");
  Value x = call.b.reshape(rows, call.tensor("input")->shape);
  FailureOr<Value> weight = coefficients(call, "weight", x, shape);
  FailureOr<Value> bias = coefficients(call, "bias", x, shape);
  if (failed(weight) || failed(bias))
    return failure();
  if (*weight)
    x = call.b.mul(x, *weight);
  if (*bias)
    x = call.b.add(x, *bias);
  return call.give(call.b.convert(x, call.tensor("input")->element));
}

/// The widened input, with the normalized dimensions merged into the last.
static FailureOr<Value> normalizedRows(Call &call) {
  Tensor *input = call.tensor("input");
  Dims normalized = call.integers("normalized_shape");
  if (normalized.empty() ||
      Dims(input->shape).take_back(normalized.size()) != normalized)
    return call.error("the shape " + describe(input->shape) +
                      " does not end in " + describe(normalized));
  auto count = static_cast<int64_t>(normalized.size());
  return call.b.reshape(call.b.widen(call.read(input)),
                        replaceDims(input->shape, input->rank() - count, count,
                                    product(normalized)));
}

template <Statistics Kind>
static LogicalResult importLayerNorm(Call &call) {
  TensorBuilder &b = call.b;
  FailureOr<Value> rows = normalizedRows(call);
  if (failed(rows) ||
      failed(giveAffine(call, b.create<NormalizeOp>(rows->getType(), *rows,
                                                    b.builder.getF64FloatAttr(
                                                        call.number("eps"))))))
    return failure();
  if (Kind == Statistics::Hidden)
    return success();
  Shape shape(shapeOf(*rows).drop_back());
  shape.resize(call.tensor("input")->rank(), 1);
  return giveStatistics(
      call,
      findMoments(call, *rows,
                  [&](Value x) { return b.reduceRows(ReduceKind::Mean, x); }),
      shape);
}

static LogicalResult importRmsNorm(Call &call) {
  TensorBuilder &b = call.b;
  FailureOr<Value> rows = normalizedRows(call);
  if (failed(rows))
    return failure();
  double epsilon = elementOf(*rows).isF64()
                       ? std::numeric_limits<double>::epsilon()
                       : std::numeric_limits<float>::epsilon();
  if (call.has("eps"))
    epsilon = call.number("eps");
  Value meanSquare = b.reduceRows(ReduceKind::Mean, b.mul(*rows, *rows));
  return giveAffine(call,
                    b.mul(*rows, b.unary<RsqrtOp>(b.add(meanSquare, epsilon))));
}

//===----------------------------------------------------------------------===//
// By channel
//===----------------------------------------------------------------------===//

static LogicalResult expectChannels(Call &call) {
  return call.tensor("input")->rank() >= 2
             ? success()
             : call.error("it needs a dimension of channels");
}

static Shape channelShape(Value x) {
  return lineShape(rankOf(x), 1, shapeOf(x)[1]);
}

/// Leaves one product and one sum for each element.
static LogicalResult giveNormalized(Call &call, const Moments &moments) {
  TensorBuilder &b = call.b;
  Value x = moments.shifted, scale = invertDeviation(call, moments.variance);
  FailureOr<Value> weight = coefficients(call, "weight", x, channelShape(x));
  FailureOr<Value> bias = coefficients(call, "bias", x, channelShape(x));
  if (failed(weight) || failed(bias))
    return failure();
  if (*weight)
    scale = b.mul(scale, *weight);
  Value base = b.mul(moments.offset, scale);
  base = *bias ? b.sub(*bias, base) : b.unary<NegOp>(base);
  return call.give(
      b.convert(b.add(b.mul(x, scale), base), call.tensor("input")->element));
}

static Value averagePositions(TensorBuilder &b, Value x) {
  return rankOf(x) > 2 ? b.reduce(ReduceKind::Mean, x, dimRange(2, rankOf(x)))
                       : x;
}

template <Statistics Kind>
static LogicalResult importGroupNorm(Call &call) {
  TensorBuilder &b = call.b;
  Dims shape = call.tensor("input")->shape;
  int64_t groups =
      call.integer(Kind == Statistics::Given ? "group" : "num_groups");
  if (shape.size() < 2 || groups < 1 || shape[1] % groups != 0)
    return call.error("num_groups must divide the channels");
  // Positions first, which is fast whether channels come first or last.
  Shape grouped{shape[0], groups, shape[1] / groups};
  Moments moments = findMoments(call, call.value("input"), [&](Value x) {
    Value channels = averagePositions(b, x);
    Value means = b.reduceRows(ReduceKind::Mean, b.reshape(channels, grouped));
    return b.reshape(b.broadcast(means, grouped), shapeOf(channels));
  });
  if (failed(giveNormalized(call, moments)))
    return failure();
  if (Kind == Statistics::Hidden)
    return success();
  for (Value *statistic : {&moments.shift, &moments.offset, &moments.variance})
    if (*statistic)
      *statistic = b.slice(*statistic, 1, 0, groups, grouped.back());
  return giveStatistics(call, moments, {shape[0], groups});
}

static LogicalResult updateRunning(Call &call, StringRef name, Value current) {
  TensorBuilder &b = call.b;
  FailureOr<Value> running =
      coefficients(call, name, current, channelShape(current));
  if (failed(running) || !*running)
    return running;
  if (shapeOf(current).front() > 1)
    current = b.reduce(ReduceKind::Mean, current, {0});
  double momentum = call.number("momentum");
  Value blended = b.add(b.mul(*running, 1 - momentum),
                        b.mul(call.memory.stopGradient(b, current), momentum));
  Tensor *buffer = call.tensor(name);
  return call.write(
      buffer, b.convert(b.reshape(blended, buffer->shape), buffer->element));
}

/// Also updates the running statistics.
static FailureOr<Moments> measure(Call &call, Dims dims) {
  TensorBuilder &b = call.b;
  Moments moments = findMoments(call, call.value("input"), [&](Value x) {
    return b.reduce(ReduceKind::Mean, x, dims);
  });
  double count = asNumber(sizeOf(moments.shifted) / sizeOf(moments.offset));
  if (failed(updateRunning(call, "running_mean", moments.getMean(b))) ||
      failed(updateRunning(call, "running_var",
                           b.mul(moments.variance, count / (count - 1)))))
    return failure();
  return moments;
}

static FailureOr<Moments> recall(Call &call) {
  TensorBuilder &b = call.b;
  Value x = b.widen(call.value("input"));
  FailureOr<Value> mean =
      coefficients(call, "running_mean", x, channelShape(x));
  FailureOr<Value> variance =
      coefficients(call, "running_var", x, channelShape(x));
  if (failed(mean) || failed(variance))
    return failure();
  if (!*mean || !*variance)
    return call.error("outside training it needs running statistics");
  return Moments{b.sub(x, *mean), *mean, b.constantLike(*mean, 0), *variance};
}

template <Statistics Kind>
static LogicalResult importBatchNorm(Call &call) {
  if (failed(expectChannels(call)))
    return failure();
  Tensor *input = call.tensor("input");
  FailureOr<Moments> moments =
      call.flag("training")
          ? measure(call, replaceDims(dimRange(0, input->rank()), 1, 1, {}))
          : recall(call);
  if (failed(moments) || failed(giveNormalized(call, *moments)))
    return failure();
  if (Kind == Statistics::Hidden)
    return success();
  if (call.flag("training"))
    return giveStatistics(call, *moments, input->shape[1]);
  Tensor *nothing = call.memory.allocateEmpty({0}, input->element);
  return failure(failed(call.giveArgument(nothing)) ||
                 failed(call.giveArgument(nothing)));
}

static LogicalResult importInstanceNorm(Call &call) {
  int64_t rank = call.tensor("input")->rank();
  if (rank < 3)
    return call.error("it needs a batch, channels and positions");
  FailureOr<Moments> moments = call.flag("use_input_stats")
                                   ? measure(call, dimRange(2, rank))
                                   : recall(call);
  return failed(moments) ? failure() : giveNormalized(call, *moments);
}

void addNormalization(OpTable &table) {
  using enum Statistics;
  constexpr Autocast kFp32 = Autocast::Fp32;
  StringRef affine =
      "FloatTensor input, FloatTensor? weight, FloatTensor? bias, ";
  std::string layer =
      (affine + "Ints normalized_shape, Number eps=1e-5, Hint cudnn_enable")
          .str();
  table.add("layer_norm", layer, importLayerNorm<Hidden>, kFp32);
  table.add("native_layer_norm", layer, importLayerNorm<Given>, kFp32);
  table.add("rms_norm", affine + "Ints normalized_shape, Number? eps",
            importRmsNorm);
  table.add("group_norm",
            affine + "Int num_groups, Number eps=1e-5, Hint cudnn_enabled",
            importGroupNorm<Hidden>, kFp32);
  table.add("native_group_norm",
            affine + "Hint N, Hint C, Hint HxW, Int group, Number eps",
            importGroupNorm<Given>);

  std::string running =
      (affine + "FloatTensor? running_mean, FloatTensor? running_var, Number "
                "momentum, Number eps, Hint cudnn_enabled, ")
          .str();
  table.add("batch_norm", running + "Bool training", importBatchNorm<Hidden>);
  table.add("native_batch_norm _native_batch_norm_legit "
            "_native_batch_norm_legit_no_training",
            running + "Bool training=False", importBatchNorm<Given>);
  table.add("instance_norm", running + "Bool use_input_stats",
            importInstanceNorm);
}

} // namespace quipc::importer
