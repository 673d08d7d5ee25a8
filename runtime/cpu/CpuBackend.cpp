// Runs each device's commands one after another, each on its share of the
// cores.

#include "core/Backend.h"
#include "core/Error.h"
#include "cpu/Attention.h"
#include "cpu/Collectives.h"
#include "cpu/Convolution.h"
#include "cpu/Matmul.h"
#include "cpu/Matrix.h"
#include "cpu/Parallel.h"
#include "cpu/SharedObject.h"
#include "links/Crew.h"
#include "links/Route.h"
#include "links/Supervisor.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <cstring>
#include <map>
#include <numeric>
#include <random>

namespace quipc::runtime::cpu {
namespace {

/// Elements that are worth a thread.
constexpr uint64_t leastChunkElements = 8192;
/// Evens out threads that are interrupted.
constexpr uint64_t chunksPerThread = 4;

using KernelFunction = void (*)(void *const *, int64_t, int64_t);

std::optional<std::mt19937_64> shufflerFromEnvironment() {
  const char *text = std::getenv("QUIPC_CPU_SHUFFLE");
  if (!text)
    return std::nullopt;
  const char *end = text + std::strlen(text);
  uint64_t seed = 0;
  auto [stop, error] = std::from_chars(text, end, seed);
  requireArgument(error == std::errc() && stop == end,
                  "QUIPC_CPU_SHUFFLE must be a whole number, not '", text, "'");
  return std::mt19937_64(seed);
}

/// A random order that honours the commands' edges and nothing else.
std::vector<size_t> shuffledOrder(const fb::ProgramT &program,
                                  std::mt19937_64 &random) {
  size_t count = program.commands.size();
  std::vector<std::vector<size_t>> successors(count);
  std::vector<size_t> blockers(count), ready, order;
  for (size_t index = 0; index < count; ++index) {
    for (uint32_t earlier : program.commands[index]->after)
      successors[earlier].push_back(index);
    blockers[index] = program.commands[index]->after.size();
    if (blockers[index] == 0)
      ready.push_back(index);
  }
  while (!ready.empty()) {
    // Often following the newest chain lets it run far ahead of the others.
    if (random() % 2)
      std::swap(ready[random() % ready.size()], ready.back());
    order.push_back(ready.back());
    ready.pop_back();
    for (size_t successor : successors[order.back()])
      if (--blockers[successor] == 0)
        ready.push_back(successor);
  }
  return order;
}

Memory allocateZeros(size_t bytes) {
  // calloc leaves the pages that are never used unmapped.
  size_t room = bytes + fb::segmentAlignment;
  void *start = std::calloc(room, 1);
  if (!start)
    throw Error(QUIPC_OUT_OF_MEMORY, "cannot allocate ", bytes,
                " bytes on the host");
  std::shared_ptr<void> allocation(start, std::free);
  std::align(fb::segmentAlignment, bytes, start, room);
  return {allocation, static_cast<std::byte *>(start)};
}

void copyBytes(void *destination, const void *source, size_t bytes) {
  if (bytes != 0)
    std::memmove(destination, source, bytes);
}

class CpuCompletion final : public Completion {
public:
  explicit CpuCompletion(const Image &image) {
    for (size_t device = 0; device < image.artifact->devices; ++device) {
      std::span status = image.segment(fb::SegmentKind::Status, device);
      statuses.emplace_back(status.begin(), status.end());
    }
  }

