#include "cuda/Kernels.h"

namespace quipc::runtime::cuda {
namespace {

constexpr uint32_t ptxArch = 80;

} // namespace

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

Kernels::Kernels(const fb::ArtifactT &artifact, int device) {
  uint32_t arch = 10 * attributeOf(device, cudaDevAttrComputeCapabilityMajor) +
                  attributeOf(device, cudaDevAttrComputeCapabilityMinor);
  usesCubins = arch / 10 == artifact.gpu_arch / 10 && arch >= artifact.gpu_arch;
  for (const auto &code : artifact.code_objects) {
    if (!usesCubins && (arch < ptxArch || code->ptx.empty()))
      throw Error(QUIPC_DEVICE_ERROR, "the artifact was compiled for sm_",
                  artifact.gpu_arch, " and cuda:", device, " is sm_", arch,
                  arch >= ptxArch ? ": compile it again for this card"
                                  : ": quipc needs sm_80 or newer");
    libraries.push_back(usesCubins ? loadLibrary(code->binary.data())
                                   : loadLibrary(code->ptx.c_str()));
  }
  for (const auto &kernel : artifact.kernels) {
    functions.push_back(
        findKernel(libraries[kernel->code_object], kernel->symbol.c_str()));
    // Static shared memory counts towards the default limit too.
    if (kernel->shared_bytes != 0)
      check(cudaKernelSetAttributeForDevice(
                functions.back(), cudaFuncAttributeMaxDynamicSharedMemorySize,
                static_cast<int>(kernel->shared_bytes), device),
            "reserve shared memory for '", kernel->symbol, "'");
  }
}

Enqueue Kernels::prepare(const Image &image, const fb::LaunchT &launch) const {
  return [&](cudaStream_t stream) {
    const fb::KernelT &kernel = *image.artifact->kernels[launch.kernel];
    if (kernel.blocks == 0)
      return;
    std::vector<void *> operands(launch.operands.size());
    std::vector<void *> parameters(operands.size());
    for (size_t index = 0; index < operands.size(); ++index) {
      operands[index] = image.address(launch.operands[index]);
      parameters[index] = static_cast<void *>(&operands[index]);
    }

    // A capture turns this into programmatic edges from the kernels before it.
    cudaLaunchAttribute startEarly{};
    startEarly.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    startEarly.val.programmaticStreamSerializationAllowed = 1;
    bool mayStartEarly = usesCubins && kernel.awaits_producers;
    cudaLaunchConfig_t config{dim3(kernel.blocks), dim3(kernel.threads),
                              kernel.shared_bytes, stream,
                              &startEarly,         mayStartEarly ? 1U : 0U};
    check(cudaLaunchKernelExC(&config, functions[launch.kernel],
                              parameters.data()),
          "launch kernel '", kernel.symbol, "'");
  };
}

} // namespace quipc::runtime::cuda
