// `quipc train`: a training loop that needs the runtime alone.

#include "Batches.h"
#include "Log.h"
#include "Options.h"
#include "core/Error.h"
#include "quipc/Runtime/checkpoint.h"
#include "storage/Folder.h"
#include "storage/Tensors.h"

#include <cinttypes>
#include <csignal>
#include <deque>

using namespace quipc;
using namespace quipc::train;
using runtime::Error;
using runtime::requireArgument;
using storage::check;
using storage::Path;

namespace {

using Artifact =
    std::unique_ptr<quipc_artifact, decltype(&quipc_artifact_destroy)>;
using Trainer =
    std::unique_ptr<quipc_trainer, decltype(&quipc_trainer_destroy)>;
using Result = std::unique_ptr<quipc_result, decltype(&quipc_result_destroy)>;

/// Reading a loss this many steps late leaves the GPU no time to idle.
constexpr size_t gpuStepsInFlight = 4;
/// A FlatBuffer's limit.
constexpr uint64_t maxArtifactBytes = INT32_MAX;

volatile std::sig_atomic_t stopSignal = 0;

/// The first signal asks for a save. A second one ends the process.
void stopOnSignals() {
  struct sigaction action{};
  action.sa_handler = [](int number) { stopSignal = number; };
  action.sa_flags = static_cast<int>(SA_RESETHAND | SA_RESTART);
  for (int number : {SIGINT, SIGTERM})
    sigaction(number, &action, nullptr);
  // A reader of the output that goes away must not cost the run.
  std::signal(SIGPIPE, SIG_IGN);
}

Artifact loadArtifact(const std::string &path) {
  storage::InputFile file(path);
  requireArgument(file.getSize() <= maxArtifactBytes, "'", path,
                  "' is too large for a .quip file");
  std::string bytes = file.read(0, file.getSize());
  quipc_artifact *artifact = nullptr;
  if (quipc_status status =
          quipc_artifact_load(bytes.data(), bytes.size(), &artifact))
    throw Error(status, "cannot load '", path, "': ", quipc_last_error());
  Artifact owned(artifact, quipc_artifact_destroy);
  requireArgument(quipc_artifact_rank_count(artifact) == 1, "'", path,
                  "' is for several ranks, and quipc train runs one");
  return owned;
}

void checkInputsSurvive(const Options &options) {
  for (const char *name :
       {storage::manifestFile, storage::weightsFile, storage::optimizerFile,
        storage::extraFile, metricsFile}) {
    for (const std::string *input : {&options.artifact, &options.weights,
                                     &options.data, &options.evalData}) {
      // A resumed run replaces its own weights in any case.
      if (options.resume && input == &options.weights)
        continue;
      std::error_code absent;
      requireArgument(!std::filesystem::equivalent(
                          *input, Path(options.out) / name, absent),
                      "the result's ", name, " would replace the input '",
                      *input, "': choose another --out");
    }
  }
}

void checkOutput(const Options &options) {
  checkInputsSurvive(options);
  if (options.resume || options.overwrite)
    return;
  for (const char *name : {storage::manifestFile, metricsFile})
    requireArgument(!std::filesystem::exists(Path(options.out) / name), "'",
                    options.out, "' already has a ", name,
                    ": add --resume or --overwrite, or choose another --out");
}

std::string findWeights(const Options &options) {
  if (!options.weights.empty())
    return options.weights;
  std::string beside = options.artifact + ".safetensors";
  requireArgument(std::filesystem::exists(beside), "'", beside,
                  "' is missing. quipc compile writes it if the archive has "
                  "weights; otherwise name them with --weights");
  return beside;
}

Trainer createTrainer(const quipc_artifact *artifact, const Options &options) {
  std::string weights = findWeights(options);
  quipc_options settings{};
  settings.size = sizeof settings;
  settings.devices = options.devices.empty() ? nullptr : options.devices.data();
  settings.device_count = options.devices.size();
  quipc_trainer *trainer = nullptr;
  check(quipc_trainer_create(artifact, &settings, &trainer));
  Trainer owned(trainer, quipc_trainer_destroy);
  check(quipc_trainer_load_weights(trainer, weights.c_str()));
  if (options.resume)
    check(quipc_trainer_load_checkpoint(trainer, options.out.c_str()));
  for (size_t group = 0;
       options.lr && group < quipc_artifact_group_count(artifact); ++group)
    check(quipc_trainer_set_hyperparameter(trainer, group, QUIPC_LR,
                                           *options.lr));
  // Or the steps would be lost.
  check(quipc_trainer_check_folder(trainer, options.out.c_str()));
  return owned;
}

size_t findRandomState(const quipc_artifact *artifact) {
  for (size_t index = 0; index < quipc_artifact_tensor_count(artifact);
       ++index) {
    quipc_tensor_info info;
    check(quipc_artifact_tensor_info(artifact, index, &info));
    if (info.role == QUIPC_ROLE_RANDOM_STATE)
      return index;
  }
  throw Error(QUIPC_INVALID_ARTIFACT, "the artifact has no random state");
}

/// Returns the number of steps so far, which the random state counts.
uint64_t applySeed(quipc_trainer *trainer, std::optional<uint64_t> seed) {
  size_t tensor = findRandomState(quipc_trainer_artifact(trainer));
  if (seed) {
    check(quipc_trainer_write(trainer, tensor, 0, &*seed, sizeof *seed));
    check(quipc_trainer_refresh(trainer, nullptr));
  }
  uint64_t steps = 0;
  check(quipc_trainer_read(trainer, tensor, sizeof(uint64_t), &steps,
                           sizeof steps));
  return steps;
}

std::optional<Batches> openEvaluation(const quipc_artifact *artifact,
                                      const std::string &path) {
  if (path.empty())
    return std::nullopt;
  return Batches(path, artifact, "evaluate");
}

quipc_metrics waitFor(const Result &result) {
  quipc_metrics metrics;
  check(quipc_result_wait(result.get(), &metrics));
  return metrics;
}

class Loop {
public:
  explicit Loop(const Options &options)
      : options(options), artifact(loadArtifact(options.artifact)),
        batches(options.data, artifact.get(), "step"),
        evalBatches(openEvaluation(artifact.get(), options.evalData)),
        trainer(createTrainer(artifact.get(), options)),
        logged(applySeed(trainer.get(), options.seed)), saved(logged),
        log(options.out, logged) {}