  bool waitUntil(Deadline) override { return true; }
  const Statuses &getStatuses() override { return statuses; }

private:
  Statuses statuses;
};

/// What all of a trainer's executables share.
struct Context {
  Options options;
  protocol::Board board{};
  Supervisor supervisor{board, options};
  // A callback must not meet the signals that go to the caller's thread.
  Crew crew{options.deviceCount(),
            options.deviceCount() == 1 && options.ranks == 1};
};

class CpuExecutable final : public Executable {
public:
  CpuExecutable(Context &context, const Image &image)
      : context(context), image(image), shuffler(shufflerFromEnvironment()),
        counters(image.artifact->channels.size()) {
    for (const auto &code : image.artifact->code_objects)
      sharedObjects.emplace_back(code->binary);
    for (const auto &kernel : image.artifact->kernels)
      functions.push_back(reinterpret_cast<KernelFunction>(
          sharedObjects[kernel->code_object].lookUp(kernel->symbol)));

    wiring.board = &context.board;
    wiring.counters = counters.data();
    for (const auto &channel : image.artifact->channels)
      wiring.slots.push_back(allocateZeros(channelBytes(*channel)));
    for (size_t device = 0; device < image.artifact->devices; ++device)
      wiring.rollCalls.push_back(allocateZeros(rollCallBytes));
  }

  bool waitForRoom(const Request &, Deadline) override { return true; }
  bool waitUntilIdle(Deadline) override { return true; }

  std::shared_ptr<Completion> run(const Request &request) override {
    runAll(request, nullptr);
    return std::make_shared<CpuCompletion>(image);
  }

  std::vector<Durations> time(const Request &request, size_t count) override {
    std::vector<Durations> runs(count, Durations(request.deliveries.size()));
    for (Durations &durations : runs)
      runAll(request, &durations);
    return runs;
  }

private:
  /// One device's share of a run.
  struct Job {
    const Route *route;
    std::vector<size_t> order;
    protocol::Word expected;
  };

  Job makeJob(const Program &program, size_t device) {
    const fb::ProgramT &part = *program.parts[device];
    const Route &route =
        routes.try_emplace(&part, image, program, device, wiring).first->second;
    std::vector<size_t> order(part.commands.size());
    std::iota(order.begin(), order.end(), 0);
    if (shuffler) {
      order = shuffledOrder(part, *shuffler);
      for (fb::Space space : fb::EnumValuesSpace())
        std::ranges::fill(image.segment(fb::SegmentKind::Arena, device, space),
                          std::byte{0xFF});
    }
    return {&route, std::move(order), 0};
  }

  void runAll(const Request &request, Durations *durations) {
    Supervisor &supervisor = context.supervisor;
    std::vector<Job> jobs;
    for (const Delivery &delivery : request.deliveries) {
      for (std::span transfers :
           {std::span(delivery.inputs), std::span(delivery.settings)})
        for (const Transfer &transfer : transfers)
          copyBytes(transfer.destination, transfer.source, transfer.bytes);
      jobs.push_back(makeJob(request.program, jobs.size()));
    }

    int threads = std::max<int>(1, threadCount() / jobs.size());
    context.crew.run([&](size_t device) {
      Job &job = jobs[device];
      job.expected = supervisor.expect(device, job.route->linkCount);
      if (jobs.size() > 1 || context.options.ranks > 1)
        setThreadCount(threads);
      try {
        runPart(*request.program.parts[device], job,
                durations ? &(*durations)[device] : nullptr);
      } catch (const std::exception &error) {
        throw supervisor.fail(device, error);
      }
    });
    for (size_t device = 0; device < jobs.size(); ++device)
      if (!supervisor.hasPassed(device, jobs[device].expected))
        throw supervisor.describeHarm(request.program.isStep);
  }

  void runPart(const fb::ProgramT &part, const Job &job,
               std::vector<Duration> *durations) {
    std::map<size_t, std::vector<Duration>> byCommand;
    auto runStep = [&](const fb::CommandT &step, size_t index) {
      Deadline start = durations ? Clock::now() : Deadline();
      execute(step.operation);
      make(job.route->moves[index], part.device);
      if (durations)
        byCommand[index].push_back(
            {&step, Seconds(Clock::now() - start).count()});
    };
    make(job.route->rollCall, part.device);
    for (size_t index : job.order) {
      const fb::CommandT &command = *part.commands[index];
      // The CPU can run any alternative, and times none.
      if (const fb::ChoiceT *choice = command.operation.AsChoice())
        for (const auto &step : choice->alternatives.front()->steps)
          runStep(*step, index);
      else
        runStep(command, index);
    }
    for (const auto &[index, steps] : byCommand)
      durations->insert(durations->end(), steps.begin(), steps.end());
  }

