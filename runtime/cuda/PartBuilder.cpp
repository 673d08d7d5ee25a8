#include "cuda/PartBuilder.h"

#include <utility>

namespace quipc::runtime::cuda {

PartBuilder::PartBuilder(Context &context, const Image &image,
                         const Kernels &kernels, const Wiring &wiring,
                         const Program &program, size_t stage)
    : context(context), gpu(context.gpuOf(stage)), part(*program.parts[stage]),
      route(image, program, stage, wiring), rollCall(prepare(route.rollCall)),
      commands(part.commands.size()) {
  // Attention first, since its plans are built while products are timed.
  for (bool isAttention : {true, false})
    for (size_t index = 0; index < commands.size(); ++index)
      if ((part.commands[index]->operation.type == fb::Operation::Attention) ==
          isAttention)
        attempt(index,
                [&] { commands[index] = prepare(image, kernels, index); });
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

Enqueue PartBuilder::prepare(const Image &image, const Kernels &kernels,
                             size_t index) {
  const fb::OperationUnion &operation = part.commands[index]->operation;
  if (const fb::LaunchT *launch = operation.AsLaunch())
    return kernels.prepare(image, *launch);
  if (const fb::MatmulT *matmul = operation.AsMatmul())
    return gpu.matmuls.prepare(image, part.device, *matmul);
  if (const fb::AttentionT *attention = operation.AsAttention())
    return gpu.attentions.prepare(image, *attention);
  if (const fb::ConvolutionT *convolution = operation.AsConvolution())
    return gpu.convolutions.prepare(image, *convolution);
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
  attempt(index, [&] { commands[index](stream); });
}

GraphExec PartBuilder::capture(const std::vector<Task> &tasks) const {
  gpu.attentions.waitForPlans();
  return buildGraph(tasks, part.name, gpu.stream.get());
}

GraphExec PartBuilder::build() const {
  std::vector<Task> tasks{{rollCall, {}}};
  bool hasMetLink = false;
  for (size_t index = 0; index < commands.size(); ++index) {
    Task task{[this, index](cudaStream_t stream) { enqueue(index, stream); },
              {}};
    for (uint32_t earlier : part.commands[index]->after)
      task.after.push_back(earlier + 1);
    if (!route.moves[index].empty() && !std::exchange(hasMetLink, true))
      task.after.push_back(0);
    tasks.push_back(std::move(task));
  }
  return capture(tasks);
}

GraphExec PartBuilder::buildTimed(protocol::Word *stamps) const {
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
