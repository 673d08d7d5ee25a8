//===- Optimizers.h - The rules that update weights -------------*- C++ -*-===//

#ifndef QUIPC_OPTIMIZERS_OPTIMIZERS_H
#define QUIPC_OPTIMIZERS_OPTIMIZERS_H

#include "dialects/Quip/TensorBuilder.h"
#include "llvm/ADT/MapVector.h"

namespace quipc {

/// The option of a group whose kind is not that of the optimizer as a whole.
inline constexpr llvm::StringLiteral kKindOption = "kind";
/// The column of hyperparameters that clipping reads.
inline constexpr llvm::StringLiteral kMaxGradNorm = "max_grad_norm";

/// One step for tensors that lie side by side, as a rule sees and changes it.
/// The weights, their gradient and a built-in rule's state have one type.
struct Update {
  quip::TensorBuilder &b;
  /// What is fixed when compiling: the switches, and the first numbers.
  quip::GroupAttr group;
  /// A hyperparameter's present value, as an f64 scalar.
  llvm::function_ref<mlir::Value(llvm::StringRef name)> get;
  mlir::Value weights, gradient;
  /// By slot. Each starts as zeros.
  llvm::MapVector<llvm::StringRef, mlir::Value> state;
  /// For a built-in rule with state: the steps counted so far as an f64 scalar,
  /// and whether this one is.
  mlir::Value steps, isCounted;
};

/// All that the compiler knows of a built-in optimizer. Artifacts, the runtime
/// and checkpoints know only the names.
struct Optimizer {
  struct Hyperparameter {
    llvm::StringRef name;
    /// For an archive that names no optimizer.
    double usual;
  };

  bool hasHyperparameter(llvm::StringRef name) const;

  llvm::StringRef kind;
  /// Numbers that may change between steps.
  llvm::SmallVector<Hyperparameter> hyperparameters;
  llvm::SmallVector<llvm::StringRef> switches;
  /// The names of a group's tensors of state, which are like its weights.
  llvm::SmallVector<llvm::StringRef> (*getSlots)(quip::GroupAttr group);
  void (*update)(Update &update);
};

llvm::ArrayRef<Optimizer> listOptimizers();
/// Null if there is none.
const Optimizer *findOptimizer(llvm::StringRef kind);

/// Of any optimizer. PyTorch lets a group carry another optimizer's options.
bool isHyperparameter(llvm::StringRef name);
bool isSwitch(llvm::StringRef name);

} // namespace quipc

#endif // QUIPC_OPTIMIZERS_OPTIMIZERS_H
