//===- Scans.cpp - Products, running extremes and sorting -----------------===//

#include "Ops/Formulas.h"

#include "dialects/Quip/SortOps.h"

namespace quipc::importer {

/// Up to this many, `topk` finds one after another. Otherwise it sorts.
constexpr int64_t kMostPicks = 16;

//===----------------------------------------------------------------------===//
// Scans, by doubling the distance
//===----------------------------------------------------------------------===//

/// Each element's neighbour at `distance` before it, or `filler`.
static Value shiftBy(TensorBuilder &b, Value x, int64_t dim, int64_t distance,
                     Value filler) {
  return padWith(b, x, filler, dim, distance, -distance);
}

static LogicalResult importProduct(Call &call) {
  TensorBuilder &b = call.b;
  Value x = accumulated(call);
  int64_t dim = call.integer("dim");
  if (!call.has("dim"))
    x = b.reshape(x, sizeOf(x));
  x = productAlong(b, x, dim);
  if (!call.flag("keepdim"))
    x = b.reshape(x, replaceDims(shapeOf(x), dim, 1, {}));
  return call.give(b.convert(x, totalType(call)));
}

static LogicalResult importRunningProduct(Call &call) {
  TensorBuilder &b = call.b;
  Value x = accumulated(call), one = b.constant({}, elementOf(x), 1);
  int64_t dim = call.integer("dim");
  for (int64_t distance = 1; distance < shapeOf(x)[dim]; distance *= 2)
    x = b.mul(x, shiftBy(b, x, dim, distance, one));
  return call.give(b.convert(x, totalType(call)));
}

/// The last of equal extremes wins, and NaN beats all.
template <Comparison KeepsOwn>
static LogicalResult importRunningExtreme(Call &call) {
  TensorBuilder &b = call.b;
  int64_t dim = call.integer("dim");
  Value x = call.value("self"), best = x, own = b.iota(shapeOf(x), dim),
        positions = own;
  for (int64_t distance = 1; distance < shapeOf(x)[dim]; distance *= 2) {
    auto earlier = [&](Value running) {
      return shiftBy(b, running, dim, distance,
                     b.constant({}, elementOf(running), 0));
    };
    Value rival = earlier(best);
    Value keeps =
        b.either(b.either(b.compare(KeepsOwn, best, rival), isNan(b, best)),
                 b.compare(Comparison::Lt, own, asNumber(distance)));
    best = b.select(keeps, best, rival);
    positions = b.select(keeps, positions, earlier(positions));
  }
  return failure(failed(call.give(b.gather(x, positions, dim))) ||
                 failed(call.give(positions)));
}

//===----------------------------------------------------------------------===//
// Sorting
//===----------------------------------------------------------------------===//

namespace {
/// A strict order along the last dimension: by key, and then by the smaller
/// `tieBreak`. It is stable, and puts NaN above infinity.
struct Order {
  Order(Call &call, Value x, bool descends)
      : size(shapeOf(x).back()), descends(descends) {
    TensorBuilder &b = call.b;
    key = isBoolType(elementOf(x)) ? toIndex(b, x)
                                   : call.memory.stopGradient(b, x);
    tieBreak = b.iota(shapeOf(x), rankOf(x) - 1);
    if (!isFloat(x))
      return;
    Value missing = isNan(b, key);
    key = b.select(missing, kInfinity, key);
    tieBreak = b.select(descends ? b.logicalNot(missing) : missing,
                        b.add(tieBreak, asNumber(size)), tieBreak);
  }

