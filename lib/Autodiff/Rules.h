//===- Rules.h - Attaches derivative rules to ops ---------------*- C++ -*-===//

#ifndef QUIPC_LIB_AUTODIFF_RULES_H
#define QUIPC_LIB_AUTODIFF_RULES_H

#include "quipc/Autodiff/VjpOpInterface.h"

namespace quipc {

/// What a rule works with.
struct Backward {
  /// Sets an operand's gradient, without building it unless it is wanted.
  void set(unsigned operand, llvm::function_ref<mlir::Value()> build) const {
    if (wanted[operand])
      operandGradients[operand] = build();
  }

  quip::TensorBuilder &b;
  /// The gradient of the op's result.
  mlir::Value gradient;
  llvm::ArrayRef<bool> wanted;
  llvm::MutableArrayRef<mlir::Value> operandGradients;
};

/// Specialized for each op that has a derivative.
template <typename OpT>
void differentiate(OpT op, const Backward &backward);

template <typename OpT>
struct Rule : VjpOpInterface::ExternalModel<Rule<OpT>, OpT> {
  void buildVjp(mlir::Operation *op, quip::TensorBuilder &builder,
                mlir::Value gradient, llvm::ArrayRef<bool> wanted,
                llvm::MutableArrayRef<mlir::Value> gradients) const {
    differentiate(llvm::cast<OpT>(op), {builder, gradient, wanted, gradients});
  }
};

template <typename... Ops>
void attachRules(mlir::MLIRContext &context) {
  (Ops::template attachInterface<Rule<Ops>>(context), ...);
}

void attachAttentionRules(mlir::MLIRContext &context);
void attachElementwiseRules(mlir::MLIRContext &context);
void attachGroupedRules(mlir::MLIRContext &context);
void attachQuantizationRules(mlir::MLIRContext &context);
void attachRecurrenceRules(mlir::MLIRContext &context);

} // namespace quipc

#endif // QUIPC_LIB_AUTODIFF_RULES_H
