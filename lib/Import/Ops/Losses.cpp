//===- Losses.cpp - Loss functions ----------------------------------------===//

#include "Ops/Formulas.h"

namespace quipc::importer {

/// ATen's numbers for `reduction`.
enum Reduction : uint8_t { None, Mean, Sum };

/// A mean divides by `count` if there is one.
static LogicalResult giveLoss(Call &call, Value terms, Type element,
                              Value count = {}) {
  TensorBuilder &b = call.b;
  int64_t reduction = call.integer("reduction");
  if (reduction < None || reduction > Sum)
    return call.error("reduction must be none, mean or sum");
  Value loss = terms;
  if (reduction == Sum)
    loss = b.reduceAll(ReduceKind::Sum, terms);
  else if (reduction == Mean && count)
    loss = b.div(b.reduceAll(ReduceKind::Sum, terms), count);
  else if (reduction == Mean)
    loss = b.reduceAll(ReduceKind::Mean, terms);
  return call.give(b.convert(loss, element));
}

//===----------------------------------------------------------------------===//
// Classification
//===----------------------------------------------------------------------===//

namespace {
/// Scores of [N, C, d..] or [C], as a matrix with a row for each label.
struct Classes {
  /// Gives `x`, which has the scores' shape, the layout of `scores`.
  Value toRows(TensorBuilder &b, Value x) const {
    if (rankOf(x) > 2)
      x = b.transpose(x,
                      replaceDims(replaceDims(dimRange(0, rankOf(x)), 1, 1, {}),
                                  rankOf(x) - 1, 0, {1}));
    return b.reshape(x, {product(labelShape), count});
  }

