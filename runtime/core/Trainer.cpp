#include "core/Trainer.h"

#include "core/Error.h"
#include "core/Placement.h"
#include "quipc/Format/Layout.h"

#include <cmath>

namespace quipc::runtime {

Trainer::Trainer(std::shared_ptr<const fb::ArtifactT> artifact, int device,
                 void *const *lent)
    : device(device), backend(openBackend(artifact->target, device)),
      hyperparameters(artifact->hyperparameters) {
  install(placeSegments(std::move(artifact), lent, nullptr, *backend));
}

void Trainer::reload(std::shared_ptr<const fb::ArtifactT> artifact,
                     void *const *lent) {
  requireArgument(artifact->target == image.artifact->target,
                  "cannot reload: the artifact is for another target");
  requireArgument(
      artifact->hyperparameters.size() == hyperparameters.size(),
      "cannot reload: the artifact has another number of parameter groups");
  Image next = placeSegments(std::move(artifact), lent, &image, *backend);
  // A device that the plan fills has no room for two arenas.
  needsRefresh = true;
  executable.reset();
  releaseScratch(image);
  install(std::move(next));
}

void Trainer::install(Image next) {
  allocateMissing(next, *backend);
  std::vector<const fb::TensorT *> nextInputs;
  std::byte *nextHyperparameters = nullptr;
  for (const auto &tensor : next.artifact->tensors) {
    if (tensor->role == fb::Role::Input)
      nextInputs.push_back(tensor.get());
    else if (tensor->role == fb::Role::Hyperparameters)
      nextHyperparameters = next.address(*tensor);
  }

  // The last thing that can fail.
  executable = backend->load(next);
  image = std::move(next);
  inputTensors = std::move(nextInputs);
  deviceHyperparameters = nextHyperparameters;
  hyperparametersChanged = true;
  needsRefresh = true;
}

void Trainer::setHyperparameter(size_t group, size_t column, double value) {
  size_t groups = hyperparameters.size() / fb::hyperparametersPerGroup;
  requireArgument(group < groups, "parameter group ", group,
                  " does not exist: the trainer has ", groups);
  requireArgument(column < fb::hyperparametersPerGroup,
                  "unknown hyperparameter ", column);
  requireArgument(!std::isnan(value), "hyperparameter ", column, " of group ",
                  group, " cannot be NaN");
  double &held = hyperparameters[group * fb::hyperparametersPerGroup + column];
  hyperparametersChanged |= held != value;
  held = value;
}

std::optional<size_t> Trainer::findProgram(std::string_view name) const {
  const auto &programs = image.artifact->programs;
  for (size_t index = 0; index < programs.size(); ++index)
    if (programs[index]->name == name)
      return index;
  return std::nullopt;
}

void Trainer::refresh(void *stream) {
  needsRefresh = true;
  if (!executable)
    install(image);
  if (std::optional<size_t> program = findProgram(refreshProgram)) {
    std::vector<std::byte> status = faultlessStatus(image);
    Transfer reset{image.segment(fb::SegmentKind::Status).data(), status.data(),
                   status.size()};
    // No step may use what was derived from an index out of range.
    submit(*program, {}, {reset}, stream)->wait();
  }
  needsRefresh = false;
}

void Trainer::bindInputs(std::span<const quipc_input> inputs) {
  requireArgument(inputs.size() == inputTensors.size(), "expected ",
                  inputTensors.size(), " inputs, got ", inputs.size());
  inputTransfers.clear();
  for (size_t index = 0; index < inputs.size(); ++index) {
    const quipc_input &input = inputs[index];
    const fb::TensorT &tensor = *inputTensors[index];
    requireArgument(input.bytes == fb::tensorBytes(tensor), "input '",
                    tensor.name, "' must have ", fb::tensorBytes(tensor),
                    " bytes, got ", input.bytes);
    if (input.bytes == 0)
      continue;
    requireArgument(input.data, "input '", tensor.name, "' is null");
    requireArgument(!input.on_device || backend->canAddress(input.data),
                    "input '", tensor.name, "' is not on the trainer's device");
    inputTransfers.push_back(
        {image.address(tensor), input.data, input.bytes, input.on_device != 0});
  }
}

void Trainer::reportEarlierFault() {
  while (!unchecked.empty() && unchecked.front()->isReady()) {
    std::shared_ptr<Result> earlier = std::move(unchecked.front());
    unchecked.pop_front();
    if (std::optional<std::string> fault = earlier->takeUnreportedFault())
      throw Error(QUIPC_INDEX_OUT_OF_RANGE, "in an earlier batch, ", *fault,
                  ". The current batch was not run");
  }
}

std::shared_ptr<Result> Trainer::run(std::string_view name,
                                     std::span<const quipc_input> inputs,
                                     void *stream) {
  requireArgument(name != refreshProgram,
                  "'refresh' is run by quipc_trainer_refresh");
  std::optional<size_t> program = findProgram(name);
  if (!program)
    throw Error(QUIPC_INVALID_ARGUMENT, "the artifact has no program '", name,
                "'");
  requireArgument(!needsRefresh,
                  "quipc_trainer_refresh must succeed before a run");
  bindInputs(inputs);
  reportEarlierFault();

  std::shared_ptr<Result> result = submit(*program, inputTransfers, {}, stream);
  if (image.artifact->target != fb::Target::Cpu)
    unchecked.push_back(result);
  else if (std::optional<std::string> fault = result->takeUnreportedFault())
    throw Error(QUIPC_INDEX_OUT_OF_RANGE, *fault);
  return result;
}

std::shared_ptr<Result> Trainer::submit(size_t program,
                                        std::span<const Transfer> inputs,
                                        std::vector<Transfer> settings,
                                        void *stream) {
  if (hyperparametersChanged)
    settings.push_back({deviceHyperparameters, hyperparameters.data(),
                        hyperparameters.size() * sizeof(double)});
  std::erase_if(settings,
                [](const Transfer &setting) { return setting.bytes == 0; });
  std::shared_ptr<Completion> completion =
      executable->run({program, inputs, settings, stream});
  hyperparametersChanged = false;
  return std::make_shared<Result>(
      image.artifact, image.artifact->programs[program]->name == stepProgram,
      std::move(completion));
}

} // namespace quipc::runtime
