#include "cuda/PartBuilder.h"

#include "quipc/Format/Operands.h"
#include "quipc/Target/Overhead.h"

#include <set>
#include <utility>

namespace quipc::runtime::cuda {

PartBuilder::PartBuilder(Context &context, const Image &image,
                         const Kernels &kernels, const Wiring &wiring,
                         ErrandRing errands, const Program &program,
                         size_t stage)
    : context(context), image(image), kernels(kernels),
      gpu(context.gpuOf(stage)), part(*program.parts[stage]), errands(errands),
      route(image, program, stage, wiring), rollCall(prepare(route.rollCall)) {
  for (const auto &command : part.commands)
    commands.push_back(listWays(*command, kernels));
  forEachStep([&](Step &step, size_t) { prepareAttentionOrConvolution(step); });
}

void PartBuilder::prepareOtherCalls() {
  forEachStep([&](Step &step, size_t index) {
    if (!step.enqueue && !step.cudnnCall)
      step.enqueue = prepare(step, index);
  });
  chooseWays(gpu, image, commands);
}

/// Only choices that have a cuDNN call are still open.
void PartBuilder::chooseLastWays() { chooseWays(gpu, image, commands); }

void PartBuilder::forEachStep(
    const std::function<void(Step &, size_t)> &action) {
  for (size_t index = 0; index < commands.size(); ++index)
    for (Way &way : commands[index])
      for (Step &step : way)
        attempt(index, [&] { action(step, index); });
}

void PartBuilder::prepareAttentionOrConvolution(Step &step) {
  auto askCudnn = [&](const auto &operation) {
    step.cudnnCall = describeCall(operation, image.artifact->deterministic);
    gpu.cudnn.planFor(step.cudnnCall->problem);
  };
  const fb::OperationUnion &operation = step.command->operation;
  if (const fb::ConvolutionT *convolution = operation.AsConvolution())
    askCudnn(*convolution);
  if (const fb::AttentionT *attention = operation.AsAttention()) {
    step.enqueue = gpu.plainAttention.prepare(image, *attention);
    if (!step.enqueue)
      askCudnn(*attention);
  }
}

void PartBuilder::prepareCudnnCalls(Overflow &overflow) {
  size_t largest = 0;
  forEachStep([&](Step &step, size_t) {
    if (!step.cudnnCall)
      return;
    size_t bytes =
        gpu.cudnn.planFor(step.cudnnCall->problem).get().getWorkspaceBytes();
    step.overflows = bytes > step.cudnnCall->workspace->bytes();
    largest = std::max(largest, step.overflows ? bytes : 0);
  });
  if (largest > (overflow.empty() ? 0 : overflow.back().second))
    overflow.emplace_back(allocateOnDevice(largest), largest);
  forEachStep([&](Step &step, size_t) {
    if (step.cudnnCall)
      step.enqueue = gpu.cudnn.prepare(
          image, *step.cudnnCall,
          step.overflows ? overflow.back().first.get()
                         : image.address(*step.cudnnCall->workspace));
  });
}

void PartBuilder::attempt(size_t index,
                          const std::function<void()> &action) const {
  try {
    action();
  } catch (const Error &error) {
    const std::string &label = part.commands[index]->label;
    throw Error(error.status, "command ", index, " of '", part.name, "'",
                context.options.deviceCount() > 1
                    ? " on " + context.supervisor.nameOf(part.device)
                    : "",
                label.empty() ? "" : " (" + label + ")", ": ", error.what());
  }
}

Enqueue PartBuilder::prepare(const Step &step, size_t index) {
  const fb::OperationUnion &operation = step.command->operation;
  if (const fb::LaunchT *launch = operation.AsLaunch())
    return kernels.prepare(image, *launch);
  if (const fb::MatmulT *matmul = operation.AsMatmul())
    return gpu.matmuls.prepare(image, part.device, *matmul);
  if (const fb::HostCopyT *copy = operation.AsHostCopy())
    return prepare(*copy);
  return prepare(route.moves[index]);
}

Enqueue PartBuilder::prepare(const fb::HostCopyT &copy) {
  // Stages on one GPU share its copy engines, where a copy that waits for one
  // stage would hold up the other that it needs.
  const ServiceKernels *services =
      gpu.stages > 1 ? &gpu.getServices() : nullptr;
  return [services, destination = image.address(*copy.destination),
          source = image.address(*copy.source),
          bytes = copy.source->bytes()](cudaStream_t stream) {
    if (services)
      services->copy({destination, source, bytes}, stream);
    else
      check(cudaMemcpyAsync(destination, source, bytes, cudaMemcpyDefault,
                            stream),
            "copy ", bytes, " bytes");
  };
}

Enqueue PartBuilder::prepare(const Moves &moves) {
  const ServiceKernels *services = moves.empty() ? nullptr : &gpu.getServices();
  return [this, services, &moves](cudaStream_t stream) {
    for (const Move &move : moves) {
      if (const auto *signal = std::get_if<Signal>(&move))
        services->signal(*signal, stream);
      else if (const auto *copy = std::get_if<Copy>(&move))
        services->copy(*copy, stream);
      else
        context.communicators.enqueue(part.device, std::get<Collective>(move),
                                      stream);
    }
  };
}

Task PartBuilder::makeTask(const Step &step, size_t index) const {
  Task task{[this, &step, index](cudaStream_t stream) {
    attempt(index, [&] { step.enqueue(stream); });
  }};
  for (auto [region, view, use] : fb::listOperands(step.command->operation)) {
    std::span<const std::byte> bytes(image.address(region), region.bytes());
    if (use != fb::Operand::Workspace)
      task.operands.push_back(bytes);
    else if (!step.overflows)
      task.workspace = bytes;
  }
  return task;
}

StageGraph PartBuilder::capture(std::vector<Task> tasks) const {
  const ServiceKernels &services = gpu.getServices();
  tasks.insert(
      tasks.begin(),
      {[&](cudaStream_t stream) { services.beginRun(errands, stream); }, {}});
  std::set<uint32_t> unawaited;
  for (uint32_t number = 1; number < tasks.size(); ++number) {
    std::vector<uint32_t> &after = tasks[number].after;
    for (uint32_t &earlier : after)
      unawaited.erase(++earlier);
    if (after.empty())
      after = {0};
    unawaited.insert(number);
  }
  tasks.push_back(
      {[&](cudaStream_t stream) { services.endRun(errands, stream); },
       {unawaited.begin(), unawaited.end()}});

  HostCalls calls;
  GraphExec graph =
      buildGraph(tasks, part.name, gpu.stream.get(),
                 [&](cudaGraph_t captured, const std::vector<Nodes> &ends) {
                   calls = replaceBlockingNodes(captured, tasks, ends, gpu);
                 });
  return {makeOnDevice<GraphExec>(gpu.ordinal, std::move(graph)),
          std::move(calls), route.linkCount};
}

StageGraph PartBuilder::build() const {
  std::vector<Task> tasks{{rollCall, {}}};
  bool hasMetLink = false,
       isChain = target::runsAsChain(part.name, std::ssize(commands));
  // The task with which each command ends.
  std::vector<uint32_t> ends;
  std::optional<uint32_t> lastOverflow;
  for (size_t index = 0; index < commands.size(); ++index) {
    std::vector<uint32_t> after;
    for (uint32_t earlier : part.commands[index]->after)
      after.push_back(ends[earlier]);
    if (!route.moves[index].empty() && !std::exchange(hasMetLink, true))
      after.push_back(0);
    for (const Step &step : commands[index].front()) {
      auto number = static_cast<uint32_t>(tasks.size());
      Task &task = tasks.emplace_back(makeTask(step, index));
      task.after = std::exchange(after, {number});
      if (isChain) {
        task.after = {number - 1};
        task.workspace = {};
      }
      // These share the overflow, so each waits for the one before.
      if (step.overflows)
        if (std::optional<uint32_t> before =
                std::exchange(lastOverflow, number))
          task.after.push_back(*before);
    }
    ends.push_back(tasks.size() - 1);
  }
  return capture(std::move(tasks));
}

StageGraph PartBuilder::buildTimed(protocol::Word *stamps) const {
  const ServiceKernels &services = gpu.getServices();
  Enqueue chain = [&](cudaStream_t stream) {
    rollCall(stream);
    services.stamp(stamps, stream);
    services.stamp(stamps + 1, stream);
    protocol::Word *next = stamps + 2;
    for (size_t index = 0; index < commands.size(); ++index) {
      for (const Step &step : commands[index].front()) {
        makeTask(step, index).enqueue(stream);
        services.stamp(next++, stream);
      }
    }
  };
  return capture({{chain, {}}});
}

std::vector<const fb::CommandT *> PartBuilder::listSteps() const {
  std::vector<const fb::CommandT *> steps;
  for (const std::vector<Way> &ways : commands)
    for (const Step &step : ways.front())
      steps.push_back(step.command);
  return steps;
}

} // namespace quipc::runtime::cuda
