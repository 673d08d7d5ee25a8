// The entry points of checkpoint.h, and what a checkpoint holds.

#include "quipc/Runtime/checkpoint.h"

#include "core/Guard.h"
#include "storage/Folder.h"
#include "storage/Manifest.h"

#include <algorithm>
#include <cmath>
#include <cstring>

using namespace quipc;
using namespace quipc::runtime;
using namespace quipc::storage;

namespace {

constexpr size_t maxExtraBytes = 256 << 20;
constexpr const char *hyperparametersName = "hyperparameters";
constexpr const char *lossScaleName = "loss_scale";

/// The optimizer's numbers for each group. The clipping norm is not among them:
/// a trainer that clips must not take the 0 of one that did not.
class Hyperparameters {
public:
  explicit Hyperparameters(quipc_trainer *trainer)
      : trainer(trainer),
        values(quipc_artifact_group_count(quipc_trainer_artifact(trainer)) *
               columns) {
    for (size_t index = 0; index < values.size(); ++index)
      check(quipc_trainer_get_hyperparameter(trainer, index / columns,
                                             columnOf(index), &values[index]));
  }

  /// This object's copy of the numbers.
  Tensor asTensor() {
    auto *copy = reinterpret_cast<char *>(values.data());
    return {{"F64", {static_cast<int64_t>(values.size() / columns), columns}},
            values.size() * sizeof(double),
            [=](uint64_t offset, void *data, size_t bytes) {
              std::memcpy(data, copy + offset, bytes);
            },
            [=](uint64_t offset, const void *data, size_t bytes) {
              std::memcpy(copy + offset, data, bytes);
            }};
  }

  bool hasNaN() const {
    return std::ranges::any_of(values, [](double x) { return std::isnan(x); });
  }

  void apply() const {
    for (size_t index = 0; index < values.size(); ++index)
      check(quipc_trainer_set_hyperparameter(trainer, index / columns,
                                             columnOf(index), values[index]));
  }

private:
  static constexpr int64_t columns = QUIPC_MAX_GRAD_NORM;

  static quipc_hyperparameter columnOf(size_t index) {
    return static_cast<quipc_hyperparameter>(index % columns);
  }

  quipc_trainer *trainer;
  std::vector<double> values;
};

Tensors findWeights(quipc_trainer *trainer) {
  return findTensors(trainer, {QUIPC_ROLE_PARAMETER, QUIPC_ROLE_BUFFER});
}

Tensors findOptimizerState(quipc_trainer *trainer,
                           Hyperparameters &hyperparameters) {
  Tensors tensors = {{hyperparametersName, hyperparameters.asTensor()}};
  for (auto [role, prefix] :
       {std::pair{QUIPC_ROLE_MASTER, "master/"},
        {QUIPC_ROLE_FIRST_MOMENT, "first_moment/"},
        {QUIPC_ROLE_SECOND_MOMENT, "second_moment/"},
        {QUIPC_ROLE_MAX_SECOND_MOMENT, "max_second_moment/"},
        {QUIPC_ROLE_STEP_COUNT, "step_count/"}})
    tensors.merge(findTensors(trainer, {role}, prefix));
  for (auto [role, name] : {std::pair{QUIPC_ROLE_RANDOM_STATE, "random_state"},
                            {QUIPC_ROLE_LOSS_SCALE, lossScaleName}})
    for (auto &[label, tensor] : findTensors(trainer, {role}))
      tensors[name] = std::move(tensor);
  return tensors;
}

Digest writeText(std::string_view text, OutputFile file) {
  file.append(text);
  return file.finish();
}

void save(quipc_trainer *trainer, const Path &path, std::string_view extra) {
  requireArgument(extra.size() <= maxExtraBytes, "'extra' has over ",
                  maxExtraBytes, " bytes");
  Hyperparameters hyperparameters(trainer);
  FolderWriter folder(path);
  Manifest manifest = {
      writeTensors(findWeights(trainer), folder.create(weightsFile)),
      writeTensors(findOptimizerState(trainer, hyperparameters),
                   folder.create(optimizerFile)),
      writeText(extra, folder.create(extraFile)), sampleFrozenTensors(trainer)};
  writeText(printManifest(manifest), folder.create(manifestFile));
  folder.commit();
}

InputFile openIntact(const FolderReader &folder, const char *name,
                     const Digest &digest) {
  InputFile file = folder.open(name);
  if (file.getSize() != digest.bytes)
    throw Error(QUIPC_INVALID_FILE, "'", file.getPath().native(),
                "' is damaged: it has ", file.getSize(),
                " bytes, but was saved with ", digest.bytes);
  if (file.hash() != digest.hash)
    throw Error(QUIPC_INVALID_FILE, "'", file.getPath().native(),
                "' is damaged: its checksum is not the manifest's");
  return file;
}

/// One of a checkpoint's safetensors files, and the tensors that it is to fill.
struct Part {
  Part(InputFile file, Tensors tensors)
      : file(std::move(file)), header(this->file.readTensorHeader()),
        tensors(std::move(tensors)) {}

