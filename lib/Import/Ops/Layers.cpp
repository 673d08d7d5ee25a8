//===- Layers.cpp - Dropout and attention ---------------------------------===//

#include "Ops/Formulas.h"
#include "dialects/Quip/Attention.h"

#include <cmath>

namespace quipc::importer {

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
    return b.create<DropoutOp>(input, llvm::APFloat(probability),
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

static LogicalResult importDropoutWithMask(Call &call) {
  TensorBuilder &b = call.b;
  if (failed(checkProbability(call, "p")))
    return failure();
  Value x = call.value("input"), scale = b.constantLike(b.widen(x), 1);
  if (call.flag("train") && call.number("p") > 0)
    scale = b.create<DropoutOp>(scale, llvm::APFloat(call.number("p")),
                                call.context.streams++);
  return failure(
      failed(call.give(b.convert(b.mul(b.widen(x), scale), elementOf(x)))) ||
      failed(call.give(toBool(b, scale))));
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
  auto result =
      AttentionOp::create(b.builder, b.location, query, key, value, scale,
                          dropout, dropout > 0 ? call.context.streams++ : 0);
  result.setCausal(call.flag("is_causal"));
  setMask(result, mask);
  Shape shape = withBatch({heads, q[1], v[2]});
  return call.give(
      b.reshape(b.swapDims(result, 1, 2), Dims(shape).take_back(rank)));
}

void addLayers(OpTable &table) {
  StringRef dropout = "FloatTensor input, Number p, Bool train";
  table.add("dropout", dropout, importDropout<false>);
  table.add("feature_dropout", dropout, importDropout<true>);
  table.add("native_dropout", "FloatTensor input, Number p, Bool train=True",
            importDropoutWithMask);
  table.add("scaled_dot_product_attention",
            "FloatTensor query, FloatTensor key, FloatTensor value, Tensor? "
            "attn_mask, Number dropout_p=0, Bool is_causal=False, Number? "
            "scale, Bool enable_gqa=False",
            importAttention, Autocast::Lower);
}

} // namespace quipc::importer
