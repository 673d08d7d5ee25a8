//===- TextOutputs.cpp - The kernels and the graph, for people ------------===//

#include "SharedKernels.h"
#include "quipc/Pipeline/Pipeline.h"
#include "quipc/Support/Epilogue.h"
#include "quipc/Support/Location.h"
#include "quipc/Support/Manifest.h"
#include "quipc/Support/Stages.h"

#include <map>

using namespace mlir;
using namespace quipc;

LogicalResult quipc::writeKernelSource(ModuleOp module, Target target,
                                       raw_ostream &out) {
  out << getPrelude(target);
  for (qexec::KernelOp kernel : listKernels(module)) {
    FailureOr<KernelSource> source = emitKernel(kernel, target);
    if (failed(source))
      return failure();
    out << "\n" << source->text;
    if (target != Target::Cuda || !Epilogue::of(kernel))
      continue;
    source = emitEpilogue(kernel);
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

static void writeNodes(func::FuncOp step, DenseMap<Value, size_t> &numbers,
                       raw_ostream &out) {
  for (qexec::CommandOpInterface command :
       step.getOps<qexec::CommandOpInterface>()) {
    size_t number = numbers.size();
    numbers[command->getResult(0)] = number;
    out << "  n" << number << " [label=\"" << describe(command) << "\\n";
    for (char letter : getModulePath(command.getLoc()))
      out << (StringRef("\"\\\n").contains(letter) ? "\\" : "")
          << (letter == '\n' ? 'n' : letter);
    out << "\"];\n";
    for (Value token : command.getAfter())
      out << "  n" << numbers.at(token) << " -> n" << number << ";\n";
  }
}

void quipc::writeDot(ModuleOp module, raw_ostream &out) {
  out << "digraph step {\n  node [shape=box];\n";
  DenseMap<Value, size_t> numbers;
  std::map<int64_t, std::pair<SmallVector<size_t>, SmallVector<size_t>>>
      channels;
  for (auto [number, device] : llvm::enumerate(getDeviceModules(module))) {
    auto step = device.lookupSymbol<func::FuncOp>(kStepProgram);
    out << "subgraph cluster" << number << " {\n  label=\"device " << number
        << "\";\n";
    writeNodes(step, numbers, out);
    out << "}\n";
    for (qexec::SendOp send : step.getOps<qexec::SendOp>())
      channels[send.getChannel()].first.push_back(numbers.at(send));
    for (qexec::ReceiveOp receive : step.getOps<qexec::ReceiveOp>())
      channels[receive.getChannel()].second.push_back(numbers.at(receive));
  }
  for (auto &[sends, receives] : llvm::make_second_range(channels))
    for (auto [send, receive] : llvm::zip_equal(sends, receives))
      out << "  n" << send << " -> n" << receive << " [style=dashed];\n";
  out << "}\n";
}
