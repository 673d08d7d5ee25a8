//===- QuantizationRules.cpp - Derivatives in quantized layers ------------===//
//
// Codes are frozen. So `quip.decode` has no rule, and training one of its parts
// is an error.
//
//===----------------------------------------------------------------------===//

#include "Rules.h"
#include "dialects/Quip/Fp8Ops.h"
#include "dialects/Quip/QuantOps.h"

using namespace mlir;
using namespace quipc::quip;

namespace quipc {

template <>
void differentiate(HadamardOp op, const Backward &backward) {
  backward.set(0, [&] {
    return backward.b.create<HadamardOp>(op.getType(), backward.gradient,
                                         !op.getTransposed());
  });
}

template <>
void differentiate(Fp8OperandOp, const Backward &backward) {
  backward.set(0, [&] { return backward.gradient; });
}

template <>
void differentiate(SavedInFp8Op, const Backward &backward) {
  backward.set(0, [&] { return backward.gradient; });
}

void attachQuantizationRules(MLIRContext &context) {
  attachRules<HadamardOp, Fp8OperandOp, SavedInFp8Op>(context);
}

} // namespace quipc
