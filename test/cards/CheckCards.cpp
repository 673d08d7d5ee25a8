// Holds artifacts against the cards that they were compiled for, which need not
// be present: cuDNN must have a plan for each call within its workspace, and
// each kernel must be within the card's limits.
//
// Usage: quipc-check-cards ARTIFACT...

#include "Cubin.h"
#include "core/Error.h"
#include "cuda/CudnnGraph.h"
#include "quipc/Format/Layout.h"
#include "quipc/Format/Verifier.h"
#include "quipc/Target/Cards.h"

#include <cuda_runtime_api.h>
#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>
#include <set>

namespace quipc::test {
namespace {

using namespace runtime::cuda;

constexpr int64_t registersPerBlock = 65536, threadsPerBlock = 1024;
constexpr int64_t threadsPerWarp = 32, registerGranule = 8;
/// The driver's own, which cubins count from sm_90 on.
constexpr int64_t reservedSharedBytes = 1024;

unsigned posedCapability = 0;

std::string describeToCudnn(const target::Card &card) {
  return nlohmann::json{
      {"deviceVer", card.capability * 10},
      {"deviceName", card.name},
      {"multiProcessorCount", card.limits.multiprocessors},
      {"maxSharedMemoryPerBlockOptin", card.limits.sharedBytes},
      {"maxThreadsPerSM", card.limits.threads},
      {"maxCtasPerSM", card.limits.blocks},
      {"totalGlobalMem", card.mebibytes << 20},
      {"warpSize", threadsPerWarp},
      {"maxThreadsPerBlock", threadsPerBlock},
      {"regsPerBlock", registersPerBlock},
      {"maxRegistersPerSM", registersPerBlock},
      {"maxSharedMemoryPerBlock", 48 << 10},
      {"reservedSharedMemoryPerBlock", reservedSharedBytes},
      {"oversizedSharedMemoryPerBlock", 0},
      {"maxBlockSize", {threadsPerBlock, threadsPerBlock, 64}},
      {"maxGridSize", {INT32_MAX, UINT16_MAX, UINT16_MAX}},
      {"supportCoopLaunch", 1},
      {"driverVer", CUDART_VERSION},
      // cuDNN wants these too. They are about an A100's.
      {"l2CacheSize", 40 << 20},
      {"memoryBusWidth", 5120},
      {"memClockRateKHz", 1500000},
      {"smClockRateKHz", 1700000},
      {"smCountOrigin", 0},
      {"pciDeviceId", 0},
      {"cudaDeviceId", 0},
      {"isTccDriver", 0}}
      .dump();
}

/// cuDNN's kernels take the scale and the rate of dropout as arguments.
CudnnProblem findLike(CudnnProblem problem) {
  if (auto *attention = std::get_if<AttentionOptions>(&problem.options)) {
    attention->scale = attention->dropout = 0;
    problem.deterministic &= problem.ports.contains(Port::GradOutput);
  }
  return problem;
}

class Checker {
public:
  void check(const std::string &path) {
    std::ifstream file(path, std::ios::binary);
    std::string bytes(std::istreambuf_iterator<char>(file), {}), defect;
    auto artifact = fb::readArtifact(bytes.data(), bytes.size(), defect);
    auto found = artifact
                     ? target::findCard(fb::concat("sm_", artifact->gpu_arch))
                     : std::nullopt;
    if (!found)
      return fail(path, "it is no artifact for a GPU. " + defect);
    card = *found;
    posedCapability = card.capability;
    for (const auto &kernel : artifact->kernels)
      if (const auto &code = *artifact->code_objects[kernel->code_object];
          !code.binary.empty())
        checkKernel(path + ", " + kernel->symbol, code, *kernel);
    for (const auto &program : artifact->programs)
      for (const auto &command : program->commands)
        checkCommand(path, *command, artifact->deterministic);
  }

  void checkCommand(const std::string &path, const fb::CommandT &command,
                    bool deterministic) {
    std::string place = path + ", " + command.label;
    if (const auto *call = command.operation.AsAttention())
      checkCall(place, describeCall(*call, deterministic).problem, attentions);
    if (const auto *call = command.operation.AsConvolution())
      checkCall(place, describeCall(*call, deterministic).problem,
                convolutions);
    if (const auto *choice = command.operation.AsChoice())
      for (const auto &alternative : choice->alternatives)
        for (const auto &step : alternative->steps)
          checkCommand(path, *step, deterministic);
  }

  bool report() const {
    std::cout << card.name << " (sm_" << card.capability
              << "): " << kernels.size() << " kernels, " << attentions.size()
              << " attention passes, " << convolutions.size()
              << " convolution passes, " << failures << " failures\n";
    return failures == 0;
  }

private:
  using Problems = std::set<std::pair<unsigned, CudnnProblem>>;

  void fail(const std::string &place, const std::string &reason) {
    ++failures;
    std::cout << place << ": " << reason << "\n";
  }

  void checkKernel(const std::string &place, const fb::CodeObjectT &code,
                   const fb::KernelT &kernel) {
    int64_t threads = kernel.threads, dynamicBytes = kernel.shared_bytes;
    kernels.insert(code.binary);
    auto [registers, staticBytes] =
        readResources(code.binary.data(), kernel.symbol);
    if (card.getGeneration().startsEarly)
      staticBytes = std::max<int64_t>(staticBytes - reservedSharedBytes, 0);
    int64_t allRegisters =
        fb::divideUp(threads, threadsPerWarp) * threadsPerWarp *
        fb::divideUp(registers, registerGranule) * registerGranule;
    if (registers == 0 || allRegisters > registersPerBlock ||
        threads > threadsPerBlock ||
        staticBytes + dynamicBytes > card.limits.sharedBytes)
      fail(place,
           fb::concat("the card cannot launch ", threads, " threads with ",
                      registers, " registers each and ",
                      staticBytes + dynamicBytes, " bytes of shared memory"));
  }

  void checkCall(const std::string &place, const CudnnProblem &problem,
                 Problems &seen) {
    if (!seen.emplace(card.capability, findLike(problem)).second)
      return;
    try {
      uint64_t needed =
          CudnnGraph(describeToCudnn(card), problem).getWorkspaceBytes();
      if (needed > problem.reservedBytes)
        fail(place,
             fb::concat("cuDNN needs ", needed,
                        " bytes of workspace, and the artifact reserves ",
                        problem.reservedBytes));
    } catch (const runtime::Error &error) {
      fail(place, error.what());
    }
  }

  target::Card card;
  std::set<std::vector<uint8_t>> kernels;
  Problems attentions, convolutions;
  size_t failures = 0;
};

} // namespace
} // namespace quipc::test

// cudnn_frontend asks these, even about a card that it has been told of.
// NOLINTBEGIN(readability-identifier-naming): NVIDIA's names.
extern "C" cudaError_t cudaGetDevice(int *device) {
  *device = 0;
  return cudaSuccess;
}
extern "C" cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties,
                                               int) {
  properties->major = static_cast<int>(quipc::test::posedCapability / 10);
  properties->minor = static_cast<int>(quipc::test::posedCapability % 10);
  return cudaSuccess;
}
// NOLINTEND(readability-identifier-naming)

int main(int count, char **words) {
  quipc::test::Checker checker;
  for (const char *path : std::span(words, count).subspan(1))
    checker.check(path);
  return count > 1 && checker.report() ? 0 : 1;
}
