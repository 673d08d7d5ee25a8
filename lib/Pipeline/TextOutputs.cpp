//===- TextOutputs.cpp - The kernels and the graph, for people ------------===//

#include "quipc/Pipeline/Pipeline.h"
#include "quipc/Support/Location.h"
#include "quipc/Support/Manifest.h"

using namespace mlir;
using namespace quipc;

LogicalResult quipc::writeKernelSource(ModuleOp module, Target target,
                                       raw_ostream &out) {
  out << getPrelude(target);
  for (qexec::KernelOp kernel : module.getOps<qexec::KernelOp>()) {
    FailureOr<KernelSource> source = emitKernel(kernel, target);
    if (failed(source))
      return failure();
    out << "\n" << source->text;
  }
  return success();
}

static StringRef describe(Operation *command) {
  if (auto launch = dyn_cast<qexec::LaunchOp>(command))
    return launch.getKernel();
  auto attention = dyn_cast<qexec::AttentionOp>(command);
  return attention && attention.isBackward()
             ? "attention backward"
             : command->getName().stripDialect();
}

void quipc::writeDot(ModuleOp module, raw_ostream &out) {
  out << "digraph step {\n  node [shape=box];\n";
  DenseMap<Value, size_t> numbers;
  auto step = module.lookupSymbol<func::FuncOp>(kStepProgram);
  for (auto [number, command] :
       llvm::enumerate(step.getOps<qexec::CommandOpInterface>())) {
    numbers[command->getResult(0)] = number;
    out << "  n" << number << " [label=\"" << describe(command) << "\\n";
    for (char letter : getModulePath(command.getLoc()))
      out << (StringRef("\"\\\n").contains(letter) ? "\\" : "")
          << (letter == '\n' ? 'n' : letter);
    out << "\"];\n";
    for (Value token : command.getAfter())
      out << "  n" << numbers.at(token) << " -> n" << number << ";\n";
  }
  out << "}\n";
}
