#include "core/Dlpack.h"
#include "core/Guard.h"
#include "core/Trainer.h"
#include "quipc/Format/Layout.h"
#include "quipc/Format/Verifier.h"
#include "quipc/Runtime/quipc.h"

#include <array>
#include <cstring>

using namespace quipc;
using namespace quipc::runtime;

static_assert(QUIPC_E4M3 == static_cast<int>(fb::DType::MAX));
static_assert(QUIPC_ROLE_METRIC == static_cast<int>(fb::Role::MAX));
static_assert(QUIPC_TARGET_CUDA == static_cast<int>(fb::Target::MAX));
static_assert(QUIPC_MIN == static_cast<int>(fb::Combiner::MAX));

struct quipc_artifact {
  std::shared_ptr<const Catalog> catalog;

  const fb::ArtifactT &contents() const { return *catalog->artifact; }
};

struct quipc_trainer : Trainer {
  quipc_trainer(const quipc_artifact &artifact, const quipc_options &options)
      : Trainer(artifact.catalog, options), artifact(artifact) {}

  quipc_artifact artifact;
  Profile profile;
};

struct quipc_result {
  std::shared_ptr<Result> run;
};

namespace {

std::span<const quipc_input> spanOf(const quipc_input *inputs, size_t count) {
  requireArgument(inputs || count == 0, "'inputs' is null");
  return {inputs, count};
}

const char *nameOf(quipc_hyperparameter which) {
  constexpr std::array names = {"lr",        "weight_decay", "beta1",
                                "beta2",     "eps",          "momentum",
                                "dampening", "max_grad_norm"};
  static_assert(names.size() == QUIPC_MAX_GRAD_NORM + 1);
  requireArgument(static_cast<size_t>(which) < names.size(),
                  "unknown hyperparameter ", which);
  return names[which];
}

} // namespace

const char *quipc_last_error(void) { return lastError.c_str(); }

quipc_status quipc_artifact_load(const void *data, size_t bytes,
                                 quipc_artifact **artifact) {
  return guarded([&] {
    quipc_artifact *&output = cleared(artifact, "artifact");
    requireArgument(data || bytes == 0, "'data' is null");
    std::string defect;
    std::unique_ptr contents = fb::readArtifact(data, bytes, defect);
    if (!contents)
      throw Error(QUIPC_INVALID_ARTIFACT, defect);
    output = new quipc_artifact{std::make_shared<Catalog>(std::move(contents))};
  });
}

void quipc_artifact_destroy(quipc_artifact *artifact) { delete artifact; }

const char *quipc_artifact_plan(const quipc_artifact *artifact) {
  return artifact ? artifact->contents().plan.c_str() : nullptr;
}

quipc_target quipc_artifact_target(const quipc_artifact *artifact) {
  return artifact ? static_cast<quipc_target>(artifact->contents().target)
                  : QUIPC_TARGET_CPU;
}

size_t quipc_artifact_device_count(const quipc_artifact *artifact) {
  return artifact ? artifact->contents().devices : 0;
}

size_t quipc_artifact_rank_count(const quipc_artifact *artifact) {
  return artifact ? artifact->contents().ranks : 0;
}

size_t quipc_artifact_group_count(const quipc_artifact *artifact) {
  return artifact ? fb::groupCount(artifact->contents()) : 0;
}

const char *quipc_artifact_hyperparameter_name(const quipc_artifact *artifact,
                                               size_t index) {
  return artifact && index < artifact->contents().hyperparameter_names.size()
             ? artifact->contents().hyperparameter_names[index].c_str()
             : nullptr;
}

size_t quipc_artifact_tensor_count(const quipc_artifact *artifact) {
  return artifact ? artifact->contents().tensors.size() : 0;
}

quipc_status quipc_artifact_tensor_info(const quipc_artifact *artifact,
                                        size_t tensor,
                                        quipc_tensor_info *info) {
  return guarded([&] {
    const Catalog &catalog = *nonNull(artifact, "artifact").catalog;
    const fb::TensorT &found = catalog.tensorAt(tensor);
    nonNull(info, "info") = {found.name.c_str(),
                             static_cast<quipc_role>(found.role),
                             static_cast<quipc_dtype>(found.dtype),
                             found.shape.data(),
                             found.shape.size(),
                             fb::tensorBytes(found),
                             found.variant.c_str(),
                             catalog.artifact->segments[found.segment]->device,
                             catalog.firstReplica[tensor]};
  });
}

