// Stands in for CUDA's modules, and runs their kernels on the host.

#include "Objects.h"
#include "links/Protocol.h"

#include <chrono>
#include <cstring>
#include <dlfcn.h>
#include <list>
#include <map>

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

cudaError_t cudaLibraryLoadData(cudaLibrary_t *library, const void *,
                                cudaJitOption *, void **, unsigned,
                                cudaLibraryOption *, void **, unsigned) {
  return outcome(create<Library>(library));
}
cudaError_t cudaLibraryUnload(cudaLibrary_t library) {
  destroy(library);
  return cudaSuccess;
}
cudaError_t cudaLibraryGetKernel(cudaKernel_t *kernel, cudaLibrary_t handle,
                                 const char *name) {
  auto &library = use<Library>(handle);
  library.kernels.push_back({&library, name});
  *kernel = reinterpret_cast<cudaKernel_t>(&library.kernels.back());
  return outcome(!failsNow());
}
cudaError_t cudaKernelSetAttributeForDevice(cudaKernel_t kernel,
                                            cudaFuncAttribute, int, int gpu) {
  if (reinterpret_cast<Kernel *>(kernel)->library->gpu != gpu)
    misuse("another GPU's kernel");
  return outcome(!failsNow());
}
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config,
                                const void *function, void **arguments) {
  const auto &[library, name] = *static_cast<const Kernel *>(function);
  use(library);
  return outcome(enqueue(
      config->stream, name == "quipc_copy"     ? copyKernel(arguments)
                      : name == "quipc_signal" ? signalKernel(arguments)
                      : name == "quipc_stamp"  ? stampKernel(arguments)
                                               : testKernel(name, arguments)));
}

} // extern "C"
// NOLINTEND(readability-identifier-naming)
