//===- GraphImporter.cpp - Turns a graph's nodes into quip ops ------------===//

#include "GraphImporter.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/SaveAndRestore.h"

using mlir::Location;

namespace quipc::importer {

using Given = Argument::Kind;

constexpr llvm::StringLiteral kGradRegion =
    "higher_order.wrap_with_set_grad_enabled";
constexpr llvm::StringLiteral kAutocastRegion =
    "higher_order.wrap_with_autocast";

//===----------------------------------------------------------------------===//
// Locations and errors
//===----------------------------------------------------------------------===//

void Problems::add(Location location, const Twine &message) {
  Location source = location;
  if (auto named = llvm::dyn_cast<mlir::NameLoc>(location))
    source = named.getChildLoc();
  auto text = mlir::StringAttr::get(location.getContext(), message);
  auto entry = problems.insert({{source, text}, {location, {}}}).first;
  entry->second.places.insert(location);
}

void Problems::add(const Problems &others) {
  for (const auto &entry : others.problems)
    problems.insert(entry).first->second.places.insert_range(
        entry.second.places);
}

void Problems::emit() const {
  for (const auto &[key, problem] : problems) {
    mlir::InFlightDiagnostic error = mlir::emitError(problem.location);
    error << key.second.getValue();
    if (problem.places.size() > 1)
      error << " (in " << problem.places.size() << " modules)";
  }
}

static bool isLibraryFile(StringRef file) {
  return file.contains("/site-packages/") || file.contains("/dist-packages/");
}

/// Reads Python's `File "model.py", line 12, in forward`, outermost first.
static Location locateSource(mlir::MLIRContext *context, StringRef stackTrace) {
  mlir::LocationAttr innermost = mlir::UnknownLoc::get(context), user;
  for (StringRef frame : llvm::split(stackTrace, '\n')) {
    frame = frame.ltrim();
    if (!frame.consume_front("File \""))
      continue;
    auto [file, rest] = frame.rsplit("\", line ");
    unsigned line = 0;
    if (rest.consumeInteger(10, line))
      continue;
    innermost = mlir::FileLineColLoc::get(context, file, line, 0);
    if (!isLibraryFile(file))
      user = innermost;
  }
  if (!user || user == innermost)
    return innermost;
  return mlir::CallSiteLoc::get(innermost, user);
}

Location GraphImporter::locate(const Node &node) {
  Location source = locateSource(builder.getContext(), node.stackTrace);
  // The stack is "key,path,class;key,path,class", outermost first.
  StringRef innermost = node.moduleStack;
  innermost = innermost.substr(innermost.rfind(';') + 1);
  StringRef path = innermost.split(',').second.rsplit(',').first;
  if (path == modulePrefix.rtrim('.'))
    return source;
  path.consume_front(modulePrefix);
  if (path.empty())
    return source;
  return mlir::NameLoc::get(builder.getStringAttr(path), source);
}

LogicalResult GraphImporter::refuse(const Node &node, const Twine &reason) {
  problems.add(locate(node), "cannot import " + node.target + ": " + reason);
  return failure();
}

//===----------------------------------------------------------------------===//
// Nodes
//===----------------------------------------------------------------------===//

static SmallVector<StringRef> tensorNames(ArrayRef<Argument> arguments) {
  SmallVector<StringRef> names;
  for (const Argument &argument : arguments)
    for (const std::string &name : argument.names)
      if (!name.empty())
        names.push_back(name);
  return names;
}

static const TensorRecord *findRecord(const Graph &graph, StringRef name) {
  auto found = graph.tensors.find(name.str());
  return found == graph.tensors.end() ? nullptr : &found->second;
}

/// Why no graph that replays without the host can do what `node` does.
static StringRef explainHostLogic(const Graph &graph, const Node &node) {
  if (node.target == "higher_order.cond")
    return "it branches on a tensor's value; compute both sides and choose "
           "with torch.where";
  if (node.target == "higher_order.while_loop")
    return "it loops on a tensor's value; loop a fixed number of times and "
           "mask with torch.where";
  for (const Argument &output : node.outputs)
    if (output.kind == Given::Symbolic)
      return "it turns a tensor into a Python number, as .item(), float() and "
             "`if tensor:` do; keep it a tensor, and choose with torch.where";
  for (StringRef name : tensorNames(node.outputs))
    if (const TensorRecord *record = findRecord(graph, name);
        record && record->isDynamic)
      return "its result's shape depends on a tensor's values, as with "
             "nonzero() and x[mask]; keep the shape fixed, as in "
             "torch.where(mask, x, 0).sum() / mask.sum()";
  return {};
}

static std::string explainUnsupported(const Node &node) {
  auto [space, rest] = StringRef(node.target).split('.');
  if (space != "aten" && space != "prims" && space != "higher_order")
    return "the op is not supported, as a custom op is opaque; write it with "
           "tensor operations, or as an autograd.Function";
  // The record is "name_1;class.name".
  StringRef called = StringRef(node.torchFunction).rsplit('.').second;
  if (called.empty() || called == "default" || rest.contains(called))
    return "the op is not supported";
  return ("the op is not supported, and " + called + "() needs it").str();
}

void GraphImporter::importNodes(const Graph &graph, Scope &scope) {
  for (const Node &node : graph.nodes) {
    if (context.memory.countOps() > kMaxOps)
      return problems.add(builder.getUnknownLoc(),
                          "the graph needs more ops than the limit of " +
                              Twine(kMaxOps));
    if (failed(importNode(graph, node, scope)))
      substituteResults(graph, node, scope);
  }
}

/// Lets the nodes after a failed one be checked too.
void GraphImporter::substituteResults(const Graph &graph, const Node &node,
                                      Scope &scope) {
  TensorBuilder b(builder, builder.getUnknownLoc());
  for (StringRef name : tensorNames(node.outputs)) {
    scope[name] = nullptr;
    const TensorRecord *record = findRecord(graph, name);
    if (!record || record->isDynamic || record->isEmpty())
      continue;
    if (Type element =
            convertScalarType(builder.getContext(), record->scalarType)) {
      Value zeros = b.constant(record->layout.shape, element, 0);
      scope[name] = context.memory.allocate(zeros);
      scope[name]->layout = record->layout;
    }
  }
}

LogicalResult GraphImporter::importNode(const Graph &graph, const Node &node,
                                        Scope &scope) {
  // This restates the dtypes and devices of the export, which are not ours.
  if (node.target == "aten._assert_tensor_metadata.default")
    return success();

  bool hasSymbol = false, hasFailedInput = false;
  for (const NamedArgument &input : node.inputs) {
    hasSymbol |= input.argument.kind == Given::Symbolic;
    for (StringRef name : tensorNames(input.argument)) {
      if (!scope.contains(name))
        return refuse(node, "the graph does not define '" + name + "'");
      hasFailedInput |= !scope.lookup(name);
    }
  }
  if (node.target == kGradRegion || node.target == kAutocastRegion)
    return importRegion(node, scope);

  OpTable::Match op = OpTable::get().find(node.target);
  StringRef hostLogic = explainHostLogic(graph, node);
  if ((hasSymbol || hasFailedInput) && !problems.empty()) {
    // What only follows from an earlier error is not worth another.
    if (op.definition || tensorNames(node.outputs).empty())
      return failure();
  } else if (!hostLogic.empty()) {
    return refuse(node, hostLogic);
  }
  if (!op.definition)
    return refuse(node, explainUnsupported(node));
  if (hasFailedInput)
    return refuse(node,
                  "it uses a result that only PyTorch's own backward should");
  return importCall(graph, node, op, scope);
}

LogicalResult GraphImporter::importCall(const Graph &graph, const Node &node,
                                        OpTable::Match op, Scope &scope) {
  SmallVector<StringRef> names = tensorNames(node.outputs);
  if (names.empty())
    return refuse(node, "the graph records no result");
  SmallVector<const TensorRecord *> records;
  for (StringRef name : names) {
    const TensorRecord *record = findRecord(graph, name);
    if (!record)
      return refuse(node, "the graph records no type for '" + name + "'");
    if (!record->isStrided ||
        !convertScalarType(builder.getContext(), record->scalarType))
      return refuse(node, "its result's dtype or layout is not supported");
    records.push_back(record);
  }

  if (llvm::all_of(records, std::mem_fn(&TensorRecord::isEmpty))) {
    for (auto [name, record] : llvm::zip(names, records))
      scope[name] = context.memory.allocateEmpty(
          record->layout.shape,
          convertScalarType(builder.getContext(), record->scalarType));
    return success();
  }

  Call call(context, TensorBuilder(builder, locate(node)), node, records);
  if (failed(call.run(op, scope)))
    return refuse(node, call.getError());
  for (auto [name, result] : llvm::zip(names, call.getResults()))
    scope[name] = result;
  return success();
}

/// The arguments are the mode, the body, and then the body's inputs. The mode
/// is (enabled) for gradients and (device, dtype, enabled, cache) for autocast.
LogicalResult GraphImporter::importRegion(const Node &node, Scope &scope) {
  bool isAutocast = node.target == kAutocastRegion;
  size_t enabledAt = isAutocast ? 2 : 0, bodyAt = isAutocast ? 4 : 1;
  ArrayRef<NamedArgument> arguments = node.inputs;
  if (arguments.size() <= bodyAt || !arguments[bodyAt].argument.graph ||
      arguments[enabledAt].argument.kind != Given::Bool)
    return refuse(node, "it lacks a mode or a body");
  const Graph &body = *arguments[bodyAt].argument.graph;
  ArrayRef<NamedArgument> operands = arguments.drop_front(bodyAt + 1);
  SmallVector<StringRef> yielded = tensorNames(body.outputs);
  SmallVector<StringRef> results = tensorNames(node.outputs);
  if (operands.size() != body.inputs.size() || yielded.size() != results.size())
    return refuse(node, "its operands or results do not match its body's");

  llvm::SaveAndRestore gradEnabled(context.gradEnabled);
  llvm::SaveAndRestore autocastType(context.autocastType);
  bool enabled = arguments[enabledAt].argument.integer != 0;
  if (!isAutocast) {
    context.gradEnabled = enabled;
  } else if (!enabled) {
    context.autocastType = {};
  } else if (const Argument &dtype = arguments[1].argument;
             dtype.kind == Given::ScalarType) {
    context.autocastType =
        convertScalarType(builder.getContext(), dtype.integer);
    if (!context.autocastType || !isFloatType(context.autocastType))
      return refuse(node, "its dtype is not supported");
  } else if (!context.autocastType) {
    context.autocastType = builder.getBF16Type();
  }

  Scope inner;
  for (auto [input, operand] : llvm::zip(body.inputs, operands))
    for (auto [name, outer] : llvm::zip(input.names, operand.argument.names))
      if (!outer.empty())
        inner[name] = scope.lookup(outer);
  importNodes(body, inner);
  for (auto [result, name] : llvm::zip(results, yielded)) {
    if (!inner.contains(name))
      return refuse(node, "its body does not define '" + name + "'");
    scope[result] = inner.lookup(name);
  }
  return success();
}

} // namespace quipc::importer
