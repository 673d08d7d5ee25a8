//===- Archive.cpp - The graphs and manifest in a .pt2 file ---------------===//

#include "Archive.h"

#include "quipc/Support/Manifest.h"
#include "llvm/Support/FileSystem.h"

#include <minizip/unzip.h>

using llvm::Error;
using llvm::Expected;
using llvm::StringLiteral;
using llvm::StringRef;
using llvm::json::ObjectMapper;
using llvm::json::Path;
using Json = llvm::json::Value;

namespace quipc::importer {

constexpr int64_t kManifestVersion = 1;
constexpr StringLiteral kManifestPath = "extra/quipc.json";
constexpr StringLiteral kModelPath = "models/model.json";
constexpr StringLiteral kWeightsConfigPath =
    "data/weights/model_weights_config.json";

static bool reject(Path path, StringLiteral reason) {
  path.report(reason);
  return false;
}

static bool fromJSON(const Json &json, TensorEntry &tensor, Path path) {
  ObjectMapper fields(json, path);
  return fields && fields.map("name", tensor.name) &&
         fields.map("trainable", tensor.trainable) &&
         (!tensor.name.empty() || reject(path, "expected a name"));
}

static bool fromJSON(const Json &json, GraphEntry &graph, Path path) {
  ObjectMapper fields(json, path);
  return fields && fields.map("path", graph.path) &&
         fields.map("tensors", graph.tensors);
}

static bool fromJSON(const Json &json, OptimizerGroup &group, Path path) {
  static constexpr StringLiteral kNumbers[] = {
      "lr", "weight_decay", "beta1", "beta2", "eps", "momentum", "dampening"};
  static constexpr StringLiteral kFlags[] = {"nesterov", "amsgrad", "maximize",
                                             "decoupled_weight_decay"};
  ObjectMapper fields(json, path);
  if (!fields || !fields.map("parameters", group.parameters))
    return false;
  for (const auto &[key, value] : *json.getAsObject()) {
    StringRef name = key;
    if (llvm::is_contained(kNumbers, name)) {
      if (!fromJSON(value, group.numbers[name.str()], path.field(name)))
        return false;
    } else if (llvm::is_contained(kFlags, name)) {
      if (!fromJSON(value, group.flags[name.str()], path.field(name)))
        return false;
    } else if (name != "parameters") {
      return reject(path.field(name), "unknown optimizer option");
    }
  }
  return true;
}

static bool fromJSON(const Json &json, OptimizerEntry &optimizer, Path path) {
  ObjectMapper fields(json, path);
  if (!fields || !fields.map("kind", optimizer.kind) ||
      !fields.map("groups", optimizer.groups))
    return false;
  return llvm::is_contained({"sgd", "adam", "adamw"}, optimizer.kind) ||
         reject(path.field("kind"), "expected sgd, adam or adamw");
}

static bool fromJSON(const Json &json, Archive &archive, Path path) {
  int64_t version = 0;
  ObjectMapper fields(json, path);
  if (!fields || !fields.map("version", version))
    return false;
  if (version != kManifestVersion)
    return reject(path.field("version"),
                  "another release of quipc wrote this: expected 1");
  if (!fields.map("precision", archive.precision) ||
      !fields.map("micro_batches", archive.microBatches) ||
      !fields.map("inputs", archive.inputs) ||
      !fields.mapOptional("module_prefix", archive.modulePrefix) ||
      !fields.map("graphs", archive.graphs) ||
      !fields.map("optimizer", archive.optimizer))
    return false;
  if (archive.precision != "fp32" && archive.precision != "bf16")
    return reject(path.field("precision"), "expected fp32 or bf16");
  if (archive.microBatches < 1)
    return reject(path.field("micro_batches"), "expected a positive number");
  size_t known = 1 + archive.graphs.count(kEvalFunction.str());
  if (!archive.graphs.count(kTrainFunction.str()) ||
      archive.graphs.size() != known)
    return reject(path.field("graphs"), "expected train, and optionally eval");
  return true;
}

namespace {

/// Where a plain archive keeps a parameter or buffer.
struct Payload {
  std::string file;
  std::optional<TensorRecord> record;
};

bool fromJSON(const Json &json, Payload &payload, Path path) {
  ObjectMapper fields(json, path);
  return fields && fields.map("path_name", payload.file) &&
         fields.map("tensor_meta", payload.record);
}

struct WeightsConfig {
  std::map<std::string, Payload> payloads;
};

bool fromJSON(const Json &json, WeightsConfig &config, Path path) {
  ObjectMapper fields(json, path);
  return fields && fields.map("config", config.payloads);
}

/// A zip file that keeps everything in one root folder.
class ZipFolder {
public:
  static Expected<ZipFolder> open(StringRef path) {
    if (std::error_code error =
            llvm::sys::fs::access(path, llvm::sys::fs::AccessMode::Exist))
      return llvm::errorCodeToError(error);
    ZipFolder folder;
    folder.zip.reset(unzOpen64(path.str().c_str()));
    char first[4096] = {};
    if (!folder.zip || unzGetCurrentFileInfo64(folder.zip.get(), nullptr, first,
                                               sizeof(first) - 1, nullptr, 0,
                                               nullptr, 0) != UNZ_OK)
      return llvm::createStringError(
          "not a zip file, as quipc.export and torch.export.save write");
    folder.root = StringRef(first).split('/').first.str() + "/";
    return folder;
  }