  void execute(const fb::OperationUnion &operation) const {
    if (const fb::LaunchT *launch = operation.AsLaunch())
      runKernel(*launch);
    else if (const fb::MatmulT *matmul = operation.AsMatmul())
      runMatmul(image, *matmul);
    else if (const fb::AttentionT *attention = operation.AsAttention())
      runAttention(image, *attention);
    else if (const fb::ConvolutionT *convolution = operation.AsConvolution())
      runConvolution(image, *convolution);
    else if (const fb::HostCopyT *copy = operation.AsHostCopy())
      copyBytes(image.address(*copy->destination), image.address(*copy->source),
                copy->source->bytes());
  }

  void make(const Moves &moves, size_t device) {
    for (const Move &move : moves) {
      if (const auto *signal = std::get_if<Signal>(&move))
        protocol::perform(signal->action, signal->link);
      else if (context.supervisor.isAborted())
        continue;
      else if (const auto *copy = std::get_if<Copy>(&move))
        copyBytes(copy->destination, copy->source, copy->bytes);
      else
        takePart(std::get<Collective>(move), device);
    }
  }

  void takePart(const Collective &collective, size_t device) {
    if (!runCollective(collective, context.options, device))
      context.supervisor.abort(
          fb::concat("another rank has stalled or died: an all-reduce of ",
                     context.supervisor.nameOf(device), " failed"));
  }

  void runKernel(const fb::LaunchT &launch) const {
    std::vector<void *> operands;
    operands.reserve(launch.operands.size() + 1);
    std::vector<uint8_t> arguments;
    if (launch.arguments) {
      arguments = image.fillPointers(launch);
      operands.push_back(arguments.data());
      for (uint32_t passed : launch.arguments->passed)
        operands.push_back(image.address(launch.operands[passed]));
    } else {
      for (const fb::Region &operand : launch.operands)
        operands.push_back(image.address(operand));
    }
    const fb::KernelT &kernel = *image.artifact->kernels[launch.kernel];
    if (kernel.blocks == 0)
      return;
    int64_t blocks = kernel.blocks;
    auto chunks = static_cast<int64_t>(std::clamp<uint64_t>(
        uint64_t{kernel.blocks} * kernel.threads / leastChunkElements, 1,
        std::min<uint64_t>(blocks, chunksPerThread * threadCount())));
    parallelFor(chunks, [&](int64_t chunk) {
      functions[launch.kernel](operands.data(), blocks * chunk / chunks,
                               blocks * (chunk + 1) / chunks);
    });
  }

  Context &context;
  Image image;
  std::optional<std::mt19937_64> shuffler;
  std::vector<SharedObject> sharedObjects;
  std::vector<KernelFunction> functions;
  std::vector<protocol::Counters> counters;
  Wiring wiring;
  std::map<const fb::ProgramT *, Route> routes;
};

class CpuBackend final : public Backend {
public:
  explicit CpuBackend(const Options &options) : context{options} {
    disableBlasThreads();
  }

  Memory allocate(const fb::SegmentT &segment) override {
    return allocateZeros(segment.bytes);
  }
  int findOrdinal(const void *) override { return 0; }
  void copy(size_t, void *destination, const void *source,
            size_t bytes) override {
    copyBytes(destination, source, bytes);
  }
  void synchronize(size_t, void *) override {}
  std::unique_ptr<Executable> load(const Image &image) override {
    return std::make_unique<CpuExecutable>(context, image);
  }
  Supervisor &getSupervisor() override { return context.supervisor; }

private:
  Context context;
};

} // namespace
} // namespace quipc::runtime::cpu

quipc::runtime::Backend *
quipcCreateBackend(const quipc::runtime::Options &options) {
  return new quipc::runtime::cpu::CpuBackend(options);
}