  int64_t size;
  bool descends;
  Value key, tieBreak;
};
} // namespace

static Value pickFirst(TensorBuilder &b, const Order &order, int64_t count) {
  ReduceKind kind = order.descends ? ReduceKind::Max : ReduceKind::Min;
  Value worst = b.identity(kind, {}, elementOf(order.key));
  Value isLeft = b.constant(shapeOf(order.key), b.builder.getI1Type(), 1);
  SmallVector<Value> picks;
  while (std::ssize(picks) < count) {
    Value best = b.reduceRows(kind, b.select(isLeft, order.key, worst));
    Value ties = b.both(isLeft, b.compare(Comparison::Eq, order.key, best));
    picks.push_back(
        b.reduceRows(ReduceKind::Min,
                     b.select(ties, order.tieBreak, asNumber(2 * order.size))));
    isLeft =
        b.both(isLeft, b.compare(Comparison::Ne, order.tieBreak, picks.back()));
  }
  Value picked = b.concat(picks, rankOf(isLeft) - 1);
  picked = b.select(b.compare(Comparison::Lt, picked, asNumber(order.size)),
                    picked, b.sub(picked, asNumber(order.size)));
  // This spares whatever they index its check.
  return clampTo(b, picked, 0.0, asNumber(order.size - 1));
}

/// The positions of the first `count` elements in order.
static FailureOr<Value> findOrder(Call &call, int64_t count, bool descends) {
  TensorBuilder &b = call.b;
  int64_t dim = call.integer("dim"), last = call.tensor("self")->rank() - 1;
  Value x = b.swapDims(call.value("self"), dim, last);
  int64_t size = shapeOf(x).back();
  if (count < 1 || count > size)
    return call.error("k must lie between 1 and " + Twine(size));
  if (count <= kMostPicks && count < size)
    return b.swapDims(pickFirst(b, Order(call, x, descends), count), dim, last);
  Value order =
      b.create<ArgsortOp>(isFloat(x) ? b.widen(x) : toIndex(b, x), descends);
  return b.swapDims(b.slice(order, last, 0, count), dim, last);
}

static int64_t sortedSize(Call &call) {
  return call.tensor("self")->shape[call.integer("dim")];
}

static LogicalResult giveOrdered(Call &call, int64_t count, bool descends) {
  FailureOr<Value> positions = findOrder(call, count, descends);
  return failure(failed(positions) ||
                 failed(call.give(call.b.gather(call.value("self"), *positions,
                                                call.integer("dim")))) ||
                 failed(call.give(*positions)));
}

static LogicalResult importKthValue(Call &call) {
  TensorBuilder &b = call.b;
  int64_t dim = call.integer("dim"), k = call.integer("k");
  FailureOr<Value> positions = findOrder(call, k, /*descends=*/false);
  if (failed(positions))
    return failure();
  Value position = b.slice(*positions, dim, k - 1, 1);
  Shape shape = call.flag("keepdim")
                    ? Shape(shapeOf(position))
                    : replaceDims(shapeOf(position), dim, 1, {});
  return failure(failed(call.give(b.reshape(
                     b.gather(call.value("self"), position, dim), shape))) ||
                 failed(call.give(b.reshape(position, shape))));
}

/// Counts the boundaries before each value.
static LogicalResult giveBuckets(Call &call, StringRef sorted, bool isRight) {
  TensorBuilder &b = call.b;
  Type element =
      promoteTypes(call.tensor("self")->element, call.tensor(sorted)->element);
  Value x = call.as("self", element), boundaries = call.as(sorted, element);
  int64_t rank = rankOf(boundaries);
  if (rank == 0 ||
      (rank > 1 && (rankOf(x) != rank ||
                    shapeOf(x).drop_back() != shapeOf(boundaries).drop_back())))
    return call.error("boundaries of " + describe(shapeOf(boundaries)) +
                      " do not fit " + describe(shapeOf(x)));
  if (failed(call.expectCountable({sizeOf(x), shapeOf(boundaries).back()})))
    return failure();
  if (rank > 1)
    boundaries = b.reshape(boundaries,
                           replaceDims(shapeOf(boundaries), rank - 1, 0, {1}));
  Value isAfter =
      b.compare(isRight ? Comparison::Gt : Comparison::Ge, boundaries,
                b.reshape(x, replaceDims(shapeOf(x), rankOf(x), 0, {1})));
  Value counts = b.reshape(
      b.reduceRows(ReduceKind::Sum, toIndex(b, b.logicalNot(isAfter))),
      shapeOf(x));
  return call.give(b.convert(
      counts, b.builder.getIntegerType(call.flag("out_int32") ? 32 : 64)));
}

static LogicalResult importHistogram(Call &call) {
  TensorBuilder &b = call.b;
  int64_t bins = call.integer("bins");
  double lowest = call.number("min"), highest = call.number("max");
  if (!(lowest < highest))
    return call.error("it needs min to be below max");
  if (failed(call.expectShape(bins)))
    return failure();
  Value x = call.memory.stopGradient(b, call.value("self"));
  Type exact = b.builder.getF64Type();
  x = b.reshape(isFloat(x) ? b.widen(x) : b.convert(x, exact), sizeOf(x));
  Value counts = b.both(b.compare(Comparison::Ge, x, lowest),
                        b.compare(Comparison::Le, x, highest));
  Value place = b.select(
      counts, b.div(b.mul(b.sub(x, lowest), asNumber(bins)), highest - lowest),
      0.0);
  Value totals =
      b.scatterAdd(b.constant(bins, exact, 0),
                   b.binary<MinOp>(toIndex(b, place), asNumber(bins - 1)),
                   b.convert(counts, exact), 0);
  return call.give(b.convert(totals, call.tensor("self")->element));
}

void addScans(OpTable &table) {
  table.add("prod",
            "Tensor self, Dim? dim, Bool keepdim=False, ScalarType? dtype",
            importProduct, Autocast::Fp32);
  table.add("cumprod", "Tensor self, Dim dim, ScalarType? dtype",
            importRunningProduct, Autocast::Fp32);
  table.add("cummax", "Tensor self, Dim dim",
            importRunningExtreme<Comparison::Ge>);
  table.add("cummin", "Tensor self, Dim dim",
            importRunningExtreme<Comparison::Le>);

  StringRef sorting =
      "Tensor self, Hint stable, Dim dim=-1, Bool descending=False";
  table.add("sort", sorting, [](Call &call) {
    return giveOrdered(call, sortedSize(call), call.flag("descending"));
  });
  table.add("argsort", sorting, [](Call &call) {
    FailureOr<Value> positions =
        findOrder(call, sortedSize(call), call.flag("descending"));
    return failed(positions) ? failure() : call.give(*positions);
  });
  table.add("topk",
            "Tensor self, Int k, Dim dim=-1, Bool largest=True, Hint sorted",
            [](Call &call) {
              return giveOrdered(call, call.integer("k"), call.flag("largest"));
            });
  table.add("kthvalue", "Tensor self, Int k, Dim dim=-1, Bool keepdim=False",
            importKthValue);
  table.add("histc", "Tensor self, Int bins=100, Number min=0, Number max=0",
            importHistogram);
  StringRef buckets = "Tensor self, Bool out_int32=False, Bool right=False, ";
  table.add("bucketize", buckets + "Tensor boundaries", [](Call &call) {
    return giveBuckets(call, "boundaries", call.flag("right"));
  });
  table.add("searchsorted", buckets + "Tensor sorted_sequence, String? side",
            [](Call &call) {
              return giveBuckets(call, "sorted_sequence",
                                 call.flag("right") ||
                                     call.text("side") == "right");
            });
}

} // namespace quipc::importer
