//===- Rules.cpp - Imports the traced updates of optimizers ---------------===//

#include "Rules.h"
#include "quipc/Optimizers/TracedRule.h"

namespace quipc::importer {

static bool isTensor(const Argument &argument) {
  return argument.kind == Argument::Kind::Tensor;
}

/// One for each input, or none if the graph's inputs do not fit the rule.
SmallVector<StateOp> RuleImporter::declarePorts(const RuleEntry &rule) {
  SmallVector<std::pair<StringRef, StringRef>> names = {
      {kGradientPort, kGradientPort}, {kWeightsPort, kWeightsPort}};
  for (const std::string &slot : rule.slots)
    names.emplace_back(kStatePort, slot);
  for (const std::string &number : rule.numbers)
    names.emplace_back(kNumberPort, number);
  const Graph &graph = rule.graph;
  if (graph.inputs.size() != names.size() ||
      graph.outputs.size() != 1 + rule.slots.size() ||
      !llvm::all_of(graph.inputs, isTensor) ||
      !llvm::all_of(graph.outputs, isTensor))
    return {};

  SmallVector<StateOp> ports;
  for (auto [input, name] : llvm::zip_equal(graph.inputs, names)) {
    auto found = graph.tensors.find(input.names.front());
    if (found == graph.tensors.end())
      return {};
    const TensorRecord &record = found->second;
    Type element = convertScalarType(unknown.getContext(), record.scalarType);
    if (!element || record.isDynamic || record.isEmpty() ||
        (name.first == kNumberPort &&
         (!element.isF64() || !record.layout.shape.empty())))
      return {};
    ports.push_back(
        createState(symbols, unknown, Role::Internal, name.second,
                    mlir::RankedTensorType::get(record.layout.shape, element)));
    ports.back().setSlot(name.first);
  }
  if (ports[0].getType() != ports[1].getType())
    return {};
  return ports;
}

RuleImporter::Imported RuleImporter::import(const RuleEntry &rule) {
  mlir::OpBuilder builder(unknown.getContext());
  auto function = mlir::func::FuncOp::create(unknown, "optimizer.rule",
                                             builder.getFunctionType({}, {}));
  function.setPrivate();
  auto name = mlir::FlatSymbolRefAttr::get(symbols.insert(function));
  SmallVector<StateOp> ports = declarePorts(rule);
  if (ports.empty())
    return {name, {}};

  mlir::Block &block = *function.addEntryBlock();
  builder.setInsertionPointToEnd(&block);
  TensorBuilder b(builder, unknown);
  Context context(block);
  Scope scope;
  for (auto [input, port] : llvm::zip_equal(rule.graph.inputs, ports)) {
    Tensor *tensor = context.memory.allocate(b.read(port));
    tensor->layout = StridedLayout::dense(tensor->shape);
    scope[input.names.front()] = tensor;
  }
  GraphImporter(context, builder, "", problems).importNodes(rule.graph, scope);
  for (auto [output, port] :
       llvm::zip(rule.graph.outputs, llvm::drop_begin(ports))) {
    Tensor *tensor = scope.lookup(output.names.front());
    if (!tensor || Dims(tensor->shape) != port.getType().getShape() ||
        tensor->element != port.getType().getElementType())
      return {name, {}};
    b.write(port, context.memory.read(b, tensor));
  }
  mlir::func::ReturnOp::create(builder, unknown);

  for (mlir::Operation &op : block)
    if (llvm::isa<CheckIndexOp, DropoutOp>(op))
      problems.add(op.getLoc(), "an optimizer's step can neither index with a "
                                "tensor nor draw random numbers");
  return {name, ports.front().getType()};
}

mlir::FlatSymbolRefAttr RuleImporter::get(const std::string &name,
                                          const OptimizerGroup &group,
                                          StateOp parameter) {
  const RuleEntry &rule = optimizer.rules.at(name);
  auto [entry, isNew] = imported.try_emplace(name);
  if (isNew)
    entry->second = import(rule);
  mlir::RankedTensorType type = parameter.getType();
  bool fits =
      entry->second.weights == type.clone(widenType(type.getElementType())) &&
      llvm::all_of(rule.numbers, [&](const std::string &number) {
        return group.numbers.contains(number);
      });
  if (!fits && problems.empty())
    problems.add(unknown, "the optimizer's rule '" + name + "' does not fit '" +
                              parameter.getDisplayName() + "'");
  return entry->second.function;
}

} // namespace quipc::importer
