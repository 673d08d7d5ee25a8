// Runs a program's commands one after another, each on all the cores.

#include "core/Backend.h"
#include "core/Error.h"
#include "cpu/Attention.h"
#include "cpu/Matmul.h"
#include "cpu/Matrix.h"
#include "cpu/Parallel.h"
#include "cpu/SharedObject.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <cstring>
#include <random>

namespace quipc::runtime::cpu {
namespace {

/// Elements that are worth a thread.
constexpr uint64_t leastChunkElements = 8192;
/// Evens out threads that are interrupted.
constexpr uint64_t chunksPerThread = 4;

using KernelFunction = void (*)(void *const *, int64_t, int64_t);

std::optional<std::mt19937_64> shufflerFromEnvironment() {
  const char *text = std::getenv("QUIPC_CPU_SHUFFLE");
  if (!text)
    return std::nullopt;
  const char *end = text + std::strlen(text);
  uint64_t seed = 0;
  auto [stop, error] = std::from_chars(text, end, seed);
  requireArgument(error == std::errc() && stop == end,
                  "QUIPC_CPU_SHUFFLE must be a whole number, not '", text, "'");
  return std::mt19937_64(seed);
}

/// A random order that honours the commands' edges and nothing else.
std::vector<size_t> shuffledOrder(const fb::ProgramT &program,
                                  std::mt19937_64 &random) {
  size_t count = program.commands.size();
  std::vector<std::vector<size_t>> successors(count);
  std::vector<size_t> blockers(count), ready, order;
  for (size_t index = 0; index < count; ++index) {
    for (uint32_t earlier : program.commands[index]->after)
      successors[earlier].push_back(index);
    blockers[index] = program.commands[index]->after.size();
    if (blockers[index] == 0)
      ready.push_back(index);
  }
  while (!ready.empty()) {
    // Often following the newest chain lets it run far ahead of the others.
    if (random() % 2)
      std::swap(ready[random() % ready.size()], ready.back());
    order.push_back(ready.back());
    ready.pop_back();
    for (size_t successor : successors[order.back()])
      if (--blockers[successor] == 0)
        ready.push_back(successor);
  }
  return order;
}

class CpuCompletion final : public Completion {
public:
  explicit CpuCompletion(std::span<const std::byte> status)
      : status(status.begin(), status.end()) {}

  bool isReady() override { return true; }
  std::span<const std::byte> wait() override { return status; }

private:
  std::vector<std::byte> status;
};

class CpuExecutable final : public Executable {
public:
  explicit CpuExecutable(const Image &image)
      : image(image), shuffler(shufflerFromEnvironment()) {
    for (const auto &code : image.artifact->code_objects)
      sharedObjects.emplace_back(code->binary);
    for (const auto &kernel : image.artifact->kernels)
      functions.push_back(reinterpret_cast<KernelFunction>(
          sharedObjects[kernel->code_object].lookUp(kernel->symbol)));
  }

  std::shared_ptr<Completion> run(const Request &request) override {
    for (std::span transfers : {request.inputs, request.settings})
      for (const Transfer &transfer : transfers)
        std::memmove(transfer.destination, transfer.source, transfer.bytes);

    const fb::ProgramT &program = *image.artifact->programs[request.program];
    if (shuffler) {
      std::ranges::fill(image.segment(fb::SegmentKind::Arena), std::byte{0xFF});
      for (size_t index : shuffledOrder(program, *shuffler))
        execute(program.commands[index]->operation);
    } else {
      for (const auto &command : program.commands)
        execute(command->operation);
    }
    return std::make_shared<CpuCompletion>(
        image.segment(fb::SegmentKind::Status));
  }

private:
  void execute(const fb::OperationUnion &operation) {
    if (const fb::LaunchT *launch = operation.AsLaunch())
      runKernel(*launch);
    else if (const fb::MatmulT *matmul = operation.AsMatmul())
      runMatmul(image, *matmul);
    else
      runAttention(image, *operation.AsAttention());
  }

  void runKernel(const fb::LaunchT &launch) {
    operands.clear();
    for (const fb::Region &operand : launch.operands)
      operands.push_back(image.address(operand));
    const fb::KernelT &kernel = *image.artifact->kernels[launch.kernel];
    if (kernel.blocks == 0)
      return;
    int64_t blocks = kernel.blocks;
    auto chunks = static_cast<int64_t>(std::clamp<uint64_t>(
        uint64_t{kernel.blocks} * kernel.threads / leastChunkElements, 1,
        std::min<uint64_t>(blocks, chunksPerThread * threadCount())));
    parallelFor(chunks, [&](int64_t chunk) {
      functions[launch.kernel](operands.data(), blocks * chunk / chunks,
                               blocks * (chunk + 1) / chunks);
    });
  }

  Image image;
  std::optional<std::mt19937_64> shuffler;
  std::vector<SharedObject> sharedObjects;
  std::vector<KernelFunction> functions;
  std::vector<void *> operands;
};

class CpuBackend final : public Backend {
public:
  CpuBackend() { disableBlasThreads(); }

  Memory allocate(size_t bytes) override {
    // calloc leaves the pages that are never used unmapped.
    size_t room = bytes + fb::segmentAlignment;
    void *start = std::calloc(room, 1);
    if (!start)
      throw Error(QUIPC_OUT_OF_MEMORY, "cannot allocate ", bytes,
                  " bytes on the host");
    std::shared_ptr<void> allocation(start, std::free);
    std::align(fb::segmentAlignment, bytes, start, room);
    return {allocation, static_cast<std::byte *>(start)};
  }

  bool canAddress(const void *) override { return true; }

  std::unique_ptr<Executable> load(const Image &image) override {
    return std::make_unique<CpuExecutable>(image);
  }
};

} // namespace
} // namespace quipc::runtime::cpu

quipc::runtime::Backend *quipcCreateBackend(int device) {
  quipc::runtime::requireArgument(
      device == 0, "the CPU target has only device 0, not ", device);
  return new quipc::runtime::cpu::CpuBackend;
}
