// Runs each program as one CUDA graph on each device.

#include "cuda/Channels.h"
#include "cuda/HostSegments.h"
#include "cuda/Lane.h"
#include "cuda/PartBuilder.h"

#include <algorithm>
#include <array>
#include <deque>

namespace quipc::runtime::cuda {
namespace {

constexpr size_t runsInFlight = 32;
/// After an abort, NCCL has only so much room for work that it no longer does.
constexpr size_t collectiveRunsInFlight = 4;

using Graphs = std::vector<StageGraph>;

/// A short kernel's time would be mostly that of the stamp behind it.
std::vector<double>
durationsBetween(const std::vector<protocol::Word> &stamps) {
  std::vector<double> gaps;
  for (size_t index = 1; index < stamps.size(); ++index)
    gaps.push_back(1e-9 *
                   static_cast<double>(stamps[index] - stamps[index - 1]));
  double overhead = std::ranges::min(gaps);
  gaps.erase(gaps.begin());
  for (double &gap : gaps)
    gap -= overhead;
  return gaps;
}

class CudaExecutable final : public Executable {
public:
  CudaExecutable(Context &context, const Image &image)
      : context(context), image(image), channels(context, *image.artifact),
        runs(context.options.ranks > 1 ? collectiveRunsInFlight
                                       : runsInFlight) {
    for (const auto &[ordinal, gpu] : context.gpus)
      kernels[ordinal] = makeOnDevice<Kernels>(ordinal, *image.artifact,
                                               ordinal, gpu->spareSms);
    for (int ordinal : context.options.ordinals)
      lanes.push_back(
          makeOnDevice<Lane>(ordinal, image, lanes.size(), ordinal, runs.size(),
                             context.gpus.at(ordinal)->stream.get()));
    std::vector<const Program *> first;
    for (const Program &program : image.catalog->programs)
      if (program.isStep || program.name == refreshProgram)
        first.push_back(&program);
    addGraphs(first);
  }

  ~CudaExecutable() override { waitUntilIdle(never); }

  bool waitForRoom(const Request &request, Deadline deadline) override {
    if (!graphs.contains(&request.program))
      return waitUntilIdle(deadline);
    if (runs[current] && !runs[current]->waitUntilEnded(deadline))
      return false;
    for (size_t stage = 0; stage < lanes.size(); ++stage)
      if (!lanes[stage]->waitForRoom(request.deliveries[stage], deadline))
        return false;
    return true;
  }

  bool waitUntilIdle(Deadline deadline) override {
    for (size_t age = 0; age < runs.size(); ++age)
      if (const auto &run = runs[(current + age) % runs.size()])
        if (!run->waitUntilEnded(deadline))
          return false;
    return true;
  }

  std::shared_ptr<Completion> run(const Request &request) override {
    return launch(request, graphsOf(request.program));
  }

  std::vector<Durations> time(const Request &request, size_t count) override {
    std::vector<Memory> stamps(lanes.size());
    std::vector<std::vector<const fb::CommandT *>> steps(lanes.size());
    auto stampsOf = [&](size_t stage) {
      return std::vector<protocol::Word>(steps[stage].size() + 2);
    };
    Graphs timed;
    forEachPart(std::array{&request.program},
                [&](const Program *, PartBuilder &builder, size_t stage) {
                  steps[stage] = builder.listSteps();
                  stamps[stage] = allocateOnDevice(stampsOf(stage).size() *
                                                   sizeof(protocol::Word));
                  timed.push_back(builder.buildTimed(
                      reinterpret_cast<protocol::Word *>(stamps[stage].get())));
                });

    std::vector<Durations> measured(count);
    for (Durations &durations : measured) {
      launch(request, timed)->getStatuses();
      forEachStage([&](size_t stage) {
        std::vector<protocol::Word> clocks = stampsOf(stage);
        copyAndWait(clocks.data(), stamps[stage].get(),
                    std::span(clocks).size_bytes(),
                    context.gpuOf(stage).stream.get());
        std::vector<Duration> &own = durations.emplace_back();
        for (double seconds : durationsBetween(clocks))
          own.push_back({steps[stage][own.size()], seconds});
      });
    }
    return measured;
  }

private:
  template <typename Action>
  void forEachStage(const Action &action) {
    for (size_t stage = 0; stage < lanes.size(); ++stage) {
      DeviceScope scope(context.options.ordinals[stage]);
      action(stage);
    }
  }

  /// Prepares a stage's parts together, so that cuDNN builds the plans of all
  /// variants side by side.
  template <typename Build>
  void forEachPart(std::span<const Program *const> programs,
                   const Build &build) {
    waitUntilIdle(never);
    forEachStage([&](size_t stage) {
      int ordinal = context.options.ordinals[stage];
      std::deque<PartBuilder> builders;
      for (const Program *program : programs)
        builders.emplace_back(context, image, *kernels.at(ordinal),
                              channels.getWiring(),
                              lanes[stage]->getErrandRing(), *program, stage);
      for (PartBuilder &builder : builders)
        builder.prepareOtherCalls();
      for (PartBuilder &builder : builders)
        builder.prepareCudnnCalls(overflows[stage]);
      for (const Program *program : programs) {
        builders.front().chooseLastWays();
        build(program, builders.front(), stage);
        builders.pop_front();
      }
    });
  }

