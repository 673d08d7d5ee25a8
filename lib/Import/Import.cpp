//===- Import.cpp - Builds a module's states and functions ----------------===//

#include "quipc/Import/Import.h"

#include "Archive.h"
#include "ChannelsLast.h"
#include "GraphImporter.h"
#include "Rules.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/IR/Threading.h"
#include "quipc/Optimizers/TracedRule.h"
#include "quipc/Support/Names.h"
#include "llvm/ADT/StringSet.h"
#include "llvm/Support/FormatVariadic.h"

#include <numeric>

using namespace quipc;
using namespace quipc::importer;

namespace {

/// A graph's input, and the state behind it.
struct Placeholder {
  const InputSpec *spec;
  const TensorRecord *record;
  /// Null if the tensor has no elements, or after an error.
  StateOp state;
};

/// Changes nothing outside its function, so that several can run side by side.
class FunctionImporter {
public:
  FunctionImporter(const Archive &archive, mlir::func::FuncOp function,
                   Precision precision, ArrayRef<StateOp> results,
                   ArrayRef<StateOp> tensorResults, Problems &problems)
      : archive(archive), function(function), precision(precision),
        results(results), tensorResults(tensorResults), problems(problems),
        builder(function.getContext()), unknown(builder.getUnknownLoc()) {}

  void run(const Graph &graph, ArrayRef<Placeholder> placeholders);

private:
  void writeResults(const Graph &graph, const Scope &scope, Memory &memory);
  void writeResult(StateOp state, const Argument &output, const Scope &scope,
                   Memory &memory);
  void refuse(const Twine &reason) { problems.add(unknown, reason); }

  const Archive &archive;
  mlir::func::FuncOp function;
  Precision precision;
  ArrayRef<StateOp> results, tensorResults;
  Problems &problems;
  mlir::OpBuilder builder;
  mlir::Location unknown;
};

class ModuleImporter {
public:
  ModuleImporter(const Archive &archive, mlir::ModuleOp module,
                 Precision precision)
      : archive(archive), module(module), precision(precision), symbols(module),
        builder(module.getContext()), unknown(builder.getUnknownLoc()) {}

  LogicalResult run();

private:
  std::vector<Placeholder> declareStates(const GraphEntry &graph);
  SmallVector<StateOp> declareTensorResults(const GraphEntry &graph);
  StateOp declare(StateOp &state, Role role, StringRef label,
                  const TensorRecord &record);
  StateOp declareInput(const GraphEntry &graph, size_t position,
                       const TensorRecord &record);
  void importFunctions(ArrayRef<mlir::func::FuncOp> functions,
                       ArrayRef<std::vector<Placeholder>> placeholders);
  OptimizerAttr importOptimizer(const OptimizerEntry &optimizer);
  void refuse(const Twine &reason) { problems.add(unknown, reason); }

  const Archive &archive;
  mlir::ModuleOp module;
  Precision precision;
  mlir::SymbolTable symbols;
  mlir::OpBuilder builder;
  mlir::Location unknown;
  Problems problems;
  /// By canonical name. Null for a tensor with no elements.
  llvm::StringMap<StateOp> tensors;
  /// By variant.
  llvm::StringMap<SmallVector<StateOp>> inputs;
  llvm::StringMap<ArrayRef<int64_t>> unsplitRows;
  /// The loss, and then the metrics.
  SmallVector<StateOp> results;
  /// For each graph, those of its outputs that follow.
  std::vector<SmallVector<StateOp>> tensorResults;
};

} // namespace

/// Creates `state`, or checks that it agrees with this further use.
StateOp ModuleImporter::declare(StateOp &state, Role role, StringRef label,
                                const TensorRecord &record) {
  auto reject = [&](const Twine &reason) {
    refuse("'" + label + "' " + reason);
    return StateOp();
  };
  Type element = convertScalarType(builder.getContext(), record.scalarType);
  if (record.isDynamic)
    return reject("has a dynamic shape; export without dynamic_shapes");
  if (!element || !record.isStrided)
    return reject("has a dtype or layout that is not supported");
  if (role == Role::Parameter && !isFloatType(element))
    return reject("is trainable, but does not hold floats");
  if (record.isEmpty())
    return role == Role::Input ? reject("has no elements") : StateOp();

  auto type = mlir::RankedTensorType::get(record.layout.shape, element);
  if (!state)
    state = createState(symbols, unknown, role, label, type);
  if (state.getType() != type || state.getRole() != role)
    return reject("names tensors that differ in type or in being trainable");
  return state;
}

