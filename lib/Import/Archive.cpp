//===- Archive.cpp - The graphs and manifest in a .pt2 file ---------------===//

#include "Archive.h"
#include "quipc/Optimizers/TracedRule.h"

#include "ProgramPieces.h"
#include "Zip.h"
#include "quipc/Support/Names.h"
#include "llvm/ADT/MapVector.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/Parallel.h"

#include <set>

using llvm::Error;
using llvm::Expected;
using llvm::StringLiteral;
using llvm::StringRef;
using llvm::json::ObjectMapper;
using llvm::json::Path;
using Json = llvm::json::Value;

namespace quipc::importer {

/// Version 2 only adds fields, which a reader of version 1 would ignore.
constexpr int64_t kManifestVersion = 2;
constexpr StringLiteral kManifestPath = "extra/quipc.json";
constexpr StringLiteral kModelPath = "models/model.json";

static bool reject(Path path, StringLiteral reason) {
  path.report(reason);
  return false;
}

static bool fromJSON(const Json &json, TensorEntry &tensor, Path path) {
  ObjectMapper fields(json, path);
  return fields && fields.map("name", tensor.name) &&
         fields.map("trainable", tensor.trainable) &&
         fields.mapOptional("outside", tensor.outside) &&
         fields.mapOptional("stays_whole", tensor.staysWhole) &&
         (!tensor.name.empty() || reject(path, "expected a name"));
}

static bool checkMicroBatches(int64_t count, Path path) {
  return (count >= 1 && count <= kMaxMicroBatches) ||
         reject(path.field("micro_batches"),
                "expected a positive number, up to the limit of 65,536");
}

static bool areDistinctNames(const std::vector<std::string> &names) {
  std::set<std::string> distinct(names.begin(), names.end());
  return distinct.size() == names.size() && !distinct.contains("");
}

static bool fromJSON(const Json &json, GraphEntry &graph, Path path) {
  std::optional<int64_t> microBatches;
  ObjectMapper fields(json, path);
  if (!fields || !fields.map("path", graph.path) ||
      !fields.map("tensors", graph.tensors) ||
      !fields.map("micro_batches", microBatches) ||
      !fields.mapOptional("continues", graph.continues) ||
      !fields.mapOptional("unsplit_rows", graph.unsplitRows) ||
      !fields.mapOptional("results", graph.results))
    return false;
  if (!areDistinctNames(graph.results))
    return reject(path.field("results"), "expected distinct names");
  graph.microBatches = microBatches.value_or(0);
  return !microBatches || checkMicroBatches(*microBatches, path);
}

static bool isGraphName(StringRef name) {
  auto [kind, variant] = name.split(kVariantSeparator);
  auto isWordCharacter = [](char c) { return llvm::isAlnum(c) || c == '_'; };
  return (kind == kTrainFunction || kind == kEvalFunction) &&
         (kind == name ||
          (!variant.empty() && llvm::all_of(variant, isWordCharacter)));
}

/// The micro-batches must hold the rows, and none may be empty.
static bool checkUnsplitRows(const GraphEntry &graph, const Archive &archive,
                             Path path) {
  llvm::ArrayRef<int64_t> rows = graph.unsplitRows;
  return rows.empty() ||
         (archive.ranks && rows.size() == 2 && rows[1] > 0 &&
          rows[1] <= rows[0] && countElements({rows[0], *archive.ranks}) &&
          llvm::divideCeilSigned(rows[0], rows[1]) == graph.microBatches) ||
         reject(path, "unsplit_rows does not fit micro_batches and ranks");
}

static bool checkContinuations(const std::map<std::string, GraphEntry> &graphs,
                               Path path) {
  std::set<std::string> continued;
  for (const auto &[name, graph] : graphs) {
    std::string first = name.substr(0, name.find(kVariantSeparator)) +
                        kVariantSeparator + graph.continues;
    if (!graph.continues.empty() &&
        (!StringRef(name).contains(kVariantSeparator) ||
         !graphs.contains(first) || !graphs.at(first).continues.empty() ||
         !continued.insert(first).second))
      return reject(path, "a variant must continue another, and do so alone");
  }
  return true;
}

static bool adoptGraphs(std::map<std::string, GraphEntry> &graphs,
                        const Archive &archive,
                        std::vector<GraphEntry> &adopted, Path path) {
  if (!graphs.contains(kTrainFunction.str()) ||
      !llvm::all_of(llvm::make_first_range(graphs), isGraphName))
    return reject(
        path, "expected train, and optionally eval, train:NAME and eval:NAME");
  if (graphs.size() > kMaxGraphs)
    return reject(path, "more graphs than the limit of 512");
  if (!checkContinuations(graphs, path))
    return false;
  for (auto &[name, graph] : graphs) {
    graph.name = name;
    graph.variant = StringRef(name).split(kVariantSeparator).second;
    if (graph.microBatches == 0)
      graph.microBatches = archive.microBatches;
    if (graph.variant.empty() && graph.microBatches != archive.microBatches)
      return reject(path, "only a variant may have other micro_batches");
    if (!checkUnsplitRows(graph, archive, path))
      return false;
    adopted.push_back(std::move(graph));
  }
  llvm::sort(adopted, [](const GraphEntry &lhs, const GraphEntry &rhs) {
    // "train" sorts after "eval".
    return std::tie(lhs.variant, rhs.name) < std::tie(rhs.variant, lhs.name);
  });
  return true;
}

static bool fromJSON(const Json &json, RuleEntry &rule, Path path) {
  ObjectMapper fields(json, path);
  return fields && fields.map("graph", rule.graph) &&
         fields.map("slots", rule.slots) &&
         fields.map("numbers", rule.numbers) &&
         ((areDistinctNames(rule.slots) && areDistinctNames(rule.numbers)) ||
          reject(path, "expected distinct names"));
}

static bool parseTracedGroup(ObjectMapper &fields, OptimizerGroup &group,
                             Path path) {
  if (!fields.map("rules", group.rules) ||
      !fields.map("numbers", group.numbers))
    return false;
  if (group.numbers.contains("") || group.numbers.contains(kMaxGradNorm.str()))
    return reject(path.field("numbers"), "a name is empty or reserved");
  return group.rules.size() == group.parameters.size() ||
         reject(path.field("rules"), "expected one for each parameter");
}

static bool fromJSON(const Json &json, OptimizerGroup &group, Path path) {
  ObjectMapper fields(json, path);
  if (!fields || !fields.map("parameters", group.parameters) ||
      !fields.mapOptional("kind", group.kind))
    return false;
  if (group.kind == kTracedKind)
    return parseTracedGroup(fields, group, path);
  if (!group.kind.empty() && !findOptimizer(group.kind))
    return reject(path.field("kind"), "unknown optimizer");
  for (const auto &[key, value] : *json.getAsObject()) {
    StringRef name = key;
    if (isHyperparameter(name)) {
      if (!fromJSON(value, group.numbers[name.str()], path.field(name)))
        return false;
    } else if (isSwitch(name)) {
      if (!fromJSON(value, group.flags[name.str()], path.field(name)))
        return false;
    } else if (name != "parameters" && name != "kind") {
      return reject(path.field(name), "unknown optimizer option");
    }
  }
  return true;
}

static bool fromJSON(const Json &json, OptimizerEntry &optimizer, Path path) {
  ObjectMapper fields(json, path);
  if (!fields || !fields.map("kind", optimizer.kind) ||
      !fields.map("groups", optimizer.groups) ||
      !fields.mapOptional("rules", optimizer.rules))
    return false;
  for (const OptimizerGroup &group : optimizer.groups)
    for (const std::string &rule : group.rules)
      if (!optimizer.rules.contains(rule))
        return reject(path.field("rules"), "a group names one that is missing");
  auto hasKind = [](const OptimizerGroup &group) {
    return !group.kind.empty();
  };
  return findOptimizer(optimizer.kind) ||
         (optimizer.kind == kTracedKind &&
          llvm::all_of(optimizer.groups, hasKind)) ||
         reject(path.field("kind"), "unknown optimizer");
}

static bool fromJSON(const Json &json, Archive &archive, Path path) {
  int64_t version = 0;
  std::map<std::string, GraphEntry> graphs, unsplitGraphs;
  ObjectMapper fields(json, path);
  if (!fields || !fields.map("version", version))
    return false;
  if (version < 1 || version > kManifestVersion)
    return reject(path.field("version"),
                  "another release of quipc wrote this: expected 1 or 2");
  if (!fields.map("precision", archive.precision) ||
      !fields.map("micro_batches", archive.microBatches) ||
      !fields.map("inputs", archive.inputs) ||
      !fields.mapOptional("module_prefix", archive.modulePrefix) ||
      !fields.mapOptional("metrics", archive.metrics) ||
      !fields.mapOptional("shared_inputs", archive.sharedInputs) ||
      !fields.map("ranks", archive.ranks) || !fields.map("graphs", graphs) ||
      !fields.mapOptional("unsplit_graphs", unsplitGraphs) ||
      !fields.map("optimizer", archive.optimizer))
    return false;
  if (!quip::symbolizePrecision(archive.precision))
    return reject(path.field("precision"), "expected fp32, bf16, fp16 or fp8");
  if (!areDistinctNames(archive.inputs))
    return reject(path.field("inputs"), "expected distinct names");
  if (!areDistinctNames(archive.metrics))
    return reject(path.field("metrics"), "expected distinct names");
  if (archive.ranks.value_or(1) < 1)
    return reject(path.field("ranks"), "expected a positive number");
  return checkMicroBatches(archive.microBatches, path) &&
         adoptGraphs(graphs, archive, archive.graphs, path.field("graphs")) &&
         (unsplitGraphs.empty() ||
          adoptGraphs(unsplitGraphs, archive, archive.unsplitGraphs,
                      path.field("unsplit_graphs")));
}

static bool fromJSON(const Json &json, Payload &payload, Path path) {
  ObjectMapper fields(json, path);
  return fields && fields.map("path_name", payload.file) &&
         fields.mapOptional("use_pickle", payload.isPickled) &&
         fields.map("tensor_meta", payload.record);
}

namespace {
struct PayloadConfig {
  Payloads payloads;
};

bool fromJSON(const Json &json, PayloadConfig &config, Path path) {
  ObjectMapper fields(json, path);
  return fields && fields.map("config", config.payloads);
}
} // namespace

Expected<Payloads> readPayloads(ZipFolder &folder) {
  Payloads all;
  for (StringRef kind : {"weights", "constants"}) {
    std::string prefix = ("data/" + kind + "/").str();
    std::string path = (prefix + "model_" + kind + "_config.json").str();
    if (kind == "constants" && !folder.contains(path))
      continue;
    PayloadConfig config;
    if (Error error = folder.parse(path, config))
      return std::move(error);
    for (Payload &payload : llvm::make_second_range(config.payloads))
      payload.file.insert(0, prefix);
    all.merge(config.payloads);
  }
  return all;
}

/// Gives tensors that are the same view of one file the same name.
static Error tieTensors(const Payloads &payloads, GraphEntry &graph) {
  using Named = std::pair<std::string, const TensorRecord *>;
  std::map<std::string, std::vector<Named>> files;
  for (const InputSpec &spec : graph.program->inputs) {
    auto found = payloads.find(spec.name);
    if (found == payloads.end() || !graph.tensors.count(spec.name))
      continue;
    const auto &[file, isPickled, record] = found->second;
    // Tensors without memory all share one file, tied or not.
    if (!record || record->device == "meta" || record->isEmpty())
      continue;
    for (const auto &[name, earlier] : files[file]) {
      const StridedLayout &lhs = earlier->layout, &rhs = record->layout;
      if (lhs.shape == rhs.shape && lhs.strides == rhs.strides &&
          lhs.offset == rhs.offset) {
        graph.tensors[spec.name].name = name;
        break;
      }
      if (lhs.offset < endOf(rhs) && rhs.offset < endOf(lhs))
        return llvm::createStringError(
            "'" + name + "' and '" + spec.name +
            "' overlap in memory without being the same tensor");
    }
    files[file].emplace_back(spec.name, &*record);
  }
  return Error::success();
}

static Error readPlain(ZipFolder &folder, Archive &archive) {
  archive.isPlain = true;
  GraphEntry &graph = archive.graphs.emplace_back();
  graph.name = kTrainFunction;
  graph.microBatches = 1;
  graph.program = std::make_shared<ExportedProgram>();
  if (Error error = folder.parse(kModelPath, *graph.program))
    return error;
  const auto &records = graph.program->graph.tensors;
  for (const InputSpec &spec : graph.program->inputs) {
    if (spec.kind == InputSpec::Kind::UserTensor) {
      archive.inputs.push_back(spec.name);
    } else if (spec.kind != InputSpec::Kind::Literal) {
      auto record = records.find(spec.placeholder);
      graph.tensors[spec.name] = {spec.name,
                                  spec.kind == InputSpec::Kind::Parameter &&
                                      record != records.end() &&
                                      record->second.requiresGrad};
    }
  }
  Expected<Payloads> payloads = readPayloads(folder);
  return payloads ? tieTensors(*payloads, graph) : payloads.takeError();
}

Expected<Archive> readArchive(StringRef path) {
  Expected<ZipFolder> folder = ZipFolder::open(path);
  if (!folder)
    return folder.takeError();
  Archive archive;
  if (!folder->contains(kManifestPath)) {
    if (Error error = readPlain(*folder, archive))
      return std::move(error);
    return archive;
  }
  if (Error error = folder->parse(kManifestPath, archive))
    return std::move(error);
  llvm::MapVector<StringRef, std::shared_ptr<ExportedProgram>> programs;
  for (GraphEntry &graph :
       llvm::concat<GraphEntry>(archive.graphs, archive.unsplitGraphs)) {
    std::shared_ptr<ExportedProgram> &program = programs[graph.path];
    if (!program)
      program = std::make_shared<ExportedProgram>();
    graph.program = program;
  }
  std::vector<std::string> problems(programs.size());
  llvm::parallelFor(0, programs.size(), [&](size_t number) {
    auto &[inner, program] = programs.begin()[number];
    problems[number] = llvm::toString(folder->parse(inner, *program));
  });
  for (const std::string &problem : problems)
    if (!problem.empty())
      return llvm::createStringError(problem);
  return archive;
}

} // namespace quipc::importer
