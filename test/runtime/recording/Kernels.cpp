// Stands in for CUDA's modules, and runs their kernels on the host.

#include "../../cards/Cubin.h"
#include "Objects.h"
#include "cuda/ServiceArguments.h"
#include "links/Protocol.h"

#include <algorithm>
#include <bit>
#include <chrono>
#include <cstring>
#include <dlfcn.h>
#include <list>
#include <map>
#include <sstream>
#include <thread>

namespace quipc::recording {
namespace {

namespace protocol = runtime::protocol;
using runtime::Copy;
using runtime::cuda::ErrandRing;
using runtime::cuda::errandsOfRun;

struct Library : Object {
  const void *code = nullptr;
  std::list<Kernel> kernels;
};

const std::map<std::string, size_t> testOperandCounts{
    {"linger", 1}, {"learn", 2}, {"add", 3}};

Work copyKernel(void **arguments) {
  auto [destination, source, bytes] = argument<Copy>(arguments, 0);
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

void runErrand(Copy copy, int gpu) {
  if (copy.bytes == 0)
    return;
  int from = ownerOf(copy.source, copy.bytes),
      to = ownerOf(copy.destination, copy.bytes);
  if (std::max(from, to) != gpu || (from != to && std::min(from, to) != host))
    misuse("an errand on memory that is not this GPU's own, or pinned");
  std::memcpy(copy.destination, copy.source, copy.bytes);
}

Work beginKernel(const CUlaunchConfig &config, void **arguments) {
  auto ring = argument<ErrandRing>(arguments, 0);
  if (ownerOf(ring.errands) != host)
    misuse("errands outside pinned memory");
  useMemory(ring.next);
  return [=, gpu = currentGpu(), blocks = config.gridDimX] {
    for (unsigned block = 0; block < blocks; ++block)
      runErrand(ring.errands[*ring.next * errandsOfRun + block].copy, gpu);
  };
}

Work endKernel(void **arguments) {
  auto ring = argument<ErrandRing>(arguments, 0);
  useMemory(ring.next);
  return [=, gpu = currentGpu()] {
    auto [first, status, bytes] = ring.report;
    runErrand({static_cast<char *>(first) + *ring.next * ring.reportStride,
               status, bytes},
              gpu);
    *ring.next = (*ring.next + 1) % ring.slots;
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
  std::vector<void *> operands(testOperandCounts.at(name));
  for (size_t index = 0; index < operands.size(); ++index)
    useMemory(operands[index] = argument<void *>(arguments, index));
  auto *function = reinterpret_cast<void (*)(void *const *, int64_t, int64_t)>(
      dlsym(library, name.c_str()));
  return [=] { function(operands.data(), 0, 1); };
}

/// Logs each 8 bytes of its parameters that are not zero: as an address, or as
/// two 32-bit numbers. The cubin says how large they are.
Work compiledKernel(const Kernel &kernel, const CUlaunchConfig &config,
                    void **arguments) {
  std::ostringstream line;
  line << kernel.name << " <<<" << config.gridDimX << ", " << config.blockDimX
       << ", " << config.sharedMemBytes << (config.numAttrs ? ", early" : "")
       << ">>>";
  for (size_t bytes :
       test::readParameters(peek<Library>(kernel.library).code, kernel.name)) {
    const auto *parameter = static_cast<const char *>(*arguments++);
    for (size_t at = 0; at < bytes; at += sizeof(void *)) {
      uint64_t word = 0;
      std::memcpy(&word, parameter + at, std::min(sizeof word, bytes - at));
      std::string text = describeAddress(std::bit_cast<void *>(word));
      if (text.empty())
        text = std::to_string(word & 0xFFFFFFFF) + "," +
               std::to_string(word >> 32);
      if (word != 0)
        line << " " << (bytes > sizeof word ? std::to_string(at) + ":" : "")
             << text;
    }
  }
  return [text = line.str()] { logLaunch(text); };
}

Work findWork(const Kernel &kernel, const CUlaunchConfig &config,
              void **arguments) {
  const std::string &name = kernel.name;
  return name == "quipc_copy"        ? copyKernel(arguments)
         : name == "quipc_begin_run" ? beginKernel(config, arguments)
         : name == "quipc_end_run"   ? endKernel(arguments)
         : name == "quipc_signal"    ? signalKernel(arguments)
         : name == "quipc_stamp"     ? stampKernel(arguments)
         : testOperandCounts.contains(name)
             ? testKernel(name, arguments)
             : compiledKernel(kernel, config, arguments);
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
CUresult cuLibraryLoadData(CUlibrary *library, const void *code, CUjit_option *,
                           void **, unsigned, CUlibraryOption *, void **,
                           unsigned) {
  if (!create<Library>(library))
    return driver(false);
  use<Library>(*library).code = code;
  return CUDA_SUCCESS;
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
  const auto &kernel = *reinterpret_cast<const Kernel *>(function);
  use(kernel.library);
  return driver(enqueue(config->hStream, findWork(kernel, *config, arguments)));
}
/// Holds it to the driver's documented rules, and keeps all that it is given.
CUresult cuTensorMapEncodeTiled(
    CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *data,
    const cuuint64_t *extents, const cuuint64_t *strides, const cuuint32_t *box,
    const cuuint32_t *steps, CUtensorMapInterleave interleave,
    CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion,
    CUtensorMapFloatOOBfill fill) {
  useMemory(data);
  auto pair = [](uint64_t low, uint64_t high) { return low | high << 32; };
  *map = {{std::bit_cast<uint64_t>(data), pair(type, swizzle),
           pair(interleave, promotion), pair(fill, rank)}};
  bool isValid = std::bit_cast<uintptr_t>(map) % 64 == 0 &&
                 map->opaque[0] % 16 == 0 && rank <= 5;
  for (size_t axis = 0; isValid && axis < rank; ++axis) {
    uint64_t stride = axis == 0 ? 0 : strides[axis - 1];
    isValid = stride % 16 == 0 && box[axis] <= 256 && steps[axis] == 1;
    map->opaque[4 + 2 * axis] = pair(extents[axis], box[axis]);
    map->opaque[5 + 2 * axis] = stride;
  }
  return driver(isValid && !failsNow());
}

} // extern "C"
// NOLINTEND(readability-identifier-naming)