/// The training and the evaluation graph of a variant share their inputs.
StateOp ModuleImporter::declareInput(const GraphEntry &graph, size_t position,
                                     const TensorRecord &record) {
  SmallVector<StateOp> &states = inputs[graph.variant];
  states.resize(archive.inputs.size());
  bool isNew = !states[position];
  bool isLast = !graph.continues.empty();
  StateOp state = declare(
      states[position], Role::Input,
      archive.inputs[position] + (isLast ? " (last micro-batch)" : ""), record);
  if (!state)
    return {};
  if (isNew && !graph.variant.empty())
    state.setVariant(isLast ? graph.continues : graph.variant);
  if (llvm::is_contained(archive.sharedInputs, archive.inputs[position])) {
    state.setShared(true);
    return state;
  }
  if (isNew && graph.microBatches != 1)
    state.setCopies(graph.microBatches);
  ArrayRef<int64_t> rows = graph.unsplitRows, shape = record.layout.shape;
  if (state.getCopies() != graph.microBatches ||
      !llvm::equal(rows,
                   unsplitRows.try_emplace(graph.variant, rows).first->second))
    refuse("the graphs of the variant '" + graph.variant +
           "' differ in micro_batches");
  else if (!rows.empty() &&
           (shape.empty() ||
            shape.front() % (rows[0] / std::gcd(rows[0], rows[1]) *
                             archive.ranks.value_or(1)) !=
                0))
    refuse("'" + archive.inputs[position] + "' cannot be split by rows");
  return state;
}

std::vector<Placeholder>
ModuleImporter::declareStates(const GraphEntry &graph) {
  std::vector<Placeholder> placeholders;
  const auto &records = graph.program->graph.tensors;
  size_t inputCount = 0;
  for (const InputSpec &spec : graph.program->inputs) {
    if (spec.kind == InputSpec::Kind::Literal)
      continue;
    auto found = records.find(spec.placeholder);
    const TensorRecord *record =
        found == records.end() ? nullptr : &found->second;
    bool isInput = spec.kind == InputSpec::Kind::UserTensor;
    size_t position = isInput ? inputCount++ : 0;
    StateOp state;
    if (!record) {
      refuse("the graph records no type for '" + spec.name + "'");
    } else if (isInput) {
      if (position < archive.inputs.size())
        state = declareInput(graph, position, *record);
    } else if (auto entry = graph.tensors.find(spec.name);
               entry != graph.tensors.end()) {
      const auto &[name, trainable, outside, staysWhole] = entry->second;
      state = declare(tensors[name], trainable ? Role::Parameter : Role::Frozen,
                      name, *record);
      if (state && trainable && outside)
        state.setOutside(true);
      if (state && staysWhole)
        state.setStaysWhole(true);
    } else if (!record->isEmpty()) {
      refuse("the manifest does not list the tensor '" + spec.name + "'");
    }
    placeholders.push_back({&spec, record, state});
  }
  if (inputCount != archive.inputs.size())
    refuse("the manifest names " + Twine(archive.inputs.size()) +
           " inputs, but a graph has " + Twine(inputCount));
  return placeholders;
}

/// They are internal states, whose slot names the graph.
SmallVector<StateOp>
ModuleImporter::declareTensorResults(const GraphEntry &graph) {
  const Graph &body = graph.program->graph;
  if (graph.results.empty() || graph.results.size() > body.outputs.size())
    return {};
  if (graph.microBatches > 1 || !graph.unsplitRows.empty() ||
      !graph.continues.empty())
    refuse("a loss that returns tensors cannot be split into micro-batches, "
           "nor across ranks with accumulate=\"mean\"");
  SmallVector<StateOp> states;
  for (auto [name, output] :
       llvm::zip(graph.results,
                 ArrayRef(body.outputs).take_back(graph.results.size()))) {
    auto record = output.kind == Argument::Kind::Tensor
                      ? body.tensors.find(output.names.front())
                      : body.tensors.end();
    StateOp &state = states.emplace_back();
    if (record == body.tensors.end() || record->second.isEmpty())
      refuse("the result '" + name + "' must be a tensor with elements");
    else if (declare(state, Role::Internal, name, record->second))
      state.setSlot(graph.name);
  }
  return states;
}

