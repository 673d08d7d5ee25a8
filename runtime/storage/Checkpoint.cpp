// The entry points of checkpoint.h, and what a checkpoint holds.

#include "quipc/Runtime/checkpoint.h"

#include "core/Guard.h"
#include "storage/Folder.h"
#include "storage/Hyperparameters.h"
#include "storage/Manifest.h"

#include <algorithm>
#include <span>

using namespace quipc;
using namespace quipc::runtime;
using namespace quipc::storage;

namespace {

constexpr size_t maxExtraBytes = 256 << 20;
constexpr const char *lossScaleName = "loss_scale";

Tensors findWeights(quipc_trainer *trainer) {
  return findTensors(trainer, {QUIPC_ROLE_PARAMETER, QUIPC_ROLE_BUFFER});
}

Tensors findOptimizerState(quipc_trainer *trainer) {
  Tensors tensors = findTensors(trainer, {QUIPC_ROLE_OPTIMIZER_STATE});
  tensors.merge(findTensors(trainer, {QUIPC_ROLE_MASTER}, "master/"));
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

using HostTensors = std::span<const quipc_host_tensor>;

HostTensors spanOf(const quipc_host_tensor *tensors, size_t count) {
  requireArgument(tensors || count == 0, "'held' is null");
  for (const quipc_host_tensor &tensor : HostTensors(tensors, count)) {
    requireArgument(tensor.name, "a held tensor has no name");
    requireArgument(static_cast<unsigned>(tensor.dtype) <= QUIPC_F64 &&
                        (tensor.shape || tensor.rank == 0) &&
                        std::all_of(tensor.shape, tensor.shape + tensor.rank,
                                    [](int64_t size) { return size >= 0; }),
                    "the held tensor '", tensor.name,
                    "' has no valid type and shape");
  }
  return {tensors, count};
}

void addHeld(Tensors &weights, const quipc_host_tensor &tensor) {
  requireArgument(tensor.data, "the held tensor '", tensor.name, "' is null");
  safetensors::Type type = {safetensors::dtypeName(tensor.dtype),
                            {tensor.shape, tensor.shape + tensor.rank}};
  requireArgument(
      weights.emplace(tensor.name, viewHostMemory(type, tensor.data)).second,
      "the checkpoint already holds '", tensor.name, "'");
}

void save(quipc_trainer *trainer, const Path &path, std::string_view extra,
          HostTensors held) {
  requireArgument(extra.size() <= maxExtraBytes, "'extra' has over ",
                  maxExtraBytes, " bytes");
  Manifest manifest;
  Tensors weights = findWeights(trainer),
          frozen = findTensors(trainer, {QUIPC_ROLE_FROZEN});
  for (const quipc_host_tensor &tensor : held) {
    addHeld(weights, tensor);
    frozen.erase(tensor.name);
    manifest.held.emplace_back(tensor.name);
  }
  manifest.frozen = identify(frozen, hasEvaluation(trainer));

  Hyperparameters hyperparameters(trainer);
  Tensors state = findOptimizerState(trainer);
  state.merge(hyperparameters.asTensors());
  FolderWriter folder(path);
  manifest.weights = writeTensors(weights, folder.create(weightsFile));
  manifest.optimizer = writeTensors(state, folder.create(optimizerFile));
  manifest.extra = writeText(extra, folder.create(extraFile));
  writeText(printManifest(manifest), folder.create(manifestFile));
  folder.commit();
}

void checkFolder(quipc_trainer *trainer, const Path &path) {
  FolderWriter folder(path);
  uint64_t bytes = 0;
  for (const Tensors &tensors :
       {findWeights(trainer), findOptimizerState(trainer)})
    for (const auto &[name, tensor] : tensors)
      bytes += tensor.bytes;
  // Some network file systems give no sizes.
  std::error_code unknown;
  std::filesystem::space_info space = std::filesystem::space(path, unknown);
  if (!unknown && space.capacity > 0 && space.available < bytes)
    throw Error(QUIPC_IO_ERROR, "cannot save to '", path.native(),
                "': a checkpoint takes ", bytes, " bytes, and its disk has ",
                space.available, " free");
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

  void leaveOut(const std::string &name) {
    header.erase(name);
    tensors.erase(name);
  }

  InputFile file;
  safetensors::Header header;
  Tensors tensors;
};

/// Decides which of the model's tensors `weights` fills, and returns those that
/// must be as they were when it was saved.
Tensors sortOutFrozen(quipc_trainer *trainer, Manifest &manifest,
                      HostTensors held, Part &weights) {
  Tensors frozen = findTensors(trainer, {QUIPC_ROLE_FROZEN}),
          buffers = findTensors(trainer, {QUIPC_ROLE_BUFFER});
  for (const quipc_host_tensor &tensor : held) {
    frozen.erase(tensor.name);
    manifest.frozen.tensors.erase(tensor.name);
    if (tensor.data)
      addHeld(weights.tensors, tensor);
    else if (buffers.contains(tensor.name))
      weights.tensors.erase(tensor.name);
  }
  for (const std::string &name : manifest.held) {
    weights.tensors.insert(frozen.extract(name));
    if (!weights.tensors.contains(name))
      weights.header.erase(name);
  }
  // In another mode the saved run only read these.
  for (const auto &[name, tensor] : buffers)
    if (manifest.frozen.tensors.contains(name))
      frozen.insert(weights.tensors.extract(name));
  return frozen;
}

void load(quipc_trainer *trainer, const Path &path, HostTensors held,
          bool withHyperparameters) {
  FolderReader folder(path);
  Manifest manifest = readManifest(folder.open(manifestFile));
  Hyperparameters hyperparameters(trainer);
  openIntact(folder, extraFile, manifest.extra);
  Part weights(openIntact(folder, weightsFile, manifest.weights),
               findWeights(trainer));
  Part state(openIntact(folder, optimizerFile, manifest.optimizer),
             findOptimizerState(trainer));
  Tensors frozen = sortOutFrozen(trainer, manifest, held, weights);
  // Only fp16 has a loss scale, and a run may go on in another precision.
  if (!state.header.contains(lossScaleName) ||
      !state.tensors.contains(lossScaleName))
    state.leaveOut(lossScaleName);
  safetensors::Header numbers = Hyperparameters::extract(state.header);

  auto refuse = [&](const char *what, std::optional<std::string> difference) {
    if (difference)
      throw Error(QUIPC_INVALID_FILE, "the checkpoint '", path.native(),
                  "' is of another ", what, ": ", *difference);
  };
  refuse("model", weights.findDifference());
  refuse("model",
         findMismatch(frozen, hasEvaluation(trainer), manifest.frozen));
  refuse("optimizer", state.findDifference());
  if (withHyperparameters)
    refuse("optimizer", hyperparameters.read(state.file, numbers));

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
  return quipc_trainer_save_checkpoint_holding(trainer, folder, extra, nullptr,
                                               0);
}

quipc_status quipc_trainer_save_checkpoint_holding(
    quipc_trainer *trainer, const char *folder, const char *extra,
    const quipc_host_tensor *held, size_t count) {
  return guarded([&] {
    save(&nonNull(trainer, "trainer"), &nonNull(folder, "folder"),
         extra ? extra : "{}", spanOf(held, count));
  });
}

quipc_status quipc_trainer_check_folder(quipc_trainer *trainer,
                                        const char *folder) {
  return guarded([&] {
    checkFolder(&nonNull(trainer, "trainer"), &nonNull(folder, "folder"));
  });
}

quipc_status quipc_trainer_load_checkpoint(quipc_trainer *trainer,
                                           const char *folder) {
  return quipc_trainer_load_checkpoint_holding(trainer, folder, nullptr, 0,
                                               /*hyperparameters=*/1);
}

quipc_status quipc_trainer_load_checkpoint_holding(
    quipc_trainer *trainer, const char *folder, const quipc_host_tensor *held,
    size_t count, int hyperparameters) {
  return guarded([&] {
    load(&nonNull(trainer, "trainer"), &nonNull(folder, "folder"),
         spanOf(held, count), hyperparameters != 0);
  });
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
