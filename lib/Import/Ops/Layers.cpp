//===- Layers.cpp - Normalization, dropout and attention ------------------===//

#include "Ops/Formulas.h"

#include <cmath>

namespace quipc::importer {

//===----------------------------------------------------------------------===//
// Normalization
//===----------------------------------------------------------------------===//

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

/// Applies the optional weight and bias, and rounds to the input's type.
static LogicalResult giveAffine(Call &call, Value x, Dims shape) {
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

static Value normalize(Call &call, Value rows) {
  Value normalized = call.b.create<NormalizeOp>(
      rows.getType(), rows, call.b.builder.getF64FloatAttr(call.number("eps")));
  return call.b.reshape(normalized, call.tensor("input")->shape);
}

static LogicalResult importLayerNorm(Call &call) {
  FailureOr<Value> rows = normalizedRows(call);
  if (failed(rows))
    return failure();
  return giveAffine(call, normalize(call, *rows),
                    call.integers("normalized_shape"));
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
  Value scaled = b.mul(*rows, b.unary<RsqrtOp>(b.add(meanSquare, epsilon)));
  return giveAffine(call, b.reshape(scaled, call.tensor("input")->shape),
                    call.integers("normalized_shape"));
}

static LogicalResult importGroupNorm(Call &call) {
  Value x = call.b.widen(call.value("input"));
  Dims shape = shapeOf(x);
  int64_t groups = call.integer("num_groups");
  if (shape.size() < 2 || groups < 1 || shape[1] % groups != 0)
    return call.error("num_groups must divide the channels");
  Value rows =
      call.b.reshape(x, {shape[0], groups, sizeOf(x) / (shape[0] * groups)});
  return giveAffine(call, normalize(call, rows),
                    lineShape(rankOf(x), 1, shape[1]));
}

static LogicalResult updateRunning(Call &call, StringRef name, Value running,
                                   Value current) {
  TensorBuilder &b = call.b;
  if (!running)
    return success();
  double momentum = call.number("momentum");
  Value blended = b.add(b.mul(running, 1 - momentum),
                        b.mul(call.memory.stopGradient(b, current), momentum));
  Tensor *buffer = call.tensor(name);
  return call.write(
      buffer, b.convert(b.reshape(blended, buffer->shape), buffer->element));
}

static LogicalResult importBatchNorm(Call &call) {
  TensorBuilder &b = call.b;
  Value x = b.widen(call.value("input"));
  if (rankOf(x) < 2)
    return call.error("it needs a dimension of channels");
  Shape channels = lineShape(rankOf(x), 1, shapeOf(x)[1]);
  FailureOr<Value> runningMean =
      coefficients(call, "running_mean", x, channels);
  FailureOr<Value> runningVar = coefficients(call, "running_var", x, channels);
  if (failed(runningMean) || failed(runningVar))
    return failure();

  Value mean = *runningMean, variance = *runningVar;
  if (call.flag("training")) {
    Shape dims = replaceDims(dimRange(0, rankOf(x)), 1, 1, {});
    mean = b.reduce(ReduceKind::Mean, x, dims);
    Value deviation = b.sub(x, mean);
    variance = b.reduce(ReduceKind::Mean, b.mul(deviation, deviation), dims);
    auto count =
        static_cast<double>(sizeOf(x)) / static_cast<double>(sizeOf(mean));
    Value unbiased = b.mul(variance, count / (count - 1));
    if (failed(updateRunning(call, "running_mean", *runningMean, mean)) ||
        failed(updateRunning(call, "running_var", *runningVar, unbiased)))
      return failure();
  } else if (!mean || !variance) {
    return call.error("outside training it needs running statistics");
  }
  Value scale = b.unary<RsqrtOp>(b.add(variance, call.number("eps")));
  return giveAffine(call, b.mul(b.sub(x, mean), scale), channels);
}

//===----------------------------------------------------------------------===//
// Dropout and attention
//===----------------------------------------------------------------------===//

static LogicalResult checkProbability(Call &call, StringRef name) {
  double probability = call.number(name);
  if (probability >= 0 && probability <= 1)
    return success();
  return call.error("argument '" + name + "' must lie between 0 and 1");
}

template <bool DropsChannels>
static LogicalResult importDropout(Call &call) {
  TensorBuilder &b = call.b;
  Tensor *self = call.tensor("input");
  double probability = call.number("p");
  if (failed(checkProbability(call, "p")))
    return failure();
  if (probability == 0 || !call.flag("train"))
    return call.giveArgument(self);
  Value x = call.read(self);
  if (probability == 1)
    return call.give(b.mul(x, 0.0));
  auto drop = [&](Value input) {
    return b.create<DropoutOp>(input.getType(), input,
                               llvm::APFloat(probability),
                               call.context.streams++);
  };
  if (!DropsChannels)
    return call.give(drop(x));
  if (rankOf(x) < 2)
    return call.error("it needs a dimension of channels");
  Shape channels =
      replaceDims(Shape(rankOf(x), 1), 0, 2, shapeOf(x).take_front(2));
  return call.give(b.mul(x, drop(b.constant(channels, elementOf(x), 1))));
}

/// PyTorch's tensors are [batch.., heads, length, size].
static LogicalResult importAttention(Call &call) {
  TensorBuilder &b = call.b;
  if (failed(checkProbability(call, "dropout_p")))
    return failure();
  std::array<Value, 3> inputs{call.value("query"), call.value("key"),
                              call.value("value")};
  auto &[query, key, value] = inputs;
  std::string shapes = describe(shapeOf(query)) + ", " +
                       describe(shapeOf(key)) + " and " +
                       describe(shapeOf(value));
  auto refuse = [&] {
    return call.error("a query, key and value of " + shapes +
                      " do not agree in shape or type");
  };
  int64_t rank = std::max({rankOf(query), rankOf(key), rankOf(value)});
  std::optional<Shape> batch = Shape();
  for (Value &input : inputs) {
    if (rankOf(input) < 2 || elementOf(input) != elementOf(query))
      return refuse();
    if (rankOf(input) == 2)
      input = b.reshape(input, replaceDims(shapeOf(input), 0, 0, {1}));
    batch = broadcastShapes(*batch, shapeOf(input).drop_back(3));
    if (!batch)
      return refuse();
  }

  Dims q = shapeOf(query).take_back(3), k = shapeOf(key).take_back(3),
       v = shapeOf(value).take_back(3);
  int64_t heads = q[0], keyHeads = k[0];
  bool headsAgree = keyHeads == heads || keyHeads == 1 ||
                    (call.flag("enable_gqa") && heads % keyHeads == 0);
  if (!headsAgree || q[2] != k[2] || k.drop_back() != v.drop_back())
    return refuse();

  int64_t batches = product(*batch);
  auto withBatch = [&](Dims inner) { return replaceDims(inner, 0, 0, *batch); };
  auto mergeBatch = [&](Value x, Dims inner) {
    return b.reshape(b.broadcast(x, withBatch(inner)),
                     replaceDims(inner, 0, 0, batches));
  };
  Value mask = call.value("attn_mask");
  if (mask) {
    Shape scores{heads, q[1], k[1]};
    if (!broadcastsTo(shapeOf(mask), withBatch(scores)) ||
        !(isFloat(mask) || isBoolType(elementOf(mask))))
      return call.error("the mask must be bools or floats that broadcast to " +
                        describe(withBatch(scores)));
    if (isFloat(mask))
      mask = b.convert(mask, elementOf(query));
    mask = mergeBatch(mask, scores);
  }
  for (Value &input : inputs)
    input = b.swapDims(mergeBatch(input, shapeOf(input).take_back(3)), 1, 2);

  double scale = call.has("scale") ? call.number("scale")
                                   : 1 / std::sqrt(static_cast<double>(q[2]));
  double dropout = call.number("dropout_p");
  Value result = b.create<AttentionOp>(
      typeOf(query).clone({batches, q[1], heads, v[2]}), query, key, value,
      mask, llvm::APFloat(scale), call.flag("is_causal"),
      llvm::APFloat(dropout), dropout > 0 ? call.context.streams++ : 0);
  Shape shape = withBatch({heads, q[1], v[2]});
  return call.give(
      b.reshape(b.swapDims(result, 1, 2), Dims(shape).take_back(rank)));
}

void addLayers(OpTable &table) {
  StringRef affine =
      "FloatTensor input, FloatTensor? weight, FloatTensor? bias";
  table.add("layer_norm",
            affine + ", Ints normalized_shape, Number eps=1e-5, Hint "
                     "cudnn_enable",
            importLayerNorm, Autocast::Fp32);
  table.add("rms_norm", affine + ", Ints normalized_shape, Number? eps",
            importRmsNorm);
  table.add("group_norm",
            affine + ", Int num_groups, Number eps=1e-5, Hint cudnn_enabled",
            importGroupNorm, Autocast::Fp32);
  table.add("batch_norm",
            affine + ", FloatTensor? running_mean, FloatTensor? running_var, "
                     "Bool training, Number momentum, Number eps, Hint "
                     "cudnn_enabled",
            importBatchNorm);

  StringRef dropout = "FloatTensor input, Number p, Bool train";
  table.add("dropout", dropout, importDropout<false>);
  table.add("feature_dropout", dropout, importDropout<true>);
  table.add("scaled_dot_product_attention",
            "FloatTensor query, FloatTensor key, FloatTensor value, Tensor? "
            "attn_mask, Number dropout_p=0, Bool is_causal=False, Number? "
            "scale, Bool enable_gqa=False",
            importAttention, Autocast::Lower);
}

} // namespace quipc::importer