  int64_t count;
  Shape labelShape;
  Value scores;
  /// Of each class, or null.
  Value weights;
};
} // namespace

static FailureOr<Classes> readClasses(Call &call) {
  Value x = call.b.widen(call.value("self"));
  if (rankOf(x) == 0)
    return call.error("it needs a dimension of classes");
  int64_t dim = rankOf(x) == 1 ? 0 : 1;
  Classes classes{shapeOf(x)[dim], replaceDims(shapeOf(x), dim, 1, {}), {}, {}};
  classes.scores = classes.toRows(call.b, x);
  if (call.has("weight")) {
    if (call.tensor("weight")->shape != Shape{classes.count})
      return call.error("it needs one weight for each class");
    classes.weights = call.as("weight", elementOf(x));
  }
  return classes;
}

/// The sum over the classes of `shares` times the negative log-probability.
static Value expectedSurprise(TensorBuilder &b, const Classes &classes,
                              Value shares) {
  Value terms = b.mul(b.unary<LogSoftmaxOp>(classes.scores), shares);
  if (classes.weights)
    terms = b.mul(terms, classes.weights);
  return b.reshape(b.unary<NegOp>(b.reduceRows(ReduceKind::Sum, terms)),
                   product(classes.labelShape));
}

/// `rowLoss` gives each row's loss from its label, before weighting.
static LogicalResult
giveLabelLoss(Call &call, const Classes &classes, double smoothing,
              llvm::function_ref<Value(Value labels)> rowLoss) {
  TensorBuilder &b = call.b;
  Type element = elementOf(classes.scores);
  Tensor *target = call.tensor("target");
  int64_t rows = product(classes.labelShape);
  if (isFloatType(target->element) || isBoolType(target->element) ||
      (target->shape != classes.labelShape &&
       !(classes.labelShape.empty() && product(target->shape) == 1)))
    return call.error("it needs integer labels of shape " +
                      describe(classes.labelShape));

  Value labels = checkIndices(b, call.read(target), 0, classes.count,
                              call.integer("ignore_index"));
  labels = b.reshape(labels, rows);
  Value valid = b.compare(Comparison::Ne, labels,
                          call.as("ignore_index", elementOf(labels)));
  Value weights, count;
  if (classes.weights) {
    weights = b.select(valid, take(b, classes.weights, 0, labels), 0.0);
    count = b.reduceAll(ReduceKind::Sum, weights);
  } else {
    count = b.convert(b.reduceAll(ReduceKind::Sum, toIndex(b, valid)), element);
  }

  Value terms = rowLoss(labels);
  if (weights)
    terms = b.mul(terms, weights);
  if (smoothing != 0) {
    Value share =
        b.constant({}, element, smoothing / static_cast<double>(classes.count));
    terms =
        b.add(b.mul(terms, 1 - smoothing), expectedSurprise(b, classes, share));
  }
  terms = b.select(valid, terms, 0.0);
  if (call.integer("reduction") == None)
    terms = b.reshape(terms, classes.labelShape);
  return giveLoss(call, terms, call.tensor("self")->element, count);
}

static LogicalResult importCrossEntropy(Call &call) {
  TensorBuilder &b = call.b;
  FailureOr<Classes> classes = readClasses(call);
  if (failed(classes))
    return failure();
  double smoothing = call.number("label_smoothing");
  if (!(smoothing >= 0 && smoothing <= 1))
    return call.error("label_smoothing must lie between 0 and 1");
  Type element = elementOf(classes->scores);
  Tensor *self = call.tensor("self"), *target = call.tensor("target");
  if (target->shape != self->shape || !isFloatType(target->element))
    return giveLabelLoss(call, *classes, smoothing, [&](Value labels) {
      return b.create<CrossEntropyOp>(typeOf(labels).clone(element),
                                      classes->scores, labels);
    });

  Value shares = classes->toRows(b, call.as("target", element));
  if (smoothing != 0)
    shares = b.add(b.mul(shares, 1 - smoothing),
                   smoothing / static_cast<double>(classes->count));
  Value terms = expectedSurprise(b, *classes, shares);
  return giveLoss(call, b.reshape(terms, classes->labelShape),
                  promoteTypes(self->element, target->element));
}

static LogicalResult importNll(Call &call) {
  TensorBuilder &b = call.b;
  FailureOr<Classes> classes = readClasses(call);
  if (failed(classes))
    return failure();
  return giveLabelLoss(call, *classes, 0, [&](Value labels) {
    Value picked =
        b.gather(classes->scores, b.reshape(labels, {sizeOf(labels), 1}), 1);
    return b.unary<NegOp>(b.reshape(picked, shapeOf(labels)));
  });
}

//===----------------------------------------------------------------------===//
// Elementwise losses
//===----------------------------------------------------------------------===//

static Value difference(Call &call) {
  return call.b.sub(call.wideOperand("self"), call.wideOperand("target"));
}

static LogicalResult importMse(Call &call) {
  return giveLoss(call, power(call.b, difference(call), 2), call.commonType);
}

static LogicalResult importL1(Call &call) {
  return giveLoss(call, call.b.unary<AbsOp>(difference(call)), call.commonType);
}

static Value smoothL1(TensorBuilder &b, Value x, double beta) {
  Value magnitude = b.unary<AbsOp>(x);
  if (beta == 0)
    return magnitude;
  return b.select(b.compare(Comparison::Lt, magnitude, beta),
                  b.mul(b.mul(x, x), 0.5 / beta), b.sub(magnitude, beta / 2));
}

static LogicalResult importSmoothL1(Call &call) {
  return giveLoss(call, smoothL1(call.b, difference(call), call.number("beta")),
                  call.commonType);
}

static LogicalResult importHuber(Call &call) {
  double delta = call.number("delta");
  return giveLoss(call,
                  call.b.mul(smoothL1(call.b, difference(call), delta), delta),
                  call.commonType);
}

static LogicalResult importKlDiv(Call &call) {
  TensorBuilder &b = call.b;
  Value x = call.wideOperand("self"), target = call.wideOperand("target");
  Value terms = call.flag("log_target")
                    ? b.mul(b.unary<ExpOp>(target), b.sub(target, x))
                    : b.sub(xLogY(b, target, target), b.mul(target, x));
  return giveLoss(call, terms, call.commonType);
}

static LogicalResult giveWeighted(Call &call, Value terms) {
  if (call.has("weight"))
    terms = call.b.mul(terms, call.wideOperand("weight"));
  return giveLoss(call, terms, call.commonType);
}

/// PyTorch clamps the logarithms at -100, and gives the input the gradient
/// (x - t) / max(x (1 - x), 1e-12). That is not the formula's own at 0 and 1,
/// so it comes from a term whose value is zero.
static LogicalResult importBinaryCrossEntropy(Call &call) {
  TensorBuilder &b = call.b;
  Value input = call.wideOperand("self"), target = call.wideOperand("target");
  Value x = call.memory.stopGradient(b, input);
  Value logYes = b.binary<MaxOp>(b.unary<LogOp>(x), -100.0);
  Value logNo = b.binary<MaxOp>(b.unary<Log1pOp>(b.unary<NegOp>(x)), -100.0);
  Value loss = b.sub(b.mul(b.sub(target, 1.0), logNo), b.mul(target, logYes));
  Value slope = b.div(b.sub(x, call.memory.stopGradient(b, target)),
                      b.binary<MaxOp>(b.mul(x, b.sub(1.0, x)), 1e-12));
  return giveWeighted(call, b.add(loss, b.mul(b.sub(input, x), slope)));
}

static LogicalResult importBinaryCrossEntropyWithLogits(Call &call) {
  TensorBuilder &b = call.b;
  Value x = call.wideOperand("self"), target = call.wideOperand("target");
  Value logYes = logSigmoid(b, x);
  if (call.has("pos_weight")) {
    Value extra = b.mul(b.sub(call.wideOperand("pos_weight"), 1.0), target);
    logYes = b.mul(logYes, b.add(extra, 1.0));
  }
  return giveWeighted(call, b.sub(b.mul(b.sub(1.0, target), x), logYes));
}

static LogicalResult importCosineSimilarity(Call &call) {
  TensorBuilder &b = call.b;
  int64_t dim = call.integer("dim");
  if (failed(call.wrapDim(dim, static_cast<int64_t>(call.commonShape.size()))))
    return failure();
  auto direction = [&](StringRef name) {
    Value x = b.broadcast(call.wideOperand(name), call.commonShape);
    Value norm = vectorNorm(b, x, 2, dim);
    // PyTorch raises a small norm to eps, but keeps its gradient.
    Value shortfall = b.binary<MaxOp>(
        b.sub(call.number("eps"), call.memory.stopGradient(b, norm)), 0.0);
    return b.div(x, b.add(norm, shortfall));
  };
  Value first = direction("x1");
  Value cosine = b.reduce(ReduceKind::Sum, b.mul(first, direction("x2")), dim);
  return call.giveRounded(
      b.reshape(cosine, replaceDims(call.commonShape, dim, 1, {})));
}

void addLosses(OpTable &table) {
  constexpr Autocast kFp32 = Autocast::Fp32;
  StringRef labelled = "FloatTensor self, Tensor target, FloatTensor? weight, "
                       "Int reduction=1, Int ignore_index=-100";
  table.add("cross_entropy_loss", labelled + ", Number label_smoothing=0",
            importCrossEntropy, kFp32);
  table.add("nll_loss nll_loss_nd nll_loss2d", labelled, importNll, kFp32);

  StringRef paired = "FloatOperand self, FloatOperand target, Int reduction=1";
  table.add("mse_loss", paired, importMse, kFp32);
  table.add("l1_loss", paired, importL1, kFp32);
  table.add("smooth_l1_loss", paired + ", Number beta=1", importSmoothL1,
            kFp32);
  table.add("huber_loss", paired + ", Number delta=1", importHuber, kFp32);
  table.add("kl_div", paired + ", Bool log_target=False", importKlDiv, kFp32);
  table.add("binary_cross_entropy", paired + ", Filler? weight",
            importBinaryCrossEntropy, kFp32);
  table.add("binary_cross_entropy_with_logits",
            paired + ", Filler? weight, Filler? pos_weight",
            importBinaryCrossEntropyWithLogits, kFp32);
  table.add("cosine_similarity",
            "FloatOperand x1, FloatOperand x2, Int dim=1, Number eps=1e-8",
            importCosineSimilarity, kFp32);
}

} // namespace quipc::importer
