#include "cuda/Kernels.h"

#include "cuda/Edges.h"

namespace quipc::runtime::cuda {

unsigned capabilityOf(int device) {
  return 10 * attributeOf(device, cudaDevAttrComputeCapabilityMajor) +
         attributeOf(device, cudaDevAttrComputeCapabilityMinor);
}

void unloadLibrary(CUlibrary library) {
  QUIPC_DRIVER(cuLibraryUnload)(library);
}

Library loadLibrary(const void *code) {
  CUlibrary library = nullptr;
  checkDriver(QUIPC_DRIVER(cuLibraryLoadData)(&library, code, nullptr, nullptr,
                                              0, nullptr, nullptr, 0),
              "load the kernels");
  return Library(library);
}

Library loadPortableCode(std::string_view name, int device) {
  const void *cubin =
      findOwnCode(fb::concat(name, "_sm_", capabilityOf(device) / 10 * 10));
  return loadLibrary(cubin ? cubin
                           : findOwnCode(fb::concat(name, "_compute_",
                                                    target::kLeastCapability)));
}

cudaKernel_t findKernel(const Library &library, const char *symbol) {
  CUkernel kernel = nullptr;
  checkDriver(QUIPC_DRIVER(cuLibraryGetKernel)(&kernel, library.get(), symbol),
              fb::concat("load kernel '", symbol, "'"));
  return kernel;
}

void reserveSharedMemory(cudaKernel_t kernel, uint32_t bytes, int device) {
  checkDriver(
      QUIPC_DRIVER(cuKernelSetAttribute)(
          CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
          static_cast<int>(bytes), kernel, device),
      fb::concat("reserve ", bytes, " bytes of shared memory for a kernel"));
}

void Launch::enqueue(void **parameters, cudaStream_t stream) const {
  if (blocks == 0)
    return;
  // A capture turns this into programmatic edges from the kernels before it.
  CUlaunchAttribute startEarly{};
  startEarly.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
  startEarly.value.programmaticStreamSerializationAllowed = 1;
  CUlaunchConfig config{
      blocks,      1,
      1,           threads,
      1,           1,
      sharedBytes, stream,
      &startEarly, awaitsProducers && hasEdgeData() ? 1U : 0U};
  checkDriver(
      QUIPC_DRIVER(cuLaunchKernelEx)(
          &config, reinterpret_cast<CUfunction>(kernel), parameters, nullptr),
      "launch a kernel");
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
  unsigned arch = capabilityOf(device);
  usesCubins = target::runsCubin(arch, artifact.gpu_arch);
  auto load = [&](uint32_t number) {
    const fb::CodeObjectT &code = *artifact.code_objects[number];
    if (!usesCubins && (arch < target::kLeastCapability || code.ptx.empty()))
      throw Error(QUIPC_DEVICE_ERROR, "the artifact was compiled for sm_",
                  artifact.gpu_arch, " and cuda:", device, " is sm_", arch,
                  arch >= target::kLeastCapability
                      ? ": compile it again for this card"
                      : ": quipc needs sm_80 or newer");
    if (!libraries[number])
      libraries[number] = usesCubins ? loadLibrary(code.binary.data())
                                     : loadLibrary(code.ptx.c_str());
  };
  for (const auto &kernel : artifact.kernels) {
    load(kernel->code_object);
    if (kernel->epilogue && target::getGeneration(arch).hasOwnKernels)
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
