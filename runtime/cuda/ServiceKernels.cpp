#include "cuda/ServiceKernels.h"

#include "ServiceSource.h"

#include <algorithm>
#include <nvrtc.h>

namespace quipc::runtime::cuda {
namespace {

constexpr size_t copyThreads = 256, bytesPerThread = 64;
/// Enough loads in flight to fill NVLink, while compute keeps most of the GPU.
constexpr size_t mostCopyBlocks = 128;

size_t blocksFor(size_t bytes) {
  return std::max<size_t>(bytes / (copyThreads * bytesPerThread), 1);
}

void checkNvrtc(nvrtcResult result) {
  if (result != NVRTC_SUCCESS)
    throw Error(QUIPC_DEVICE_ERROR, "cannot compile the runtime's kernels: ",
                nvrtcGetErrorString(result));
}

void destroyProgram(nvrtcProgram program) { nvrtcDestroyProgram(&program); }

std::string compileToPtx() {
  nvrtcProgram created = nullptr;
  checkNvrtc(nvrtcCreateProgram(&created, serviceSource, "ServiceKernels.cu", 0,
                                nullptr, nullptr));
  Owned<nvrtcProgram, destroyProgram> program(created);
  std::array options{"--std=c++17", "--gpu-architecture=compute_80",
                     "--device-as-default-execution-space"};
  checkNvrtc(nvrtcCompileProgram(created, options.size(), options.data()));
  size_t bytes = 0;
  checkNvrtc(nvrtcGetPTXSize(created, &bytes));
  std::string ptx(bytes, '\0');
  checkNvrtc(nvrtcGetPTX(created, ptx.data()));
  return ptx;
}

const char *getPtx() {
  static const std::string ptx = compileToPtx();
  return ptx.c_str();
}

void launch(cudaKernel_t kernel, size_t blocks, size_t threads,
            cudaStream_t stream, auto... arguments) {
  std::array parameters{static_cast<void *>(&arguments)...};
  cudaLaunchConfig_t config{dim3(blocks), dim3(threads), 0, stream, nullptr, 0};
  check(cudaLaunchKernelExC(&config, kernel, parameters.data()),
        "launch one of the runtime's kernels");
}

} // namespace

ServiceKernels::ServiceKernels()
    : library(loadLibrary(getPtx())),
      signalKernel(findKernel(library, "quipc_signal")),
      copyKernel(findKernel(library, "quipc_copy")),
      fillKernel(findKernel(library, "quipc_fill")),
      stampKernel(findKernel(library, "quipc_stamp")) {}

void ServiceKernels::signal(Signal signal, cudaStream_t stream) const {
  launch(signalKernel, 1, 1, stream, signal.action, signal.link);
}

void ServiceKernels::copy(void *destination, const void *source, size_t bytes,
                          cudaStream_t stream) const {
  launch(copyKernel, std::min(blocksFor(bytes), mostCopyBlocks), copyThreads,
         stream, destination, source, bytes);
}

cudaGraphNode_t ServiceKernels::addFill(cudaGraph_t graph,
                                        std::span<const cudaGraphNode_t> after,
                                        cudaMemsetParams memset) const {
  size_t bytes = memset.width * memset.elementSize;
  unsigned word = memset.elementSize == 1   ? (memset.value & 0xFF) * 0x01010101
                  : memset.elementSize == 2 ? (memset.value & 0xFFFF) * 0x10001
                                            : memset.value;
  std::array<void *, 4> parameters{static_cast<void *>(&memset.dst),
                                   &memset.pitch, &bytes, &word};
  cudaKernelNodeParams fill{
      fillKernel,        dim3(blocksFor(bytes), memset.height),
      dim3(copyThreads), 0,
      parameters.data(), nullptr};
  cudaGraphNode_t node = nullptr;
  check(cudaGraphAddKernelNode(&node, graph, after.data(), after.size(), &fill),
        "replace a memset");
  return node;
}

void ServiceKernels::stamp(protocol::Word *nanoseconds,
                           cudaStream_t stream) const {
  launch(stampKernel, 1, 1, stream, nanoseconds);
}

} // namespace quipc::runtime::cuda
