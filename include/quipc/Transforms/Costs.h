//===- Costs.h - How long quip ops take -------------------------*- C++ -*-===//

#ifndef QUIPC_TRANSFORMS_COSTS_H
#define QUIPC_TRANSFORMS_COSTS_H

#include "dialects/Quip/QuipOps.h"
#include "quipc/Support/Roofline.h"

namespace quipc {

/// The arithmetic of a library call.
inline double estimateComputing(mlir::Operation *call) {
  using namespace quip;
  mlir::Value first = call->getOperand(0), second = call->getOperand(1);
  if (llvm::isa<MatmulOp>(call))
    return roofline::multiply(sizeOf(first), shapeOf(second).back(),
                              elementOf(first));
  if (auto convolution = llvm::dyn_cast<ConvolutionOp>(call)) {
    auto [input, filter, output] = convolution.getTensors();
    return roofline::multiply(
        sizeOf(output), sizeOf(filter) / shapeOf(filter)[0], elementOf(input));
  }
  if (auto forward = llvm::dyn_cast<FusedAttentionOp>(call))
    return roofline::attend(first, second, forward.getCausal());
  return roofline::kAttentionBackward *
         roofline::attend(
             first, second,
             llvm::cast<FusedAttentionBackwardOp>(call).getCausal());
}

/// The time of `op` as a kernel of its own that reads `inputs`.
inline double estimateTime(mlir::Operation *op, mlir::ValueRange inputs) {
  double moving = 0;
  for (mlir::Value result : op->getResults())
    moving += roofline::move(quip::bytesOf(result));
  for (mlir::Value input : inputs) {
    int64_t size = quip::sizeOf(input);
    // It takes a slice of a larger input, or gathers from it.
    if (op->hasTrait<mlir::OpTrait::Elementwise>())
      size = std::min(size, quip::sizeOf(op->getResult(0)));
    moving += roofline::move(size * quip::elementBytes(quip::elementOf(input)));
  }
  return quip::isLibraryCall(op) ? roofline::kLibraryLaunch +
                                       std::max(moving, estimateComputing(op))
                                 : roofline::kLaunch + moving;
}

} // namespace quipc

#endif // QUIPC_TRANSFORMS_COSTS_H
