//===- StructuredRules.cpp - Derivatives of ops that mix elements ---------===//

#include "Rules.h"
#include "mlir/IR/IRMapping.h"
#include "quipc/Passes.h"
#include "quipc/Transforms/Composites.h"

using namespace mlir;
using namespace quipc::quip;

namespace quipc {

//===----------------------------------------------------------------------===//
// Rearrangements
//===----------------------------------------------------------------------===//

template <>
void differentiate(ReshapeOp op, const Backward &backward) {
  backward.set(0, [&] {
    return backward.b.reshape(backward.gradient, shapeOf(op.getInput()));
  });
}

template <>
void differentiate(BroadcastOp op, const Backward &backward) {
  backward.set(0, [&] {
    return backward.b.sumTo(backward.gradient, shapeOf(op.getInput()));
  });
}

template <>
void differentiate(TransposeOp op, const Backward &backward) {
  Shape inverse(rankOf(op));
  for (int64_t dim : llvm::seq(rankOf(op)))
    inverse[op.getPermutation()[dim]] = dim;
  backward.set(
      0, [&] { return backward.b.transpose(backward.gradient, inverse); });
}

template <>
void differentiate(SliceOp op, const Backward &backward) {
  int64_t size = shapeOf(op.getInput())[op.getDim()];
  backward.set(0, [&] {
    return backward.b.unslice(backward.gradient, op.getDim(), op.getStart(),
                              size, op.getStep());
  });
}

template <>
void differentiate(ConcatOp op, const Backward &backward) {
  int64_t start = 0;
  for (OpOperand &input : op->getOpOperands()) {
    int64_t size = shapeOf(input.get())[op.getDim()];
    backward.set(input.getOperandNumber(), [&] {
      return backward.b.slice(backward.gradient, op.getDim(), start, size);
    });
    start += size;
  }
}

template <>
void differentiate(TransferOp op, const Backward &backward) {
  backward.set(0, [&] {
    return backward.b.create<TransferOp>(op.getType(), backward.gradient,
                                         op.getTo(), op.getFrom());
  });
}

template <>
void differentiate(GatherOp op, const Backward &backward) {
  TensorBuilder &b = backward.b;
  backward.set(0, [&] {
    return b.scatterAdd(b.constantLike(op.getInput(), 0), op.getIndices(),
                        backward.gradient, op.getDim());
  });
}

template <>
void differentiate(ScatterAddOp op, const Backward &backward) {
  backward.set(0, [&] { return backward.gradient; });
  backward.set(2, [&] {
    return backward.b.gather(backward.gradient, op.getIndices(), op.getDim());
  });
}

//===----------------------------------------------------------------------===//
// Reductions and products
//===----------------------------------------------------------------------===//

template <>
void differentiate(ReduceOp op, const Backward &backward) {
  TensorBuilder &b = backward.b;
  Value input = op.getInput(), gradient = backward.gradient;
  backward.set(0, [&] {
    int64_t count = sizeOf(input) / sizeOf(op);
    if (op.getKind() == ReduceKind::Sum)
      return b.broadcast(gradient, shapeOf(input));
    if (op.getKind() == ReduceKind::Mean)
      return b.broadcast(b.div(gradient, static_cast<double>(count)),
                         shapeOf(input));
    Value wins = b.convert(b.compare(Comparison::Eq, input, op.getResult()),
                           elementOf(op));
    return b.mul(
        wins, b.div(gradient, b.reduce(ReduceKind::Sum, wins, op.getDims())));
  });
}

/// Sums from the end. Subtracting the running sums from the total would cancel.
template <>
void differentiate(CumsumOp op, const Backward &backward) {
  TensorBuilder &b = backward.b;
  int64_t last = rankOf(op) - 1;
  backward.set(0, [&] {
    Value mirror = b.sub(static_cast<double>(shapeOf(op).back() - 1),
                         b.iota(shapeOf(op), last));
    return b.gather(
        b.unary<CumsumOp>(b.gather(backward.gradient, mirror, last)), mirror,
        last);
  });
}

template <>
void differentiate(MatmulOp op, const Backward &backward) {
  TensorBuilder &b = backward.b;
  Value gradient = b.convert(backward.gradient, elementOf(op.getLhs()));
  backward.set(
      1, [&] { return b.matmul(b.transposeMatrix(op.getLhs()), gradient); });
  backward.set(
      0, [&] { return b.matmul(gradient, b.transposeMatrix(op.getRhs())); });
  if (op.getAddend())
    backward.set(2, [&] { return backward.gradient; });
}

/// The three tensors make one form that is linear in each, so the gradient of
/// an operand is the convolution of its kind, with the result's gradient in
/// place of the result.
template <>
void differentiate(ConvolutionOp op, const Backward &backward) {
  using enum ConvolutionKind;
  constexpr std::array kKinds = {Input, Filter, Output};
  std::array<Value, 3> tensors = op.getTensors();
  auto computed = llvm::find(kKinds, op.getKind()) - kKinds.begin();
  tensors[computed] = backward.gradient;
  for (unsigned operand : {1, 0}) {
    unsigned tensor = operand < computed ? operand : operand + 1;
    backward.set(operand, [&] {
      return backward.b.create<ConvolutionOp>(
          tensors[tensor].getType(), kKinds[tensor],
          tensors[tensor == 0 ? 1 : 0], tensors[tensor == 2 ? 1 : 2],
          op.getStride(), op.getPadding(), op.getDilation(), op.getGroups());
    });
  }
}

//===----------------------------------------------------------------------===//
// Composites
//===----------------------------------------------------------------------===//

template <>
void differentiate(CustomGradientOp op, const Backward &backward) {
  Block &body = *op.getBody();
  IRMapping mapping;
  mapping.map(body.getArgument(0), backward.gradient);
  mapping.map(body.getArguments().drop_front(), op.getSaved());
  for (Operation &step : body.without_terminator())
    backward.b.builder.clone(step, mapping);
  for (OpOperand &yielded : body.getTerminator()->getOpOperands())
    backward.set(1 + yielded.getOperandNumber(),
                 [&] { return mapping.lookup(yielded.get()); });
}

template <>
void differentiate(SoftmaxOp op, const Backward &backward) {
  TensorBuilder &b = backward.b;
  Value g = backward.gradient, y = op.getResult();
  backward.set(0, [&] {
    return b.mul(y, b.sub(g, b.reduceRows(ReduceKind::Sum, b.mul(g, y))));
  });
}

template <>
void differentiate(LogSoftmaxOp op, const Backward &backward) {
  TensorBuilder &b = backward.b;
  Value g = backward.gradient, total = b.reduceRows(ReduceKind::Sum, g);
  backward.set(0, [&] {
    return b.sub(g, b.mul(buildSoftmax(b, op.getInput()), total));
  });
}

template <>
void differentiate(NormalizeOp op, const Backward &backward) {
  TensorBuilder &b = backward.b;
  Value g = backward.gradient, y = op.getResult();
  Value centered = b.sub(g, b.reduceRows(ReduceKind::Mean, g));
  Value projected =
      b.sub(centered, b.mul(y, b.reduceRows(ReduceKind::Mean, b.mul(g, y))));
  backward.set(0,
               [&] { return b.mul(projected, buildInverseDeviation(b, op)); });
}

template <>
void differentiate(CrossEntropyOp op, const Backward &backward) {
  TensorBuilder &b = backward.b;
  Value probabilities = buildSoftmax(b, op.getLogits());
  Value error =
      b.sub(probabilities, b.convert(buildLabelMask(b, op), elementOf(op)));
  backward.set(0, [&] {
    return b.mul(error, b.reshape(backward.gradient, {sizeOf(op), 1}));
  });
}

void registerVjpRules(DialectRegistry &registry) {
  registry.addExtension(+[](MLIRContext *context, QuipDialect *) {
    attachAttentionRules(*context);
    attachElementwiseRules(*context);
    attachGroupedRules(*context);
    attachQuantizationRules(*context);
    attachRecurrenceRules(*context);
    attachRules<ReshapeOp, BroadcastOp, TransposeOp, SliceOp, ConcatOp,
                GatherOp, ScatterAddOp, ReduceOp, CumsumOp, MatmulOp, SoftmaxOp,
                LogSoftmaxOp, NormalizeOp, CrossEntropyOp, TransferOp,
                ConvolutionOp, CustomGradientOp>(*context);
  });
}

} // namespace quipc