int quipc_artifact_on_host(const quipc_artifact *artifact, size_t tensor) {
  if (!artifact)
    return 0;
  const fb::ArtifactT &own = *artifact->catalog->artifact;
  return tensor < own.tensors.size() &&
         own.segments[own.tensors[tensor]->segment]->space == fb::Space::Host;
}

quipc_status quipc_artifact_tensor_share(const quipc_artifact *artifact,
                                         size_t tensor, size_t rank,
                                         quipc_share *share) {
  return guarded([&] {
    const Catalog &catalog = *nonNull(artifact, "artifact").catalog;
    const fb::TensorT &found = catalog.tensorAt(tensor);
    requireArgument(rank < catalog.artifact->ranks, "rank ", rank,
                    " does not exist: the artifact was compiled for ",
                    catalog.artifact->ranks);
    auto [offset, bytes, place] = fb::shareOf(found, rank);
    nonNull(share, "share") = {found.shard_elements != 0, offset, bytes, place,
                               fb::storedBytes(found)};
  });
}

int quipc_artifact_derives_from(const quipc_artifact *artifact, size_t tensor) {
  return artifact && tensor < artifact->catalog->isSource.size() &&
         artifact->catalog->isSource[artifact->catalog->firstReplica[tensor]];
}

const char *quipc_artifact_program_name(const quipc_artifact *artifact,
                                        size_t program) {
  return artifact && program < artifact->catalog->programs.size()
             ? artifact->catalog->programs[program].name.c_str()
             : nullptr;
}

quipc_status quipc_nccl_id(void *id) {
  return guarded([&] {
    requireArgument(id, "'id' is null");
    std::memcpy(id, createNcclId().data(), sizeof(NcclId));
  });
}

quipc_status quipc_trainer_create(const quipc_artifact *artifact,
                                  const quipc_options *options,
                                  quipc_trainer **trainer) {
  return guarded([&] {
    quipc_trainer *&output = cleared(trainer, "trainer");
    output =
        new quipc_trainer(nonNull(artifact, "artifact"), readOptions(options));
  });
}

quipc_status quipc_trainer_reload(quipc_trainer *trainer,
                                  const quipc_artifact *artifact,
                                  void *const *lent) {
  return guarded([&] {
    nonNull(trainer, "trainer")
        .reload(nonNull(artifact, "artifact").catalog, lent);
    trainer->artifact = *artifact;
  });
}

quipc_status quipc_trainer_lend(quipc_trainer *trainer, void *const *lent) {
  return guarded([&] { nonNull(trainer, "trainer").lend(lent); });
}

void quipc_trainer_destroy(quipc_trainer *trainer) { delete trainer; }

const quipc_artifact *quipc_trainer_artifact(const quipc_trainer *trainer) {
  return trainer ? &trainer->artifact : nullptr;
}

quipc_status quipc_trainer_tensor_data(quipc_trainer *trainer, size_t tensor,
                                       void **data) {
  return guarded([&] {
    void *&output = cleared(data, "data");
    const Image &image = nonNull(trainer, "trainer").getImage();
    output = image.address(trainer->placedTensor(tensor));
  });
}

quipc_status quipc_trainer_tensor_dlpack(quipc_trainer *trainer, size_t tensor,
                                         void **managed_tensor) {
  return guarded([&] {
    void *&output = cleared(managed_tensor, "managed_tensor");
    const Image &image = nonNull(trainer, "trainer").getImage();
    const fb::TensorT &found = trainer->placedTensor(tensor);
    output = exportDlpack(image, found,
                          trainer->getOrdinal(image.segmentOf(found).device));
  });
}

quipc_status quipc_trainer_read(quipc_trainer *trainer, size_t tensor,
                                size_t offset, void *data, size_t bytes) {
  return guarded([&] {
    nonNull(trainer, "trainer")
        .read(tensor, offset, {static_cast<std::byte *>(data), bytes});
  });
}