static std::string describeExpected(StateOp result) {
  if (result.getRole() == Role::Internal)
    return ("the result '" + result.getDisplayName() +
            "' must have its recorded type, but ")
        .str();
  if (result.getRole() == Role::Loss)
    return "the loss must be a tensor of one float, but ";
  return ("the metric '" + result.getDisplayName() +
          "' must be a tensor of one number, but ")
      .str();
}

void FunctionImporter::writeResult(StateOp state, const Argument &output,
                                   const Scope &scope, Memory &memory) {
  if (output.kind != Argument::Kind::Tensor ||
      !scope.contains(output.names.front()))
    return refuse(describeExpected(state) + "the graph's output is no tensor");
  Tensor *tensor = scope.lookup(output.names.front());
  if (!tensor && problems.empty())
    return refuse(describeExpected(state) + "the graph's output has no value");
  if (!tensor)
    return;
  bool isLoss = state.getRole() == Role::Loss;
  mlir::RankedTensorType type = state.getType();
  if ((isLoss && !isFloatType(tensor->element)) ||
      countElements(tensor->shape) != type.getNumElements())
    return refuse(describeExpected(state) + "it is " +
                  describe(tensor->element) + describe(tensor->shape));
  TensorBuilder b(builder, unknown);
  Value value = memory.read(b, tensor);
  b.location = value.getLoc();
  b.write(state,
          b.convert(b.reshape(value, type.getShape()), type.getElementType()));
}

void FunctionImporter::writeResults(const Graph &graph, const Scope &scope,
                                    Memory &memory) {
  if (graph.outputs.size() != results.size() + tensorResults.size()) {
    std::string expected =
        archive.metrics.empty()
            ? describeExpected(results.front())
            : llvm::formatv("the manifest names the loss and {0} metrics, but ",
                            archive.metrics.size());
    return refuse(expected + "the graph has " + Twine(graph.outputs.size()) +
                  " outputs");
  }
  ArrayRef<Argument> outputs = graph.outputs;
  for (auto [state, output] :
       llvm::zip_equal(tensorResults, outputs.drop_front(results.size())))
    if (state)
      writeResult(state, output, scope, memory);
  for (auto [state, output] : llvm::reverse(
           llvm::zip_equal(results, outputs.take_front(results.size()))))
    writeResult(state, output, scope, memory);
}

void FunctionImporter::run(const Graph &graph,
                           ArrayRef<Placeholder> placeholders) {
  mlir::Block &block = *function.addEntryBlock();
  builder.setInsertionPointToEnd(&block);
  Context context(block);
  if (precision == Precision::Bf16 || precision == Precision::Fp8)
    context.autocastType = builder.getBF16Type();
  else if (precision == Precision::Fp16)
    context.autocastType = builder.getF16Type();

  Scope scope;
  llvm::DenseMap<mlir::Operation *, Tensor *> tied;
  for (auto [spec, record, state] : placeholders) {
    Tensor *tensor = nullptr;
    if (state) {
      Tensor *&shared = tied[state];
      if (!shared) {
        shared = context.memory.bind(state,
                                     spec->kind == InputSpec::Kind::Parameter ||
                                         state.getRole() == Role::Parameter);
        shared->layout = record->layout;
      }
      tensor = shared;
    } else if (record && record->isEmpty()) {
      if (Type element =
              convertScalarType(builder.getContext(), record->scalarType))
        tensor = context.memory.allocateEmpty(record->layout.shape, element);
      else
        refuse("'" + spec->name +
               "' has a dtype or layout that is not supported");
    }
    scope[spec->placeholder] = tensor;
  }

  GraphImporter(context, builder, archive.modulePrefix, problems)
      .importNodes(graph, scope);
  TensorBuilder b(builder, unknown);
  context.memory.writeBuffers(b);
  writeResults(graph, scope, context.memory);
  mlir::func::ReturnOp::create(builder, unknown);
  if (problems.empty())
    keepChannelsLast(block, context.channelsLast);
}

