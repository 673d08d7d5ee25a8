#include "cuda/Kernels.h"

namespace quipc::runtime::cuda {
namespace {

constexpr uint32_t ptxArch = 80;

} // namespace

uint32_t archOf(int device) {
  return 10 * attributeOf(device, cudaDevAttrComputeCapabilityMajor) +
         attributeOf(device, cudaDevAttrComputeCapabilityMinor);
}

Library loadLibrary(const void *code) {
  cudaLibrary_t library = nullptr;
  check(cudaLibraryLoadData(&library, code, nullptr, nullptr, 0, nullptr,
                            nullptr, 0),
        "load the kernels");
  return Library(library);
}

cudaKernel_t findKernel(const Library &library, const char *symbol) {
  cudaKernel_t kernel = nullptr;
  check(cudaLibraryGetKernel(&kernel, library.get(), symbol), "load kernel '",
        symbol, "'");
  return kernel;
}

void reserveSharedMemory(cudaKernel_t kernel, uint32_t bytes, int device) {
  check(cudaKernelSetAttributeForDevice(
            kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
            static_cast<int>(bytes), device),
        "reserve ", bytes, " bytes of shared memory for a kernel");
}

void Launch::enqueue(void **parameters, cudaStream_t stream) const {
  if (blocks == 0)
    return;
  // A capture turns this into programmatic edges from the kernels before it.
  cudaLaunchAttribute startEarly{};
  startEarly.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  startEarly.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{dim3(blocks), dim3(threads),
                            sharedBytes,  stream,
                            &startEarly,  awaitsProducers ? 1U : 0U};
  check(cudaLaunchKernelExC(&config, kernel, parameters), "launch a kernel");
}

void Launch::enqueue(std::vector<void *> parameters,
                     std::vector<void *> operands, cudaStream_t stream) const {
  for (void *&operand : operands)
    parameters.push_back(static_cast<void *>(&operand));
  enqueue(parameters.data(), stream);
}

std::vector<void *> addressesOf(const Image &image, const fb::LaunchT &launch) {
  std::vector<void *> addresses;
  addresses.reserve(launch.operands.size());
  for (const fb::Region &operand : launch.operands)
    addresses.push_back(image.address(operand));
  return addresses;
}

Kernels::Kernels(const fb::ArtifactT &artifact, int device)
    : libraries(artifact.code_objects.size()) {
  uint32_t arch = archOf(device);
  usesCubins = arch / 10 == artifact.gpu_arch / 10 && arch >= artifact.gpu_arch;
  auto load = [&](uint32_t number) {
    const fb::CodeObjectT &code = *artifact.code_objects[number];
    if (!usesCubins && (arch < ptxArch || code.ptx.empty()))
      throw Error(QUIPC_DEVICE_ERROR, "the artifact was compiled for sm_",
                  artifact.gpu_arch, " and cuda:", device, " is sm_", arch,
                  arch >= ptxArch ? ": compile it again for this card"
                                  : ": quipc needs sm_80 or newer");
    if (!libraries[number])
      libraries[number] = usesCubins ? loadLibrary(code.binary.data())
                                     : loadLibrary(code.ptx.c_str());
  };
  for (const auto &kernel : artifact.kernels) {
    load(kernel->code_object);
    if (kernel->epilogue && arch == hopperArch)
      load(kernel->epilogue->code_object);
    functions.push_back(find(kernel->code_object, kernel->symbol));
    // Static shared memory counts towards the default limit too.
    if (kernel->shared_bytes != 0)
      reserveSharedMemory(functions.back(), kernel->shared_bytes, device);
  }
}

cudaKernel_t Kernels::find(uint32_t codeObject,
                           const std::string &symbol) const {
  return findKernel(libraries[codeObject], symbol.c_str());
}

Enqueue Kernels::prepare(const Image &image, const fb::LaunchT &launch) const {
  return [&](cudaStream_t stream) {
    const fb::KernelT &kernel = *image.artifact->kernels[launch.kernel];
    Launch{functions[launch.kernel], kernel.blocks, kernel.threads,
           kernel.shared_bytes, usesCubins && kernel.awaits_producers}
        .enqueue({}, addressesOf(image, launch), stream);
  };
}

} // namespace quipc::runtime::cuda
