//===- TracedRule.h - An update that Python has traced ----------*- C++ -*-===//
//
// A group of the kind "traced" has its hyperparameters under `numbers`, and
// under `rules` a private function for each of the module's parameters:
//
//   {kind = "traced", numbers = {lr = 0.1}, rules = {"head.bias" = @rule}}
//
// Such a function reads and writes only *ports*: internal states, whose `slot`
// says what they stand for. A number's or a tensor of state's label is its
// name.
//
//===----------------------------------------------------------------------===//

#ifndef QUIPC_OPTIMIZERS_TRACEDRULE_H
#define QUIPC_OPTIMIZERS_TRACEDRULE_H

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "quipc/Optimizers/Optimizers.h"

namespace quipc {

inline constexpr llvm::StringLiteral kTracedKind = "traced";
inline constexpr llvm::StringLiteral kNumbersOption = "numbers",
                                     kRulesOption = "rules";
inline constexpr llvm::StringLiteral kWeightsPort = "weights",
                                     kGradientPort = "gradient",
                                     kNumberPort = "number",
                                     kStatePort = "state";

class TracedRule {
public:
  /// None if the group names no function for the parameter.
  static std::optional<TracedRule> find(quip::GroupAttr group,
                                        llvm::StringRef parameter,
                                        mlir::SymbolTable &symbols);
  /// Removes all rules and their ports.
  static void eraseAll(mlir::ModuleOp module, mlir::SymbolTable &symbols);

  /// The ports of the tensors of state. Each starts as zeros.
  llvm::SmallVector<quip::StateOp> getSlots();
  /// `update` is of one parameter, in its own shape.
  void apply(Update &update);

private:
  TracedRule(mlir::func::FuncOp function, mlir::SymbolTable &symbols)
      : function(function), symbols(&symbols) {}

  mlir::func::FuncOp function;
  mlir::SymbolTable *symbols;
};

} // namespace quipc

#endif // QUIPC_OPTIMIZERS_TRACEDRULE_H