void ModuleImporter::importFunctions(
    ArrayRef<mlir::func::FuncOp> functions,
    ArrayRef<std::vector<Placeholder>> placeholders) {
  std::vector<Problems> found(functions.size(), problems);
  mlir::parallelFor(
      module.getContext(), 0, functions.size(), [&](size_t number) {
        FunctionImporter(archive, functions[number], precision, results,
                         tensorResults[number], found[number])
            .run(archive.graphs[number].program->graph, placeholders[number]);
      });
  for (auto [function, own] : llvm::zip_equal(functions, found)) {
    problems.add(own);
    function->moveBefore(module.getBody(), module.getBody()->end());
    for (WriteOp write : function->getRegion(0).getOps<WriteOp>())
      if (auto state = symbols.lookup<StateOp>(write.getState());
          !llvm::is_contained(results, state) && !state.getSlot())
        state.setRole(Role::Buffer);
  }
}

OptimizerAttr ModuleImporter::importOptimizer(const OptimizerEntry &optimizer) {
  llvm::StringSet<> seen;
  SmallVector<GroupAttr> groups;
  RuleImporter ruleImporter(optimizer, symbols, problems);
  for (const OptimizerGroup &group : optimizer.groups) {
    SmallVector<mlir::FlatSymbolRefAttr> parameters;
    mlir::NamedAttrList fields, rules;
    for (auto [position, name] : llvm::enumerate(group.parameters)) {
      if (!tensors.contains(name))
        refuse("the optimizer holds '" + name + "', which no graph has");
      if (!seen.insert(name).second)
        refuse("the optimizer holds '" + name + "' twice");
      // PyTorch's optimizers pass over frozen tensors too.
      StateOp state = tensors.lookup(name);
      if (!state || state.getRole() != Role::Parameter)
        continue;
      parameters.push_back(mlir::FlatSymbolRefAttr::get(state));
      if (group.kind == kTracedKind)
        rules.set(name, ruleImporter.get(group.rules[position], group, state));
    }
    for (const auto &[name, number] : group.numbers)
      fields.set(name, builder.getF64FloatAttr(number));
    for (const auto &[name, flag] : group.flags)
      fields.set(name, builder.getBoolAttr(flag));
    if (group.kind == kTracedKind)
      fields.assign({builder.getNamedAttr(kNumbersOption,
                                          builder.getDictionaryAttr(fields)),
                     builder.getNamedAttr(kRulesOption,
                                          builder.getDictionaryAttr(rules))});
    if (!group.kind.empty())
      fields.set(kKindOption, builder.getStringAttr(group.kind));
    groups.push_back(GroupAttr::get(builder.getContext(), parameters,
                                    builder.getDictionaryAttr(fields)));
  }
  return OptimizerAttr::get(builder.getContext(), optimizer.kind, groups);
}

LogicalResult ModuleImporter::run() {
  kMicroBatches.set(module, archive.microBatches);
  kPrecision.set(module, PrecisionAttr::get(builder.getContext(), precision));

  // The functions take their symbols first: a tensor may be called "train".
  SmallVector<mlir::func::FuncOp> functions;
  for (const GraphEntry &graph : archive.graphs) {
    auto function = mlir::func::FuncOp::create(unknown, graph.name,
                                               builder.getFunctionType({}, {}));
    kPerMicroBatch.set(function);
    if (!graph.variant.empty())
      kMicroBatches.set(function, graph.microBatches);
    if (!graph.unsplitRows.empty())
      kUnsplitRows.set(function,
                       RowsAttr::get(builder.getContext(), graph.unsplitRows[0],
                                     graph.unsplitRows[1]));
    symbols.insert(function);
    functions.push_back(function);
  }

  for (auto [function, graph] : llvm::zip(functions, archive.graphs)) {
    if (graph.continues.empty())
      continue;
    StringRef kind = StringRef(graph.name).split(kVariantSeparator).first;
    kContinues.set(function);
    kContinuedBy.set(symbols.lookup<mlir::func::FuncOp>(
                         kind.str() + kVariantSeparator + graph.continues),
                     mlir::SymbolRefAttr::get(function));
  }

  std::vector<std::vector<Placeholder>> placeholders;
  placeholders.reserve(archive.graphs.size());
  for (const GraphEntry &graph : archive.graphs)
    placeholders.push_back(declareStates(graph));
  auto scalar = mlir::RankedTensorType::get({}, builder.getF64Type());
  results.push_back(createState(symbols, unknown, Role::Loss, "loss", scalar));
  for (const std::string &name : archive.metrics)
    results.push_back(
        createState(symbols, unknown, Role::Metric, name, scalar));
  for (const GraphEntry &graph : archive.graphs)
    tensorResults.push_back(declareTensorResults(graph));

  importFunctions(functions, placeholders);
  if (archive.optimizer)
    kOptimizer.set(module, importOptimizer(*archive.optimizer));
  problems.emit();
  return success(problems.empty());
}