  std::optional<std::string> findDifference() const {
    if (std::optional<std::string> mismatch = findMismatch(tensors, header))
      return mismatch;
    for (const auto &[name, entry] : header)
      if (!tensors.contains(name))
        return fb::concat("it has '", name, "', which the trainer lacks");
    return std::nullopt;
  }

  InputFile file;
  safetensors::Header header;
  Tensors tensors;
};

void load(quipc_trainer *trainer, const Path &path) {
  FolderReader folder(path);
  Manifest manifest = readManifest(folder.open(manifestFile));
  Hyperparameters hyperparameters(trainer);
  openIntact(folder, extraFile, manifest.extra);
  Part weights(openIntact(folder, weightsFile, manifest.weights),
               findWeights(trainer));
  Part state(openIntact(folder, optimizerFile, manifest.optimizer),
             findOptimizerState(trainer, hyperparameters));
  // Only fp16 has a loss scale, and a run may go on in another precision.
  if (!state.header.contains(lossScaleName) ||
      !state.tensors.contains(lossScaleName)) {
    state.header.erase(lossScaleName);
    state.tensors.erase(lossScaleName);
  }

  auto refuse = [&](const char *what, std::optional<std::string> difference) {
    if (difference)
      throw Error(QUIPC_INVALID_FILE, "the checkpoint '", path.native(),
                  "' is of another ", what, ": ", *difference);
  };
  refuse("model", weights.findDifference());
  refuse("model", findMismatch(sampleFrozenTensors(trainer), manifest.frozen));
  refuse("optimizer", state.findDifference());
  readTensors({{hyperparametersName, hyperparameters.asTensor()}}, state.file,
              state.header);
  if (hyperparameters.hasNaN())
    refuse("optimizer", "one of its hyperparameters is NaN");

  readTensors(weights.tensors, weights.file, weights.header);
  readTensors(state.tensors, state.file, state.header);
  hyperparameters.apply();
  check(quipc_trainer_refresh(trainer, nullptr));
}

} // namespace

quipc_status quipc_trainer_load_weights(quipc_trainer *trainer,
                                        const char *path) {
  return guarded([&] {
    Tensors tensors = findTensors(
        &nonNull(trainer, "trainer"),
        {QUIPC_ROLE_PARAMETER, QUIPC_ROLE_FROZEN, QUIPC_ROLE_BUFFER});
    InputFile file(&nonNull(path, "path"));
    safetensors::Header header = file.readTensorHeader();
    if (std::optional<std::string> mismatch = findMismatch(tensors, header))
      throw Error(QUIPC_INVALID_FILE, "'", path,
                  "' holds the weights of another model: ", *mismatch);
    readTensors(tensors, file, header);
    check(quipc_trainer_refresh(trainer, nullptr));
  });
}

quipc_status quipc_trainer_save_checkpoint(quipc_trainer *trainer,
                                           const char *folder,
                                           const char *extra) {
  return guarded([&] {
    save(&nonNull(trainer, "trainer"), &nonNull(folder, "folder"),
         extra ? extra : "{}");
  });
}

quipc_status quipc_trainer_load_checkpoint(quipc_trainer *trainer,
                                           const char *folder) {
  return guarded(
      [&] { load(&nonNull(trainer, "trainer"), &nonNull(folder, "folder")); });
}

quipc_status quipc_checkpoint_extra(const char *folder, const char **extra) {
  thread_local std::string text;
  return guarded([&] {
    const char *&output = cleared(extra, "extra");
    FolderReader reader(&nonNull(folder, "folder"));
    Digest digest = readManifest(reader.open(manifestFile)).extra;
    if (digest.bytes > maxExtraBytes)
      throw Error(QUIPC_INVALID_FILE, "the ", extraFile, " of '", folder,
                  "' has over ", maxExtraBytes, " bytes");
    text = openIntact(reader, extraFile, digest).read(0, digest.bytes);
    output = text.c_str();
  });
}
