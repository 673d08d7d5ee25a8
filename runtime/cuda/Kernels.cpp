#include "cuda/Kernels.h"

namespace quipc::runtime::cuda {
namespace {

constexpr uint32_t ptxArch = 80;

uint32_t archOf(int device) {
  int major = 0, minor = 0;
  check(
      cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device),
      "query cuda:", device);
  check(
      cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device),
      "query cuda:", device);
  return 10 * major + minor;
}

const void *chooseCode(const fb::CodeObjectT &code, uint32_t compiledArch,
                       int device) {
  uint32_t arch = archOf(device);
  if (arch / 10 == compiledArch / 10 && arch >= compiledArch)
    return code.binary.data();
  if (arch >= ptxArch && !code.ptx.empty())
    return code.ptx.c_str();
  throw Error(QUIPC_DEVICE_ERROR, "the artifact was compiled for sm_",
              compiledArch, " and cuda:", device, " is sm_", arch,
              arch >= ptxArch ? ": compile it again for this card"
                              : ": quipc needs sm_80 or newer");
}

} // namespace

Kernels::Kernels(const fb::ArtifactT &artifact, int device) {
  for (const auto &code : artifact.code_objects) {
    cudaLibrary_t library = nullptr;
    check(cudaLibraryLoadData(&library,
                              chooseCode(*code, artifact.gpu_arch, device),
                              nullptr, nullptr, 0, nullptr, nullptr, 0),
          "load the kernels");
    libraries.emplace_back(library);
  }
  for (const auto &kernel : artifact.kernels)
    check(cudaLibraryGetKernel(&functions.emplace_back(),
                               libraries[kernel->code_object].get(),
                               kernel->symbol.c_str()),
          "load kernel '", kernel->symbol, "'");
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
    check(cudaLaunchKernel(functions[launch.kernel], dim3(kernel.blocks),
                           dim3(kernel.threads), parameters.data(), 0, stream),
          "launch kernel '", kernel.symbol, "'");
  };
}

} // namespace quipc::runtime::cuda
