#include "cuda/CudnnLibrary.h"

namespace quipc::runtime::cuda {
namespace {

void checkCudnn(cudnnStatus_t status, const char *action) {
  if (status != CUDNN_STATUS_SUCCESS)
    throw Error(QUIPC_DEVICE_ERROR, "cuDNN cannot ", action, ": ",
                cudnnGetErrorString(status));
}

} // namespace

void *CudnnLibrary::constant(const std::vector<int32_t> &values) {
  Memory &held = constants[values];
  if (!held) {
    size_t bytes = values.size() * sizeof(int32_t);
    Memory memory = allocateOnDevice(bytes);
    copyAndWait(memory.get(), values.data(), bytes, setupStream);
    held = std::move(memory);
  }
  return held.get();
}

const std::shared_future<CudnnGraph> &
CudnnLibrary::planFor(const CudnnProblem &problem) {
  if (!handle) {
    cudnnHandle_t created = nullptr;
    checkCudnn(cudnnCreate(&created), "start");
    handle.reset(created);
  }
  std::shared_future<CudnnGraph> &plan = plans[problem];
  if (!plan.valid())
    plan = std::async(std::launch::async, [this, problem] {
      check(cudaSetDevice(device), "use cuda:", device);
      return CudnnGraph(handle.get(), problem);
    });
  return plan;
}

Enqueue CudnnLibrary::prepare(const Image &image, const CudnnCall &call,
                              void *workspace) {
  std::unordered_map<int64_t, void *> addresses;
  for (auto [port, view] : call.views)
    addresses[static_cast<int64_t>(port)] = image.address(*view);
  for (const auto &[port, values] : call.constants)
    addresses[static_cast<int64_t>(port)] = constant(values);
  return [this, &plan = planFor(call.problem).get(), addresses,
          workspace](cudaStream_t stream) {
    checkCudnn(cudnnSetStream(handle.get(), stream), "use a stream");
    plan.enqueue(handle.get(), addresses, workspace);
  };
}

} // namespace quipc::runtime::cuda
