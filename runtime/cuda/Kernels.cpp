#include "cuda/Kernels.h"

#include "cuda/Arguments.h"
#include "cuda/Edges.h"

#include <algorithm>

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

Kernels::Kernels(const fb::ArtifactT &artifact, int device, int spareSms)
    : device(device), libraries(artifact.code_objects.size()) {
  unsigned arch = capabilityOf(device);
  bool usesCubins = target::runsCubin(arch, artifact.gpu_arch);
  int allSms = attributeOf(device, cudaDevAttrMultiProcessorCount);
  auto sms = static_cast<unsigned>(std::max(allSms - spareSms, allSms / 2));
  for (const auto &kernel : artifact.kernels) {
    Launch &launch = launches.emplace_back();
    const fb::CodeObjectT &code = *artifact.code_objects[kernel->code_object];
    if ((code.is_specific && arch != artifact.gpu_arch) ||
        (usesCubins && code.binary.empty()))
      continue;
    if (!usesCubins && (arch < target::kLeastCapability || code.ptx.empty()))
      throw describeMismatch(artifact);
    Library &library = libraries[kernel->code_object];
    if (!library)
      library = usesCubins ? loadLibrary(code.binary.data())
                           : loadLibrary(code.ptx.c_str());
    launch = {findKernel(library, kernel->symbol.c_str()), kernel->blocks,
              kernel->threads, kernel->shared_bytes,
              usesCubins && kernel->awaits_producers};
    if (unsigned cluster = kernel->resident_cluster)
      launch.blocks =
          std::min(launch.blocks, std::max(sms / cluster, 1U) * cluster);
    // Static shared memory counts towards the default limit too.
    if (launch.sharedBytes != 0)
      reserveSharedMemory(launch.kernel, launch.sharedBytes, device);
  }
}

Error Kernels::describeMismatch(const fb::ArtifactT &artifact) const {
  unsigned arch = capabilityOf(device);
  return Error(QUIPC_DEVICE_ERROR, "the artifact was compiled for sm_",
               artifact.gpu_arch, " and cuda:", device, " is sm_", arch,
               arch >= target::kLeastCapability
                   ? ": compile it again for this card"
                   : ": quipc needs sm_80 or newer");
}

Enqueue Kernels::prepare(const Image &image, const fb::LaunchT &launch) const {
  if (!canRun(launch))
    throw describeMismatch(*image.artifact);
  std::vector<uint8_t> arguments;
  std::vector<void *> pointers;
  if (launch.arguments) {
    arguments = fillArguments(image, launch);
    for (uint32_t operand : launch.arguments->passed)
      pointers.push_back(image.address(launch.operands[operand]));
  } else {
    for (const fb::Region &operand : launch.operands)
      pointers.push_back(image.address(operand));
  }
  return [kernel = launches[launch.kernel], arguments = std::move(arguments),
          pointers = std::move(pointers)](cudaStream_t stream) mutable {
    std::vector<void *> parameters;
    if (!arguments.empty())
      parameters.push_back(arguments.data());
    for (void *&pointer : pointers)
      parameters.push_back(static_cast<void *>(&pointer));
    kernel.enqueue(parameters.data(), stream);
  };
}

} // namespace quipc::runtime::cuda
