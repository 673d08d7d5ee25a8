// Stands in for CUDA's modules, and runs their kernels on the host.

#include "Objects.h"
#include "links/Protocol.h"

#include <chrono>
#include <cstring>
#include <dlfcn.h>
#include <list>
#include <map>
#include <thread>

namespace quipc::recording {
namespace {

namespace protocol = runtime::protocol;

struct Library : Object {
  std::list<Kernel> kernels;
};

Work copyKernel(void **arguments) {
  auto *destination = argument<void *>(arguments, 0);
  auto *source = argument<void *>(arguments, 1);
  auto bytes = argument<size_t>(arguments, 2);
  int from = ownerOf(source, bytes), to = ownerOf(destination, bytes);
  if (!canRead(currentGpu(), from) || (to != currentGpu() && to != host))
    misuse("a copy kernel on memory that it cannot address");
  bool isPeer = from != currentGpu() && from != host;
  return [=] {
    tally().peerReads += isPeer;
    if (isPeer && faults().peersHang)
      std::this_thread::sleep_for(std::chrono::hours(1));
    if (isPeer ? faults().peersReadZeros
               : from == host && faults().hostReadsZeros)
      std::memset(destination, 0, bytes);
    else
      std::memcpy(destination, source, bytes);
  };
}

Work signalKernel(void **arguments) {
  auto action = argument<protocol::Action>(arguments, 0);
  auto link = argument<protocol::Link>(arguments, 1);
  if (ownerOf(link.board) != host ||
      (link.counters && ownerOf(link.counters) != host))
    misuse("counters outside pinned memory");
  if (link.values)
    useMemory(link.values);
  return [=] { protocol::perform(action, link); };
}

Work stampKernel(void **arguments) {
  auto *stamp = argument<protocol::Word *>(arguments, 0);
  useMemory(stamp);
  return [=] {
    *stamp = std::chrono::steady_clock::now().time_since_epoch().count();
  };
}

/// Runs the CPU's kernel of the same name.
Work testKernel(const std::string &name, void **arguments) {
  static void *library = dlopen(QUIPC_TEST_KERNELS, RTLD_NOW);
  static const std::map<std::string, size_t> operandCounts{
      {"linger", 1}, {"learn", 2}, {"add", 3}};
  std::vector<void *> operands(operandCounts.at(name));
  for (size_t index = 0; index < operands.size(); ++index)
    useMemory(operands[index] = argument<void *>(arguments, index));
  auto *function = reinterpret_cast<void (*)(void *const *, int64_t, int64_t)>(
      dlsym(library, name.c_str()));
  return [=] { function(operands.data(), 0, 1); };
}

} // namespace
} // namespace quipc::recording

using namespace quipc::recording;

// NOLINTBEGIN(readability-identifier-naming): NVIDIA's names.
extern "C" {

cudaError_t
cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned,
                                 unsigned long long,
                                 cudaDriverEntryPointQueryResult *) {
  *function = dlsym(RTLD_DEFAULT, (name + std::string("_v2")).c_str());
  if (!*function)
    *function = dlsym(RTLD_DEFAULT, name);
  return cudaSuccess;
}
cudaError_t cudaDriverGetVersion(int *version) {
  *version = CUDA_VERSION;
  return cudaSuccess;
}
CUresult cuGetErrorString(CUresult, const char **text) {
  *text = "a planted fault";
  return CUDA_SUCCESS;
}
CUresult cuLibraryLoadData(CUlibrary *library, const void *, CUjit_option *,
                           void **, unsigned, CUlibraryOption *, void **,
                           unsigned) {
  return driver(create<Library>(library));
}
CUresult cuLibraryUnload(CUlibrary library) {
  destroy(library);
  return CUDA_SUCCESS;
}
CUresult cuLibraryGetKernel(CUkernel *kernel, CUlibrary handle,
                            const char *name) {
  auto &library = use<Library>(handle);
  library.kernels.push_back({&library, name});
  *kernel = reinterpret_cast<CUkernel>(&library.kernels.back());
  return driver(!failsNow());
}
CUresult cuKernelSetAttribute(CUfunction_attribute, int, CUkernel kernel,
                              CUdevice gpu) {
  if (reinterpret_cast<Kernel *>(kernel)->library->gpu != gpu)
    misuse("another GPU's kernel");
  return driver(!failsNow());
}
CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function,
                          void **arguments, void **) {
  const auto &[library, name] = *reinterpret_cast<const Kernel *>(function);
  use(library);
  return driver(enqueue(config->hStream,
                        name == "quipc_copy"     ? copyKernel(arguments)
                        : name == "quipc_signal" ? signalKernel(arguments)
                        : name == "quipc_stamp" ? stampKernel(arguments)
                                                : testKernel(name, arguments)));
}

} // extern "C"
// NOLINTEND(readability-identifier-naming)