  void run() {
    try {
      train();
    } catch (const Error &error) {
      if (error.status != QUIPC_INDEX_OUT_OF_RANGE)
        throw;
      // That batch changed no weight, so all the work so far is sound.
      if (logged > saved)
        save();
      throw Error(error.status, "after step ", logged, ": ", error.what());
    }
  }

private:
  void train() {
    requireArgument(logged <= options.steps, "the checkpoint is at step ",
                    logged, ", beyond --steps");
    bool isGpu = quipc_artifact_target(artifact.get()) == QUIPC_TARGET_CUDA;
    for (uint64_t step = logged; step < options.steps && !stopSignal;) {
      queued.push_back(queue(batches, step++));
      logAllBut(isGpu ? gpuStepsInFlight : 0);
      if (step == options.steps || stopSignal ||
          (options.saveEvery && step % options.saveEvery == 0)) {
        logAllBut(0);
        save();
        evaluate();
      }
    }
    logAllBut(0);
    if (logged > saved)
      save();
  }

  Result queue(Batches &source, uint64_t index) {
    std::vector<quipc_input> inputs = source.read(index);
    quipc_result *result = nullptr;
    check(quipc_trainer_run(trainer.get(), source.getProgram().c_str(),
                            inputs.data(), inputs.size(), nullptr, &result));
    return {result, quipc_result_destroy};
  }

  void logAllBut(size_t newest) {
    for (; queued.size() > newest; queued.pop_front()) {
      quipc_metrics metrics = waitFor(queued.front());
      log.addStep(++logged, metrics);
    }
  }

  void save() {
    check(quipc_trainer_save_checkpoint(trainer.get(), options.out.c_str(),
                                        nullptr));
    saved = logged;
    std::printf("saved %s\n", options.out.c_str());
  }

  void evaluate() {
    if (!evalBatches)
      return;
    double sum = 0;
    for (uint64_t index = 0; index < evalBatches->getCount(); ++index) {
      if (stopSignal)
        return;
      sum += waitFor(queue(*evalBatches, index)).loss;
    }
    log.addEvaluation(logged, sum / evalBatches->getCount());
  }

  const Options &options;
  Artifact artifact;
  Batches batches;
  std::optional<Batches> evalBatches;
  Trainer trainer;
  std::deque<Result> queued;
  /// Numbers of steps.
  uint64_t logged, saved;
  Log log;
};

} // namespace

int main(int argc, char **argv) try {
  std::optional<Options> options = parseOptions(argc, argv);
  if (!options)
    return EXIT_SUCCESS;
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  checkOutput(*options);
  Loop loop(*options);
  stopOnSignals();
  loop.run();
  constexpr int signalStatus = 128;
  return stopSignal ? signalStatus + stopSignal : EXIT_SUCCESS;
} catch (const std::exception &error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return EXIT_FAILURE;
}