/// Leaves the archive the graphs that the options need, or says why it lacks
/// them.
static std::string chooseGraphs(Archive &archive,
                                const ImportOptions &options) {
  auto isUnsplit = [](const GraphEntry &graph) {
    return !graph.unsplitRows.empty();
  };
  if (options.accumulation != Accumulation::Mean)
    return llvm::any_of(archive.graphs, isUnsplit)
               ? "holds no graph of a micro-batch"
               : "";
  if (!archive.unsplitGraphs.empty())
    archive.graphs = std::move(archive.unsplitGraphs);
  if (llvm::any_of(archive.graphs, [](const GraphEntry &graph) {
        return !graph.continues.empty();
      }))
    return "holds the graph of a short micro-batch, which is not for "
           "--accumulate=mean";
  if (archive.ranks.value_or(options.ranks) != options.ranks)
    return llvm::formatv(
        "was exported for ranks={0}, and a loss may depend on the size of the "
        "ranks' joined batch. Export it with ranks={1}, or pass "
        "--accumulate=average to average the ranks' own losses, as DDP does",
        *archive.ranks, options.ranks);
  return "";
}

mlir::OwningOpRef<mlir::ModuleOp>
quipc::importArchive(mlir::MLIRContext &context, StringRef path,
                     const ImportOptions &options) {
  context.loadDialect<QuipDialect, mlir::func::FuncDialect>();
  mlir::Location unknown = mlir::UnknownLoc::get(&context);
  llvm::Expected<Archive> archive = readArchive(path);
  if (!archive) {
    mlir::emitError(unknown) << "cannot read " << path << ": "
                             << llvm::toString(archive.takeError());
    return {};
  }

  Precision precision = options.precision.value_or(options.defaultPrecision);
  if (archive->isPlain && !options.allowsPlain) {
    mlir::emitError(unknown)
        << path
        << " is a plain torch.export archive. torch.export drops the backward "
           "of a custom autograd.Function and tensor hooks, and turns "
           "reentrant checkpointing into no_grad, all without a trace. Export "
           "it with quipc.export, or pass --allow-plain-export if the model "
           "has none of these";
    return {};
  }
  if (std::string lack = chooseGraphs(*archive, options); !lack.empty()) {
    mlir::emitError(unknown) << path << " " << lack;
    return {};
  }
  if (!archive->isPlain) {
    precision = *symbolizePrecision(archive->precision);
    if (options.precision && options.precision != precision) {
      mlir::emitError(unknown)
          << path << " was exported for " << stringifyPrecision(precision)
          << "; export it again for " << stringifyPrecision(*options.precision);
      return {};
    }
  }

  mlir::OwningOpRef<mlir::ModuleOp> module = mlir::ModuleOp::create(unknown);
  if (failed(ModuleImporter(*archive, *module, precision).run()))
    return {};
  // Freeing a graph takes a good part of the time that importing it does.
  mlir::parallelForEach(&context, archive->graphs,
                        [](GraphEntry &graph) { graph.program.reset(); });
  if (options.accumulation != Accumulation::Mean)
    kAccumulate.set(*module,
                    AccumulationAttr::get(&context, options.accumulation));
  return module;
}

void quipc::printImportedOps(llvm::raw_ostream &out) {
  OpTable::get().print(out);
}
