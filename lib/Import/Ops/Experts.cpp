//===- Experts.cpp - Products whose rows choose their matrices ------------===//

#include "Ops/Formulas.h"

#include "dialects/Quip/GroupedOps.h"

namespace quipc::importer {

/// Rows are [tokens, picks or 1, columns], and choices [tokens, picks].
static FailureOr<Value> multiplyRouted(Call &call, Value rows, Value matrices,
                                       Value choices, bool transposed) {
  TensorBuilder &b = call.b;
  if (elementOf(rows) != elementOf(matrices))
    return call.error("it needs rows and matrices of one type, not " +
                      describe(elementOf(rows)) + " and " +
                      describe(elementOf(matrices)));
  // Kernels read either way round, and write the gradient in the same layout.
  if (auto view = matrices.getDefiningOp<TransposeOp>();
      view && view.getPermutation() == Dims{0, 2, 1}) {
    matrices = view.getInput();
    transposed = !transposed;
  }
  Dims weights = shapeOf(matrices);
  Shape shape = replaceDims(shapeOf(choices), 2, 0, {weights[1 + transposed]});
  if (shapeOf(rows).back() != shape.back() ||
      !broadcastsTo(shapeOf(rows), shape))
    return call.error("rows of " + describe(shapeOf(rows)) + " do not fit " +
                      describe(shape));
  // Kernels count rows and tiles in 32 bits.
  constexpr int64_t kMostRows = 1 << 29;
  if (sizeOf(choices) > kMostRows ||
      weights[0] * std::max(weights[1], weights[2]) > kMostRows)
    return call.error("it has too many rows");
  if (failed(call.expectCountable(
          {sizeOf(choices), std::max(weights[1], weights[2])})))
    return failure();
  return b.create<GroupedMatmulOp>(b.broadcast(rows, shape), matrices, choices,
                                   transposed);
}

static LogicalResult importRoutedProduct(Call &call) {
  Value rows = call.value("rows"), matrices = call.value("matrices"),
        choices = call.value("choices");
  if (rankOf(rows) != 3 || rankOf(matrices) != 3 || rankOf(choices) != 2)
    return call.error("it needs rows and matrices of 3 dimensions, and choices "
                      "of 2");
  FailureOr<Value> result =
      multiplyRouted(call, rows, matrices,
                     checkIndices(call.b, choices, 0, shapeOf(matrices)[0]),
                     call.flag("transpose"));
  return failed(result) ? failure() : call.give(*result);
}

/// Rows before offset g, and from the one before on, are multiplied by matrix
/// g. Those after the last offset give zeros.
static LogicalResult importGroupedProduct(Call &call) {
  TensorBuilder &b = call.b;
  Value x = call.valueAt(0), matrices = call.valueAt(1),
        ends = toIndex(b, call.value("offs"));
  if (rankOf(x) != 2 || rankOf(matrices) != 3 ||
      shapeOf(ends) != shapeOf(matrices).take_front())
    return call.error("it needs a matrix, a batch of matrices and an offset "
                      "for each of those");
  int64_t rows = shapeOf(x)[0], groups = sizeOf(ends);
  if (failed(call.expectCountable({rows, groups})))
    return failure();
  Value choices = b.reduceRows(
      ReduceKind::Sum,
      toIndex(b, b.compare(Comparison::Ge, b.iota({rows, 1}), ends)));
  Value hasGroup = b.compare(Comparison::Lt, choices, asNumber(groups));
  FailureOr<Value> result = multiplyRouted(
      call, b.reshape(b.select(hasGroup, x, 0.0), {rows, 1, shapeOf(x)[1]}),
      matrices, choices, /*transposed=*/false);
  if (failed(result))
    return failure();
  return call.give(b.select(
      hasGroup, b.reshape(*result, {rows, shapeOf(matrices)[2]}), 0.0));
}

void addExperts(OpTable &table) {
  table.add("_grouped_mm",
            "FloatTensor self, FloatTensor mat2, IndexTensor offs",
            importGroupedProduct);
  table.add("transformers::grouped_mm_fallback",
            "FloatTensor input, FloatTensor weight, IndexTensor offs",
            importGroupedProduct);
  table.add("quipc::routed_product",
            "FloatTensor rows, FloatTensor matrices, IndexTensor choices, "
            "Bool transpose",
            importRoutedProduct);
}

} // namespace quipc::importer