quipc_status quipc_trainer_write(quipc_trainer *trainer, size_t tensor,
                                 size_t offset, const void *data,
                                 size_t bytes) {
  return guarded([&] {
    nonNull(trainer, "trainer")
        .write(tensor, offset, {static_cast<const std::byte *>(data), bytes});
  });
}

quipc_status quipc_trainer_set_named_hyperparameter(quipc_trainer *trainer,
                                                    size_t group,
                                                    const char *name,
                                                    double value) {
  return guarded([&] {
    nonNull(trainer, "trainer")
        .setHyperparameter(group, &nonNull(name, "name"), value);
  });
}

quipc_status quipc_trainer_get_named_hyperparameter(quipc_trainer *trainer,
                                                    size_t group,
                                                    const char *name,
                                                    double *value) {
  return guarded([&] {
    double &output = nonNull(value, "value");
    output = nonNull(trainer, "trainer")
                 .getHyperparameter(group, &nonNull(name, "name"));
  });
}

quipc_status quipc_trainer_set_hyperparameter(quipc_trainer *trainer,
                                              size_t group,
                                              quipc_hyperparameter which,
                                              double value) {
  return guarded([&] {
    nonNull(trainer, "trainer").setHyperparameter(group, nameOf(which), value);
  });
}

quipc_status quipc_trainer_get_hyperparameter(quipc_trainer *trainer,
                                              size_t group,
                                              quipc_hyperparameter which,
                                              double *value) {
  return guarded([&] {
    double &output = nonNull(value, "value");
    output =
        nonNull(trainer, "trainer").getHyperparameter(group, nameOf(which));
  });
}

quipc_status quipc_trainer_refresh(quipc_trainer *trainer,
                                   void *const *streams) {
  return guarded([&] { nonNull(trainer, "trainer").refresh(streams); });
}

quipc_status quipc_trainer_refresh_parameters(quipc_trainer *trainer,
                                              void *const *streams) {
  return guarded(
      [&] { nonNull(trainer, "trainer").refreshParameters(streams); });
}

quipc_status quipc_trainer_run(quipc_trainer *trainer, const char *program,
                               const quipc_input *inputs, size_t input_count,
                               void *const *streams, quipc_result **result) {
  return guarded([&] {
    quipc_result *&output = cleared(result, "result");
    auto handle = std::make_unique<quipc_result>();
    handle->run = nonNull(trainer, "trainer")
                      .run(&nonNull(program, "program"),
                           spanOf(inputs, input_count), streams);
    output = handle.release();
  });
}

quipc_status quipc_trainer_profile(quipc_trainer *trainer, const char *program,
                                   const quipc_input *inputs,
                                   size_t input_count, void *const *streams,
                                   const quipc_timing **timings,
                                   size_t *timing_count) {
  return guarded([&] {
    const quipc_timing *&output = cleared(timings, "timings");
    size_t &count = nonNull(timing_count, "timing_count") = 0;
    nonNull(trainer, "trainer").profile = trainer->measure(
        &nonNull(program, "program"), spanOf(inputs, input_count), streams);
    output = trainer->profile.timings.data();
    count = trainer->profile.timings.size();
  });
}

quipc_status quipc_trainer_wait(quipc_trainer *trainer) {
  return guarded([&] { nonNull(trainer, "trainer").wait(); });
}

void quipc_trainer_abort(quipc_trainer *trainer) {
  guarded([&] { nonNull(trainer, "trainer").abort(); });
}

quipc_status quipc_result_wait(quipc_result *result, quipc_metrics *metrics) {
  return guarded([&] {
    quipc_metrics &output = nonNull(metrics, "metrics");
    output = nonNull(result, "result").run->getMetrics();
  });
}

quipc_status quipc_result_metric(quipc_result *result, const char *name,
                                 double *value) {
  return guarded([&] {
    double &output = nonNull(value, "value");
    output = nonNull(result, "result").run->getMetric(&nonNull(name, "name"));
  });
}

void quipc_result_destroy(quipc_result *result) { delete result; }
