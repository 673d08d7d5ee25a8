//===- Costs.h - The time and room that quip ops take -----------*- C++ -*-===//

#ifndef QUIPC_TRANSFORMS_COSTS_H
#define QUIPC_TRANSFORMS_COSTS_H

#include "dialects/Quip/QuipOps.h"
#include "quipc/Support/Roofline.h"
#include "quipc/Target/Libraries.h"

namespace quipc {

/// For any op with a query, a key, a value and dropout.
template <typename OpT>
target::Attention describeAttention(OpT op, mlir::Value bias,
                                    bool deterministic) {
  llvm::ArrayRef<int64_t> query = quip::shapeOf(op.getQuery()),
                          value = quip::shapeOf(op.getValue());
  return {.batches = query[0],
          .heads = query[2],
          .keyHeads = value[2],
          .queries = query[1],
          .keys = value[1],
          .size = query[3],
          .valueSize = value[3],
          .hasBias = static_cast<bool>(bias),
          .hasDropout = !op.getDropout().isZero(),
          .deterministic = deterministic};
}

/// The arithmetic of a library call.
inline double estimateComputing(mlir::Operation *call,
                                const Roofline &roofline) {
  using namespace quip;
  mlir::Value first = call->getOperand(0), second = call->getOperand(1);
  if (llvm::isa<MatmulOp>(call))
    return roofline.multiply(sizeOf(first), shapeOf(second).back(),
                             elementOf(first));
  if (auto convolution = llvm::dyn_cast<ConvolutionOp>(call)) {
    auto [input, filter, output] = convolution.getTensors();
    return roofline.multiply(
        sizeOf(output), sizeOf(filter) / shapeOf(filter)[0], elementOf(input));
  }
  if (auto forward = llvm::dyn_cast<FusedAttentionOp>(call))
    return roofline.attend(first, second, forward.getCausal());
  return Roofline::kAttentionBackward *
         roofline.attend(
             first, second,
             llvm::cast<FusedAttentionBackwardOp>(call).getCausal());
}

/// The time of `op` as a kernel of its own that reads `inputs`.
inline double estimateTime(mlir::Operation *op, mlir::ValueRange inputs,
                           const Roofline &roofline) {
  double moving = 0;
  for (mlir::Value result : op->getResults())
    moving += roofline.move(quip::bytesOf(result));
  for (mlir::Value input : inputs) {
    int64_t size = quip::sizeOf(input);
    // It takes a slice of a larger input, or gathers from it.
    if (op->hasTrait<mlir::OpTrait::Elementwise>())
      size = std::min(size, quip::sizeOf(op->getResult(0)));
    moving += roofline.move(size * quip::elementBytes(quip::elementOf(input)));
  }
  return quip::isLibraryCall(op)
             ? Roofline::kLibraryLaunch +
                   std::max(moving, estimateComputing(op, roofline))
             : Roofline::kLaunch + moving;
}

} // namespace quipc

#endif // QUIPC_TRANSFORMS_COSTS_H
