#include "cuda/PartBuilder.h"

#include "cuda/Joins.h"
#include "cuda/OwnAttention.h"
#include "quipc/Target/Overhead.h"

#include <utility>

namespace quipc::runtime::cuda {
namespace {

void noteMemory(const Image &image, const fb::OperationUnion &operation,
                Task &task) {
  auto bytesOf = [&](const fb::Region &region) {
    return std::span<const std::byte>(image.address(region), region.bytes());
  };
  auto note = [&](const fb::Region &region) {
    task.operands.push_back(bytesOf(region));
  };
  auto noteCall = [&](const auto *call, const auto &...views) {
    task.workspace = bytesOf(*call->workspace);
    for (const fb::ViewT *view : {views.get()...})
      if (view)
        note(*view->region);
  };
  if (const auto *launch = operation.AsLaunch())
    std::ranges::for_each(launch->operands, note);
  else if (const auto *call = operation.AsMatmul())
    noteCall(call, call->lhs, call->rhs, call->addend, call->result);
  else if (const auto *call = operation.AsAttention())
    noteCall(call, call->query, call->key, call->value, call->bias, call->seed,
             call->output, call->stats, call->grad_output, call->grad_query,
             call->grad_key, call->grad_value);
  else if (const auto *call = operation.AsConvolution())
    noteCall(call, call->input, call->filter, call->output);
  else if (const auto *send = operation.AsSend())
    note(*send->data);
  else if (const auto *receive = operation.AsReceive())
    note(*receive->data);
  else if (const auto *reduce = operation.AsAllReduce())
    note(*reduce->data->region);
  else
    note(*operation.AsAgree()->votes);
}

} // namespace

PartBuilder::PartBuilder(Context &context, const Image &image,
                         const Kernels &kernels, const Wiring &wiring,
                         Overflow &overflow, const Program &program,
                         size_t stage)
    : context(context), image(image), gpu(context.gpuOf(stage)),
      part(*program.parts[stage]), route(image, program, stage, wiring),
      rollCall(prepare(route.rollCall)), commands(part.commands.size()) {
  // These first, since cuDNN's plans are built while products are timed.
  for (size_t index = 0; index < commands.size(); ++index)
    attempt(index, [&] { prepareAttentionOrConvolution(index); });
  for (size_t index = 0; index < commands.size(); ++index)
    if (!commands[index] && !cudnnCalls.contains(index))
      attempt(index, [&] { commands[index] = prepare(kernels, index); });
  joinCommands(gpu, image, kernels, part, commands);
  prepareCudnnCalls(overflow);
}

void PartBuilder::prepareAttentionOrConvolution(size_t index) {
  auto askCudnn = [&](const auto &operation) {
    CudnnCall call = describeCall(operation, image.artifact->deterministic);
    gpu.cudnn.planFor(call.problem);
    cudnnCalls.emplace(index, std::move(call));
  };
  const fb::OperationUnion &operation = part.commands[index]->operation;
  if (const fb::ConvolutionT *convolution = operation.AsConvolution())
    askCudnn(*convolution);
  if (const fb::AttentionT *attention = operation.AsAttention()) {
    Enqueue &command = commands[index];
    command = gpu.plainAttention.prepare(image, *attention);
    if (!command)
      command = prepareOwnAttention(gpu.hopper, image, *attention);
    if (!command)
      askCudnn(*attention);
  }
}

void PartBuilder::prepareCudnnCalls(Overflow &overflow) {
  size_t largest = 0;
  for (const auto &[index, call] : cudnnCalls)
    attempt(index, [&] {
      size_t bytes = gpu.cudnn.planFor(call.problem).get().getWorkspaceBytes();
      if (bytes > call.workspace->bytes()) {
        overflowing.insert(index);
        largest = std::max(largest, bytes);
      }
    });
  if (largest > (overflow.empty() ? 0 : overflow.back().second))
    overflow.emplace_back(allocateOnDevice(largest), largest);
  for (const auto &[index, call] : cudnnCalls)
    commands[index] = gpu.cudnn.prepare(image, call,
                                        overflowing.contains(index)
                                            ? overflow.back().first.get()
                                            : image.address(*call.workspace));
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

Enqueue PartBuilder::prepare(const Kernels &kernels, size_t index) {
  const fb::OperationUnion &operation = part.commands[index]->operation;
  if (const fb::LaunchT *launch = operation.AsLaunch())
    return kernels.prepare(image, *launch);
  if (const fb::MatmulT *matmul = operation.AsMatmul())
    return gpu.matmuls.prepare(image, part.device, *matmul);
  return prepare(route.moves[index]);
}

Enqueue PartBuilder::prepare(const Moves &moves) {
  const ServiceKernels *services = moves.empty() ? nullptr : &gpu.getServices();
  return [this, services, &moves](cudaStream_t stream) {
    for (const Move &move : moves) {
      if (const auto *signal = std::get_if<Signal>(&move))
        services->signal(*signal, stream);
      else if (const auto *copy = std::get_if<Copy>(&move))
        services->copy(copy->destination, copy->source, copy->bytes, stream);
      else
        context.communicators.enqueue(part.device, std::get<Reduction>(move),
                                      stream);
    }
  };
}

void PartBuilder::enqueue(size_t index, cudaStream_t stream) const {
  if (!isJoinedToNext(index))
    attempt(index, [&] { commands[index](stream); });
}

StageGraph PartBuilder::capture(const std::vector<Task> &tasks) const {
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
  for (size_t index = 0; index < commands.size(); ++index) {
    Task task{[this, index](cudaStream_t stream) { enqueue(index, stream); },
              {}};
    if (index > 0 && isJoinedToNext(index - 1)) {
      task.after.push_back(index);
      task.operands = std::exchange(tasks.back().operands, {});
      tasks.back().workspace = {};
    }
    for (uint32_t earlier : part.commands[index]->after) {
      // A command has ended only once the last that is joined to it has.
      while (earlier + 1 < index && isJoinedToNext(earlier))
        ++earlier;
      task.after.push_back(earlier + 1);
    }
    if (!route.moves[index].empty() && !std::exchange(hasMetLink, true))
      task.after.push_back(0);
    noteMemory(image, part.commands[index]->operation, task);
    if (isChain) {
      task.after = {static_cast<uint32_t>(index)};
      task.workspace = {};
    }
    if (auto found = overflowing.find(index); found != overflowing.end()) {
      task.workspace = {};
      if (found != overflowing.begin())
        task.after.push_back(*std::prev(found) + 1);
    }
    tasks.push_back(std::move(task));
  }
  return capture(tasks);
}

StageGraph PartBuilder::buildTimed(protocol::Word *stamps) const {
  const ServiceKernels &services = gpu.getServices();
  Enqueue chain = [&](cudaStream_t stream) {
    rollCall(stream);
    services.stamp(stamps, stream);
    services.stamp(stamps + 1, stream);
    for (size_t index = 0; index < commands.size(); ++index) {
      enqueue(index, stream);
      services.stamp(stamps + 2 + index, stream);
    }
  };
  return capture({{chain, {}}});
}

} // namespace quipc::runtime::cuda
