//===- UpdateRules.h - The arithmetic of SGD and Adam -----------*- C++ -*-===//

#ifndef QUIPC_LIB_TRAINING_UPDATERULES_H
#define QUIPC_LIB_TRAINING_UPDATERULES_H

#include "dialects/Quip/TensorBuilder.h"

#include <map>

namespace quipc {

/// The columns of the Hyperparameters state, as in the runtime's C API.
enum class Hyperparameter : uint8_t {
  Lr,
  WeightDecay,
  Beta1,
  Beta2,
  Eps,
  Momentum,
  Dampening,
  MaxGradNorm
};
inline constexpr std::array<llvm::StringLiteral, 8> kHyperparameterNames = {
    "lr",  "weight_decay", "beta1",     "beta2",
    "eps", "momentum",     "dampening", "max_grad_norm"};

/// An f64 scalar from the table of all groups.
mlir::Value getHyperparameter(quip::TensorBuilder &b, mlir::Value table,
                              int64_t group, Hyperparameter which);

/// The choices of a parameter group that shape its kernel.
struct UpdateRule {
  UpdateRule(llvm::StringRef kind, mlir::DictionaryAttr group);

  llvm::SmallVector<quip::Role> getMoments() const;

  bool isAdam, hasMomentum, nesterov, amsgrad, maximize, decouplesDecay;
};

/// What an update changes. The weights and moments have one type.
struct UpdateState {
  mlir::Value weights;
  /// Scalars: the steps counted so far as f64, and whether this one is.
  mlir::Value steps, isCounted;
  std::map<quip::Role, mlir::Value> moments;
};

/// One step of torch.optim's rule. As there, scalars are combined in f64.
UpdateState buildUpdate(quip::TensorBuilder &b, const UpdateRule &rule,
                        UpdateState state, mlir::Value gradient,
                        llvm::function_ref<mlir::Value(Hyperparameter)> get);

} // namespace quipc

#endif // QUIPC_LIB_TRAINING_UPDATERULES_H
