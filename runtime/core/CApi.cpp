// The C API: checks pointers, and turns exceptions into statuses.

#include "core/Dlpack.h"
#include "core/Error.h"
#include "core/Trainer.h"
#include "quipc/Format/Layout.h"
#include "quipc/Format/Verifier.h"
#include "quipc/Runtime/quipc.h"

using namespace quipc;
using namespace quipc::runtime;

static_assert(QUIPC_F64 == static_cast<int>(fb::DType::MAX));
static_assert(QUIPC_ROLE_METRIC == static_cast<int>(fb::Role::MAX));
static_assert(QUIPC_MAX_GRAD_NORM + 1 == fb::hyperparametersPerGroup);

struct quipc_artifact {
  std::shared_ptr<const fb::ArtifactT> contents;
};

struct quipc_trainer : Trainer {
  using Trainer::Trainer;
};

struct quipc_result {
  std::shared_ptr<Result> run;
};

namespace {

thread_local std::string lastError;

template <typename Body>
quipc_status guarded(const Body &body) {
  try {
    body();
    return QUIPC_OK;
  } catch (const Error &error) {
    lastError = error.what();
    return error.status;
  } catch (const std::bad_alloc &) {
    lastError = "out of memory";
    return QUIPC_OUT_OF_MEMORY;
  } catch (const std::exception &error) {
    lastError = error.what();
    return QUIPC_DEVICE_ERROR;
  }
}

template <typename Pointee>
Pointee &nonNull(Pointee *pointer, const char *name) {
  if (!pointer)
    throw Error(QUIPC_INVALID_ARGUMENT, "'", name, "' is null");
  return *pointer;
}

/// An out parameter, which stays null if the call fails.
template <typename Pointee>
Pointee *&cleared(Pointee **output, const char *name) {
  return nonNull(output, name) = nullptr;
}

const fb::TensorT &tensorAt(const fb::ArtifactT &artifact, size_t index) {
  requireArgument(index < artifact.tensors.size(), "tensor ", index,
                  " does not exist: the artifact has ",
                  artifact.tensors.size());
  return *artifact.tensors[index];
}

} // namespace

const char *quipc_last_error(void) { return lastError.c_str(); }

quipc_status quipc_artifact_load(const void *data, size_t bytes,
                                 quipc_artifact **artifact) {
  return guarded([&] {
    quipc_artifact *&output = cleared(artifact, "artifact");
    requireArgument(data || bytes == 0, "'data' is null");
    std::string defect;
    std::shared_ptr contents = fb::readArtifact(data, bytes, defect);
    if (!contents)
      throw Error(QUIPC_INVALID_ARTIFACT, defect);
    output = new quipc_artifact{std::move(contents)};
  });
}

void quipc_artifact_destroy(quipc_artifact *artifact) { delete artifact; }

const char *quipc_artifact_plan(const quipc_artifact *artifact) {
  return artifact ? artifact->contents->plan.c_str() : nullptr;
}

size_t quipc_artifact_tensor_count(const quipc_artifact *artifact) {
  return artifact ? artifact->contents->tensors.size() : 0;
}

quipc_status quipc_artifact_tensor_info(const quipc_artifact *artifact,
                                        size_t tensor,
                                        quipc_tensor_info *info) {
  return guarded([&] {
    const fb::TensorT &found =
        tensorAt(*nonNull(artifact, "artifact").contents, tensor);
    nonNull(info, "info") = {found.name.c_str(),
                             static_cast<quipc_role>(found.role),
                             static_cast<quipc_dtype>(found.dtype),
                             found.shape.data(),
                             found.shape.size(),
                             fb::tensorBytes(found)};
  });
}

quipc_status quipc_trainer_create(const quipc_artifact *artifact, int device,
                                  void *const *lent, quipc_trainer **trainer) {
  return guarded([&] {
    quipc_trainer *&output = cleared(trainer, "trainer");
    const auto &contents = nonNull(artifact, "artifact").contents;
    output = new quipc_trainer(contents, device, lent);
  });
}

quipc_status quipc_trainer_reload(quipc_trainer *trainer,
                                  const quipc_artifact *artifact,
                                  void *const *lent) {
  return guarded([&] {
    nonNull(trainer, "trainer")
        .reload(nonNull(artifact, "artifact").contents, lent);
  });
}

void quipc_trainer_destroy(quipc_trainer *trainer) { delete trainer; }

quipc_status quipc_trainer_tensor_data(quipc_trainer *trainer, size_t tensor,
                                       void **data) {
  return guarded([&] {
    void *&output = cleared(data, "data");
    const Image &image = nonNull(trainer, "trainer").getImage();
    output = image.address(tensorAt(*image.artifact, tensor));
  });
}

quipc_status quipc_trainer_tensor_dlpack(quipc_trainer *trainer, size_t tensor,
                                         void **managed_tensor) {
  return guarded([&] {
    void *&output = cleared(managed_tensor, "managed_tensor");
    const Image &image = nonNull(trainer, "trainer").getImage();
    output = exportDlpack(image, tensorAt(*image.artifact, tensor),
                          trainer->getDevice());
  });
}

quipc_status quipc_trainer_set_hyperparameter(quipc_trainer *trainer,
                                              size_t group,
                                              quipc_hyperparameter which,
                                              double value) {
  return guarded([&] {
    nonNull(trainer, "trainer").setHyperparameter(group, which, value);
  });
}

quipc_status quipc_trainer_refresh(quipc_trainer *trainer, void *stream) {
  return guarded([&] { nonNull(trainer, "trainer").refresh(stream); });
}

quipc_status quipc_trainer_run(quipc_trainer *trainer, const char *program,
                               const quipc_input *inputs, size_t input_count,
                               void *stream, quipc_result **result) {
  return guarded([&] {
    quipc_result *&output = cleared(result, "result");
    requireArgument(inputs || input_count == 0, "'inputs' is null");
    auto handle = std::make_unique<quipc_result>();
    handle->run =
        nonNull(trainer, "trainer")
            .run(&nonNull(program, "program"), {inputs, input_count}, stream);
    output = handle.release();
  });
}

quipc_status quipc_result_wait(quipc_result *result, quipc_metrics *metrics) {
  return guarded([&] {
    quipc_metrics &output = nonNull(metrics, "metrics");
    output = nonNull(result, "result").run->wait();
  });
}

void quipc_result_destroy(quipc_result *result) { delete result; }
