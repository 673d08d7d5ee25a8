#include "core/Trainer.h"

#include "core/Error.h"
#include "core/Placement.h"
#include "links/Supervisor.h"
#include "quipc/Format/Layout.h"

#include <algorithm>
#include <cmath>

namespace quipc::runtime {
namespace {

constexpr size_t timedRuns = 3;

Transfer fromHost(std::byte *destination, std::span<const std::byte> source) {
  return {destination, source.data(), source.size()};
}

} // namespace

Trainer::Trainer(const std::shared_ptr<const Catalog> &catalog,
                 const quipc_options &given)
    : options(checkOptions(given, *catalog->artifact)),
      backend(openBackend(options)),
      hyperparameters(catalog->artifact->hyperparameters),
      deliveries(options.deviceCount()) {
  install(placeSegments(catalog, given.lent, nullptr, options, *backend),
          nullptr);
}

void Trainer::reload(const std::shared_ptr<const Catalog> &catalog,
                     void *const *lent) {
  const fb::ArtifactT &artifact = *catalog->artifact;
  requireSameState(artifact.target == options.target,
                   "the artifact is for another target");
  requireSameState(artifact.devices == options.deviceCount() &&
                       artifact.ranks == options.ranks,
                   "the artifact is for another number of devices or ranks");
  requireSameState(artifact.hyperparameter_names ==
                       image.artifact->hyperparameter_names,
                   "the artifact has other hyperparameters");
  requireSameState(artifact.hyperparameters.size() == hyperparameters.size(),
                   "the artifact has another number of parameter groups");
  Image next = placeSegments(catalog, lent, &image, options, *backend);
  // A device that the plan fills has no room for two arenas.
  needsRefresh = true;
  executable.reset();
  releaseScratch(image);
  install(std::move(next), &image);
}

void Trainer::lend(void *const *lent) {
  requireArgument(lent, "'lent' is null");
  Image given = placeSegments(image.catalog, lent, nullptr, options, *backend);
  needsRefresh = true;
  // Its graphs hold the old addresses.
  executable.reset();
  for (size_t index = 0; index < given.segments.size(); ++index)
    if (given.segments[index])
      image.segments[index] = given.segments[index];
}

void Trainer::install(Image next, const Image *previous) {
  allocateMissing(next, previous, *backend);
  std::vector<const fb::TensorT *> nextHyperparameters;
  for (const auto &tensor : next.artifact->tensors)
    if (tensor->role == fb::Role::Hyperparameters && !hyperparameters.empty())
      nextHyperparameters.push_back(tensor.get());

  // The last thing that can fail.
  executable = backend->load(next);
  image = std::move(next);
  hyperparameterTensors = std::move(nextHyperparameters);
  hyperparametersChanged = true;
  needsRefresh = true;
}

size_t Trainer::hyperparameterIndex(size_t group, std::string_view name) const {
  size_t groups = fb::groupCount(*image.artifact);
  requireArgument(group < groups, "parameter group ", group,
                  " does not exist: the trainer has ", groups);
  const std::vector<std::string> &names = image.artifact->hyperparameter_names;
  size_t column = std::ranges::find(names, name) - names.begin();
  requireArgument(column < names.size(), "this step has no hyperparameter '",
                  name, "'");
  return group * names.size() + column;
}

void Trainer::setHyperparameter(size_t group, std::string_view name,
                                double value) {
  double &held = hyperparameters[hyperparameterIndex(group, name)];
  requireArgument(!std::isnan(value), name, " of group ", group,
                  " cannot be NaN");
  hyperparametersChanged |= held != value;
  held = value;
}

double Trainer::getHyperparameter(size_t group, std::string_view name) const {
  return hyperparameters[hyperparameterIndex(group, name)];
}

const fb::TensorT &Trainer::placedTensor(size_t index) const {
  const fb::TensorT &tensor = image.catalog->tensorAt(index);
  requireArgument(image.segments[tensor.segment] != nullptr, "'", tensor.name,
                  "' has no memory until quipc_trainer_refresh succeeds");
  return tensor;
}

const fb::TensorT &Trainer::beginAccess(size_t index, size_t offset,
                                        std::span<const std::byte> data) {
  const fb::TensorT &tensor = placedTensor(index);
  requireArgument(tensor.role != fb::Role::Hyperparameters,
                  "hyperparameters are read and set one by one");
  size_t bytes = fb::tensorBytes(tensor);
  requireArgument(offset <= bytes && data.size() <= bytes - offset, data.size(),
                  " bytes at offset ", offset, " lie outside '", tensor.name,
                  "', which has ", bytes);
  requireArgument(data.data() || data.empty(), "'data' is null");
  drain();
  requireIntactState();
  return tensor;
}

void Trainer::requireIntactState() {
  if (Supervisor &supervisor = backend->getSupervisor();
      supervisor.mayHaveSpoiledWeights())
    throw Error(QUIPC_ABORTED, supervisor.getReason(),
                ". That may have left the weights half gathered; start again "
                "from a checkpoint");
}

void Trainer::read(size_t index, size_t offset, std::span<std::byte> data) {
  const fb::TensorT &tensor = beginAccess(index, offset, data);
  for (size_t rank = 0; rank < options.ranks; ++rank) {
    fb::Share part = fb::shareOf(tensor, rank).within(offset, data.size());
    if (part.bytes == 0 || (tensor.shard_elements == 0 && rank != options.rank))
      continue;
    std::span destination = data.subspan(part.offset - offset, part.bytes);
    if (rank == options.rank)
      backend->copy(image.segmentOf(tensor).device, destination.data(),
                    image.address(tensor) + part.place, part.bytes);
    else
      readRemotely(index, rank, part.offset, destination);
  }
}

void Trainer::readRemotely(size_t index, size_t rank, size_t offset,
                           std::span<std::byte> data) const {
  const std::string &name = image.artifact->tensors[index]->name;
  requireArgument(options.readShard, "'", name,
                  "' is sharded, and reading the part that rank ", rank,
                  " holds needs the option read_shard");
  if (options.readShard(options.readShardContext, rank, index, offset,
                        data.data(), data.size()) != 0)
    throw Error(QUIPC_ABORTED, "cannot read the part of '", name,
                "' that rank ", rank, " holds");
}

void Trainer::write(size_t index, size_t offset,
                    std::span<const std::byte> data) {
  beginAccess(index, offset, data);
  needsRefresh = true;
  for (size_t replica : image.catalog->replicasOf(index)) {
    const fb::TensorT &tensor = placedTensor(replica);
    fb::Share part =
        fb::shareOf(tensor, options.rank).within(offset, data.size());
    if (part.bytes != 0)
      backend->copy(image.segmentOf(tensor).device,
                    image.address(tensor) + part.place,
                    data.data() + (part.offset - offset), part.bytes);
  }
}

void Trainer::drain() {
  if (executable)
    executable->waitUntilIdle(never);
}

void Trainer::wait() {
  requireReady(!executable ||
               executable->waitUntilIdle(deadlineIn(options.poll)));
  requireIntactState();
}

void Trainer::abort() {
  backend->getSupervisor().abort("the trainer was aborted");
}

void Trainer::synchronize(void *const *streams) {
  drain();
  for (size_t device = 0; device < options.deviceCount(); ++device)
    backend->synchronize(device, streams ? streams[device] : nullptr);
}

void Trainer::recoverFromAbort() {
  Supervisor &supervisor = backend->getSupervisor();
  if (!supervisor.isAborted())
    return;
  if (options.ranks > 1)
    throw Error(QUIPC_ABORTED, supervisor.getReason(),
                ". The ranks cannot go on together");
  // Its channels are left in any state.
  executable.reset();
  unchecked.clear();
  supervisor.resume();
}

void Trainer::writeRank() {
  auto rank = static_cast<int64_t>(options.rank);
  for (const auto &tensor : image.artifact->tensors) {
    if (tensor->role != fb::Role::Internal || tensor->name != "rank")
      continue;
    if (fb::tensorBytes(*tensor) != sizeof rank)
      throw Error(QUIPC_INVALID_ARTIFACT, "'rank' must be one 64-bit integer");
    drain();
    backend->copy(image.segmentOf(*tensor).device, image.address(*tensor),
                  &rank, sizeof rank);
  }
}

void Trainer::refresh(void *const *streams) {
  needsRefresh = true;
  recoverFromAbort();
  if (!executable)
    install(image, nullptr);
  writeRank();
  if (options.deviceCount() > 1) {
    synchronize(streams);
    fillReplicas(image, *backend);
  }
  if (const Program *program = image.catalog->findProgram(refreshProgram)) {
    Request request = makeRequest(*program, {}, streams);
    Statuses statuses = faultlessStatuses(image);
    for (size_t device = 0; device < statuses.size(); ++device)
      if (!statuses[device].empty())
        deliveries[device].settings.push_back(
            fromHost(image.segment(fb::SegmentKind::Status, device).data(),
                     statuses[device]));
    // No step may use what was derived from an index out of range.
    submit(request, std::nullopt)->getMetrics();
  }
  needsRefresh = false;
}

void Trainer::refreshParameters(void *const *streams) {
  const Program *program = image.catalog->findProgram(roundingProgram);
  // Ranks check that they run every other program than "refresh" together.
  if (!program || needsRefresh || options.ranks > 1)
    return refresh(streams);
  Request request = makeRequest(*program, {}, streams);
  requireReady(executable->waitForRoom(request, deadlineIn(options.poll)));
  submit(request, options.poll);
}

void Trainer::deliver(size_t index, const quipc_input &input) {
  const fb::TensorT &tensor = *image.artifact->tensors[index];
  requireArgument(input.bytes == fb::tensorBytes(tensor), "input '",
                  tensor.name, "' must have ", fb::tensorBytes(tensor),
                  " bytes, got ", input.bytes);
  if (input.bytes == 0)
    return;
  requireArgument(input.data, "input '", tensor.name, "' is null");
  int ordinal = input.on_device ? backend->findOrdinal(input.data) : onHost;
  requireArgument(!input.on_device || ordinal != onHost, "input '", tensor.name,
                  "' is not on a GPU");
  for (size_t other : image.catalog->replicasOf(index)) {
    const fb::TensorT &replica = *image.artifact->tensors[other];
    deliveries[image.segmentOf(replica).device].inputs.push_back(
        {image.address(replica), input.data, input.bytes, ordinal,
         input.stream});
  }
}

Request Trainer::makeRequest(const Program &program,
                             std::span<const quipc_input> inputs,
                             void *const *streams) {
  for (size_t device = 0; device < deliveries.size(); ++device) {
    deliveries[device].inputs.clear();
    deliveries[device].settings.clear();
    deliveries[device].stream = streams ? streams[device] : nullptr;
  }
  for (size_t index = 0; index < inputs.size(); ++index)
    deliver(program.inputs[index], inputs[index]);
  if (hyperparametersChanged)
    for (const fb::TensorT *tensor : hyperparameterTensors)
      deliveries[image.segmentOf(*tensor).device].settings.push_back(fromHost(
          image.address(*tensor), std::as_bytes(std::span(hyperparameters))));
  return {program, deliveries};
}

void Trainer::reportEarlierFault(size_t spared, const char *fate) {
  while (unchecked.size() > spared && unchecked.front()->isReady()) {
    std::shared_ptr<Result> earlier = std::move(unchecked.front());
    unchecked.pop_front();
    if (std::optional<std::string> fault = earlier->takeUnreportedFault())
      throw Error(QUIPC_INDEX_OUT_OF_RANGE, "in an earlier batch, ", *fault,
                  ". The current batch was ", fate);
  }
}

const Program &Trainer::findRunnable(std::string_view name, size_t inputCount) {
  requireArgument(name != refreshProgram && name != roundingProgram, "'", name,
                  "' is run by quipc_trainer_refresh");
  const Program *program = image.catalog->findProgram(name);
  if (!program)
    throw Error(QUIPC_INVALID_ARGUMENT, "the artifact has no program '", name,
                "'");
  if (Supervisor &supervisor = backend->getSupervisor(); supervisor.isAborted())
    throw Error(QUIPC_ABORTED, supervisor.getReason(),
                ". The current batch was not run");
  requireArgument(!needsRefresh,
                  "quipc_trainer_refresh must succeed before a run");
  requireArgument(inputCount == program->inputs.size(), "expected ",
                  program->inputs.size(), " inputs, got ", inputCount);
  return *program;
}

std::shared_ptr<Result> Trainer::run(std::string_view name,
                                     std::span<const quipc_input> inputs,
                                     void *const *streams) {
  Request request =
      makeRequest(findRunnable(name, inputs.size()), inputs, streams);
  requireReady(executable->waitForRoom(request, deadlineIn(options.poll)));
  // Ranks would pair different steps if one of them left out a run.
  if (options.ranks == 1)
    reportEarlierFault(0, "not run");

  std::shared_ptr<Result> result = submit(request, options.poll);
  if (options.target == fb::Target::Cpu) {
    if (std::optional<std::string> fault = result->takeUnreportedFault())
      throw Error(QUIPC_INDEX_OUT_OF_RANGE, *fault);
    return result;
  }
  unchecked.push_back(result);
  if (options.ranks > 1)
    reportEarlierFault(1, "queued all the same");
  return result;
}

std::shared_ptr<Result> Trainer::submit(const Request &request,
                                        std::optional<Seconds> poll) {
  std::shared_ptr<Completion> completion = executable->run(request);
  hyperparametersChanged = false;
  return std::make_shared<Result>(image.catalog->artifact,
                                  request.program.isStep, std::move(completion),
                                  poll);
}

Profile Trainer::measure(std::string_view name,
                         std::span<const quipc_input> inputs,
                         void *const *streams) {
  const Program &program = findRunnable(name, inputs.size());
  Request request = makeRequest(program, inputs, streams);
  synchronize(streams);
  Snapshot snapshot(image, *backend);
  auto restore = [&] {
    needsRefresh = true;
    drain();
    snapshot.restore(*backend);
  };

  std::vector<Durations> runs;
  try {
    // A batch with an index out of range would time a step that is skipped.
    submit(request, std::nullopt)->getMetrics();
    runs = executable->time(request, timedRuns);
  } catch (...) {
    restore();
    if (!backend->getSupervisor().isAborted())
      refresh(streams);
    throw;
  }
  restore();
  refresh(streams);
  return describeRuns(*image.artifact, runs);
}

} // namespace quipc::runtime
