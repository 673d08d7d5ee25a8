//===- TrainingFlags.h - What trains, and with what optimizer ---*- C++ -*-===//

#ifndef QUIPC_TOOLS_QUIPC_TRAININGFLAGS_H
#define QUIPC_TOOLS_QUIPC_TRAININGFLAGS_H

#include "Command.h"
#include "quipc/Optimizers/Optimizers.h"

namespace quipc {

/// For an archive that names no optimizer.
class TrainingFlags {
public:
  explicit TrainingFlags(Command *command) : command(command) {}

  /// Changes a module that has just been imported.
  mlir::LogicalResult apply(mlir::ModuleOp module);

private:
  using Number = Command::Option<double>;

  mlir::LogicalResult checkNumbers(const Optimizer &optimizer,
                                   mlir::Location nowhere);
  mlir::LogicalResult freezeOthers(mlir::ModuleOp module);
  void setOptimizer(const Optimizer &optimizer, mlir::ModuleOp module);

  Command *command;
  Command::List<std::string> trainable{
      command, "trainable", "Train only the parameters that match; repeatable",
      llvm::cl::value_desc("PATTERN")};
  Command::Option<std::string> kind{
      command, "optimizer",
      "For an archive that names none: sgd, adam or adamw (the default)",
      llvm::cl::init("adamw")};
  Number lr{command, "lr", "The learning rate to start with (0.001)"};
  Number weightDecay{command, "weight-decay", "0.01 for AdamW, else 0"};
  Number beta1{command, "beta1", "For Adam and AdamW (0.9)"};
  Number beta2{command, "beta2", "For Adam and AdamW (0.999)"};
  Number eps{command, "eps", "For Adam and AdamW (1e-8)"};
  Number momentum{command, "momentum", "For SGD (0)"};
  std::array<Number *, 6> numbers{&lr,    &weightDecay, &beta1,
                                  &beta2, &eps,         &momentum};
};

} // namespace quipc

#endif // QUIPC_TOOLS_QUIPC_TRAININGFLAGS_H
