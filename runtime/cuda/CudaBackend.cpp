// Runs each program as one CUDA graph.

#include "cuda/AttentionLibrary.h"
#include "cuda/Graph.h"
#include "cuda/InputRing.h"
#include "cuda/Kernels.h"
#include "cuda/MatmulLibrary.h"
#include "cuda/RunRing.h"

namespace quipc::runtime::cuda {
namespace {

/// What all of a trainer's executables share.
struct Context {
  int device;
  /// For set-up and capture. Idle between calls.
  Stream stream = createStream();
  MatmulLibrary matmuls{};
  AttentionLibrary attentions{stream.get()};
};

class CudaExecutable final : public Executable {
public:
  CudaExecutable(Context &context, const Image &image)
      : context(context), image(image),
        kernels(*image.artifact, context.device),
        graphs(image.artifact->programs.size()),
        inputs(image.segment(fb::SegmentKind::Inputs)), runs(image) {
    for (size_t index = 0; index < graphs.size(); ++index) {
      const std::string &name = image.artifact->programs[index]->name;
      if (name == stepProgram || name == refreshProgram)
        graphFor(index);
    }
  }

  std::shared_ptr<Completion> run(const Request &request) override {
    DeviceScope scope(context.device);
    cudaGraphExec_t graph = graphFor(request.program);
    auto *stream = static_cast<cudaStream_t>(request.stream);
    runs.begin(request.settings, stream);
    inputs.enqueue(request.inputs, stream);
    check(cudaGraphLaunch(graph, stream), "launch the graph");
    return runs.end(stream);
  }

private:
  cudaGraphExec_t graphFor(size_t program) {
    if (!graphs[program])
      graphs[program] =
          buildGraph(*image.artifact->programs[program], context.stream.get(),
                     [&](const fb::OperationUnion &operation) {
                       return prepare(operation);
                     });
    return graphs[program].get();
  }

  Enqueue prepare(const fb::OperationUnion &operation) {
    if (const fb::LaunchT *launch = operation.AsLaunch())
      return kernels.prepare(image, *launch);
    if (const fb::MatmulT *matmul = operation.AsMatmul())
      return context.matmuls.prepare(image, *matmul);
    return context.attentions.prepare(image, *operation.AsAttention());
  }

  Context &context;
  Image image;
  Kernels kernels;
  std::vector<GraphExec> graphs;
  InputRing inputs;
  /// Last, so that queued runs finish before anything else is destroyed.
  RunRing runs;
};

class CudaBackend final : public Backend {
public:
  explicit CudaBackend(int device) : context{device} {}

  Memory allocate(size_t bytes) override {
    DeviceScope scope(context.device);
    Memory memory = allocateOnDevice(bytes);
    check(cudaMemsetAsync(memory.get(), 0, bytes, context.stream.get()),
          "zero memory");
    check(cudaStreamSynchronize(context.stream.get()), "zero memory");
    return memory;
  }

  bool canAddress(const void *pointer) override {
    DeviceScope scope(context.device);
    cudaPointerAttributes attributes{};
    check(cudaPointerGetAttributes(&attributes, pointer), "examine a pointer");
    return attributes.type == cudaMemoryTypeManaged ||
           (attributes.type == cudaMemoryTypeDevice &&
            attributes.device == context.device);
  }

  std::unique_ptr<Executable> load(const Image &image) override {
    DeviceScope scope(context.device);
    return std::make_unique<CudaExecutable>(context, image);
  }

private:
  Context context;
};

} // namespace
} // namespace quipc::runtime::cuda

quipc::runtime::Backend *quipcCreateBackend(int device) {
  using namespace quipc::runtime;
  int count = 0;
  cuda::check(cudaGetDeviceCount(&count), "find a CUDA device");
  requireArgument(device >= 0 && device < count, "cuda:", device,
                  " does not exist: the number of devices is ", count);
  cuda::check(cudaInitDevice(device, 0, 0), "use cuda:", device);
  cuda::DeviceScope scope(device);
  return new cuda::CudaBackend(device);
}
