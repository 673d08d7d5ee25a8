//===- TextOutputs.cpp - The kernels and the graph, for people ------------===//

#include "SharedKernels.h"
#include "quipc/Pipeline/Pipeline.h"
#include "quipc/Support/Location.h"
#include "quipc/Support/Names.h"
#include "quipc/Support/Stages.h"
#include "llvm/ADT/StringExtras.h"

#include <map>

using namespace mlir;
using namespace quipc;

LogicalResult quipc::writeKernelSource(ModuleOp module, Backend backend,
                                       raw_ostream &out) {
  out << getPrelude(backend);
  for (qexec::KernelOp kernel : listKernels(module)) {
    FailureOr<KernelSource> source = emitKernel(kernel, backend);
    if (failed(source))
      return failure();
    out << "\n" << source->text;
  }
  DenseSet<StringAttr> written;
  for (ModuleOp device : getDeviceModules(module))
    for (auto kernel : device.getOps<qexec::ExternalKernelOp>())
      if (quip::TargetAttr::of(module).getBackend() == backend &&
          written.insert(kernel.getSourceAttr()).second)
        out << "\n// A provider's file, which is compiled by itself.\n"
            << kernel.getSource();
  return success();
}

static std::string describe(Operation *command) {
  auto describeStep = [](Operation *step) {
    if (auto launch = dyn_cast<qexec::LaunchOp>(step))
      return launch.getKernel();
    auto call = dyn_cast<qexec::CallOp>(step);
    return (call ? call.getOp().getOperation() : step)
        ->getName()
        .stripDialect();
  };
  return llvm::join(llvm::map_range(qexec::getSteps(command), describeStep),
                    " + ");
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