  /// Also makes `name` the zip's current file.
  bool contains(StringRef name) {
    return unzLocateFile(zip.get(), (root + name.str()).c_str(),
                         /*iCaseSensitivity=*/1) == UNZ_OK;
  }

  template <typename T>
  Error parse(StringRef name, T &result) {
    Expected<std::string> text = read(name);
    if (!text)
      return text.takeError();
    Expected<Json> json = llvm::json::parse(*text);
    if (!json)
      return llvm::createStringError(
          name + " is not JSON: " + llvm::toString(json.takeError()));
    Path::Root errors(name);
    return fromJSON(*json, result, errors) ? Error::success()
                                           : errors.getError();
  }

private:
  Expected<std::string> read(StringRef name) {
    if (!contains(name))
      return llvm::createStringError("the archive has no " + name);
    std::string text;
    int status = unzOpenCurrentFile(zip.get());
    if (status == UNZ_OK) {
      char block[1 << 16];
      while ((status = unzReadCurrentFile(zip.get(), block, sizeof(block))) > 0)
        text.append(block, status);
    }
    // Closing compares the checksum.
    if (status != UNZ_OK || unzCloseCurrentFile(zip.get()) != UNZ_OK)
      return llvm::createStringError(name + " is damaged");
    return text;
  }

  std::unique_ptr<void, decltype(&unzClose)> zip{nullptr, unzClose};
  std::string root;
};

} // namespace

/// One past the last element that `layout` reaches.
static int64_t endOf(const StridedLayout &layout) {
  int64_t end = layout.offset + 1;
  for (auto [size, stride] : llvm::zip(layout.shape, layout.strides))
    end += (size - 1) * stride;
  return end;
}

/// Gives tensors that are the same view of one file the same name.
static Error tieTensors(const WeightsConfig &config, GraphEntry &graph) {
  using Named = std::pair<std::string, const TensorRecord *>;
  std::map<std::string, std::vector<Named>> files;
  for (const InputSpec &spec : graph.program.inputs) {
    auto found = config.payloads.find(spec.name);
    if (found == config.payloads.end() || !graph.tensors.count(spec.name))
      continue;
    const auto &[file, record] = found->second;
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
  GraphEntry &graph = archive.graphs[kTrainFunction.str()];
  if (Error error = folder.parse(kModelPath, graph.program))
    return error;
  const auto &records = graph.program.graph.tensors;
  for (const InputSpec &spec : graph.program.inputs) {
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
  WeightsConfig config;
  if (Error error = folder.parse(kWeightsConfigPath, config))
    return error;
  return tieTensors(config, graph);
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
  for (auto &[name, graph] : archive.graphs)
    if (Error error = folder->parse(graph.path, graph.program))
      return std::move(error);
  return archive;
}

} // namespace quipc::importer