  void addGraphs(std::span<const Program *const> programs) {
    std::map<const Program *, Graphs> built;
    forEachPart(programs,
                [&](const Program *program, PartBuilder &builder, size_t) {
                  built[program].push_back(builder.build());
                });
    graphs.merge(built);
  }

  const Graphs &graphsOf(const Program &program) {
    if (!graphs.contains(&program))
      addGraphs(std::array{&program});
    return graphs.at(&program);
  }

  /// No stage starts before all have their inputs queued, and none queues a
  /// wait for its end before all have started: stages may share a hardware
  /// queue, in which such a wait would hold up the stage that it needs.
  std::shared_ptr<Run> launch(const Request &request, const Graphs &launched) {
    Supervisor &supervisor = context.supervisor;
    if (runs[current])
      runs[current]->waitUntilEnded(never);
    std::vector<Run::Part> parts;
    forEachStage([&](size_t stage) {
      parts.push_back(lanes[stage]->begin(request.deliveries[stage]));
    });

    std::vector<std::optional<Error>> failures(lanes.size());
    auto attempt = [&](size_t stage, const auto &action) {
      try {
        action();
      } catch (const Error &error) {
        failures[stage] = supervisor.fail(stage, error);
      }
    };
    {
      DeviceScope scope(context.options.ordinals[0]);
      context.crew.run([&](size_t stage) {
        parts[stage].expected =
            supervisor.expect(stage, launched[stage].linkCount);
        attempt(stage, [&] {
          check(cudaSetDevice(context.options.ordinals[stage]), "use its GPU");
          lanes[stage]->launch(launched[stage].graph->get());
          for (const cudaHostNodeParams &call : launched[stage].afterLaunch)
            call.fn(call.userData);
        });
      });
    }
    forEachStage([&](size_t stage) {
      attempt(stage, [&] { lanes[stage]->end(request.deliveries[stage]); });
    });

    auto run = std::make_shared<Run>(supervisor, request.program.isStep,
                                     std::move(parts));
    runs[current] = run;
    current = (current + 1) % runs.size();
    for (const std::optional<Error> &failure : failures)
      if (failure)
        throw Error(*failure);
    return run;
  }

  Context &context;
  Image image;
  Channels channels;
  std::map<int, OnDevice<Kernels>> kernels;
  std::vector<Overflow> overflows{context.options.deviceCount()};
  std::map<const Program *, Graphs> graphs;
  /// A ring, with a place for each of a lane's slots.
  std::vector<std::shared_ptr<Run>> runs;
  size_t current = 0;
  std::vector<OnDevice<Lane>> lanes;
};

class CudaBackend final : public Backend {
public:
  explicit CudaBackend(const Options &options) : context(options) {}

  Memory allocate(const fb::SegmentT &segment) override {
    const Gpu &gpu = context.gpuOf(segment.device);
    DeviceScope scope(gpu.ordinal);
    size_t bytes = segment.bytes;
    if (segment.space == fb::Space::Host)
      return allocateHostSegment(bytes, gpu.ordinal);
    Memory memory = allocateOnDevice(bytes);
    check(cudaMemsetAsync(memory.get(), 0, bytes, gpu.stream.get()),
          "zero memory");
    check(cudaStreamSynchronize(gpu.stream.get()), "zero memory");
    return memory;
  }

  int findOrdinal(const void *pointer) override {
    DeviceScope scope(context.options.ordinals[0]);
    cudaPointerAttributes attributes{};
    check(cudaPointerGetAttributes(&attributes, pointer), "examine a pointer");
    return attributes.type == cudaMemoryTypeManaged ||
                   attributes.type == cudaMemoryTypeDevice
               ? attributes.device
               : onHost;
  }

  void copy(size_t device, void *destination, const void *source,
            size_t bytes) override {
    const Gpu &gpu = context.gpuOf(device);
    DeviceScope scope(gpu.ordinal);
    copyAndWait(destination, source, bytes, gpu.stream.get());
  }

  void synchronize(size_t device, void *stream) override {
    DeviceScope scope(context.options.ordinals[device]);
    check(cudaStreamSynchronize(static_cast<cudaStream_t>(stream)),
          "wait for the stream");
  }

  std::unique_ptr<Executable> load(const Image &image) override {
    return std::make_unique<CudaExecutable>(context, image);
  }

  Supervisor &getSupervisor() override { return context.supervisor; }

private:
  Context context;
};

} // namespace
} // namespace quipc::runtime::cuda

quipc::runtime::Backend *
quipcCreateBackend(const quipc::runtime::Options &options) {
  return new quipc::runtime::cuda::CudaBackend(options);
}

void quipcCreateNcclId(quipc::runtime::NcclId &id) {
  id = quipc::runtime::cuda::makeNcclId();
}
