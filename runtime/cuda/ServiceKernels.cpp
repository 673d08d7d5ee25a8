#include "cuda/ServiceKernels.h"

#include <algorithm>
#include <array>

namespace quipc::runtime::cuda {
namespace {

constexpr size_t copyThreads = 256, bytesPerThread = 64;
/// Enough loads in flight to fill NVLink, while compute keeps most of the GPU.
constexpr size_t mostCopyBlocks = 128;
constexpr size_t errandThreads = 1024;

size_t blocksFor(size_t bytes) {
  return std::max<size_t>(bytes / (copyThreads * bytesPerThread), 1);
}

void launch(cudaKernel_t kernel, unsigned blocks, unsigned threads,
            cudaStream_t stream, auto... arguments) {
  std::array parameters{static_cast<void *>(&arguments)...};
  Launch{kernel, blocks, threads}.enqueue(parameters.data(), stream);
}

} // namespace

ServiceKernels::ServiceKernels(int device)
    : library(loadPortableCode("services", device)),
      signalKernel(findKernel(library, "quipc_signal")),
      copyKernel(findKernel(library, "quipc_copy")),
      beginKernel(findKernel(library, "quipc_begin_run")),
      endKernel(findKernel(library, "quipc_end_run")),
      fillKernel(findKernel(library, "quipc_fill")),
      stampKernel(findKernel(library, "quipc_stamp")) {}

void ServiceKernels::signal(Signal signal, cudaStream_t stream) const {
  launch(signalKernel, 1, 1, stream, signal.action, signal.link);
}

void ServiceKernels::copy(Copy copy, cudaStream_t stream) const {
  launch(copyKernel, std::min(blocksFor(copy.bytes), mostCopyBlocks),
         copyThreads, stream, copy);
}

void ServiceKernels::beginRun(ErrandRing ring, cudaStream_t stream) const {
  launch(beginKernel, errandsOfRun, errandThreads, stream, ring);
}

void ServiceKernels::endRun(ErrandRing ring, cudaStream_t stream) const {
  launch(endKernel, 1, copyThreads, stream, ring);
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
  CUDA_KERNEL_NODE_PARAMS fill{.gridDimX =
                                   static_cast<unsigned>(blocksFor(bytes)),
                               .gridDimY = static_cast<unsigned>(memset.height),
                               .gridDimZ = 1,
                               .blockDimX = copyThreads,
                               .blockDimY = 1,
                               .blockDimZ = 1,
                               .kernelParams = parameters.data(),
                               .kern = fillKernel};
  cudaGraphNode_t node = nullptr;
  checkDriver(QUIPC_DRIVER(cuGraphAddKernelNode)(&node, graph, after.data(),
                                                 after.size(), &fill),
              "replace a memset");
  return node;
}

void ServiceKernels::stamp(protocol::Word *nanoseconds,
                           cudaStream_t stream) const {
  launch(stampKernel, 1, 1, stream, nanoseconds);
}

} // namespace quipc::runtime::cuda
