//===- ScoreEmitter.cpp - An attention's region as statements -------------===//

#include "KernelPrinter.h"
#include "quipc/Codegen/ScalarOps.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

FailureOr<std::string> quipc::emitScoreChange(Region &change,
                                              ArrayRef<std::string> arguments,
                                              ArrayRef<StringRef> results) {
  Block block;
  ScalarBuilder b(change.getLoc(), change.getContext());
  b.setInsertionPointToEnd(&block);
  DenseMap<Value, Value> scalars;
  auto getScalars = [&](Operation &op) {
    return llvm::map_to_vector(
        op.getOperands(), [&](Value operand) { return scalars.at(operand); });
  };
  for (Value argument : change.getArguments())
    scalars[argument] = block.addArgument(
        ScalarBuilder::getScalarType(elementOf(argument)), b.getLoc());
  for (Operation &op : change.front().without_terminator()) {
    auto constant = dyn_cast<ConstantOp>(op);
    Value scalar = constant ? b.buildConstant(constant)
                            : b.buildElementwise(&op, getScalars(op));
    if (!scalar)
      return op.emitOpError("cannot change a score");
    scalars[op.getResult(0)] = scalar;
  }

  std::string text;
  DenseMap<Value, std::string> names;
  auto define = [&](Value value, StringRef expression) {
    std::string name = llvm::formatv("v{0}", names.size());
    text += llvm::formatv("const {0} {1} = {2}; ",
                          KernelPrinter::getRegisterType(value.getType()), name,
                          expression);
    names[value] = name;
  };
  for (auto [argument, expression] :
       llvm::zip_equal(block.getArguments(), arguments))
    define(argument, expression);
  for (Operation &op : block) {
    std::string expression = KernelPrinter::printScalarOp(&op, names);
    if (expression.empty())
      return failure();
    define(op.getResult(0), expression);
  }
  for (auto [result, value] :
       llvm::zip(results, getScalars(change.front().back())))
    text += llvm::formatv("{0} = {1}; ", result, names.at(value));
  return text;
}
