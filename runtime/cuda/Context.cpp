#include "cuda/Context.h"

#include <algorithm>

namespace quipc::runtime::cuda {
namespace {

/// cuBLASLt's kernels fill a multiprocessor with one block, so one that holds a
/// waiting thread makes them take a second wave. Their clusters span two.
constexpr int smsPerWaiter = 2;

std::map<int, OnDevice<Gpu>> openGpus(const Options &options) {
  int count = 0;
  check(cudaGetDeviceCount(&count), "find a CUDA device, which a step needs "
                                    "unless it was compiled with --target=cpu");
  for (int ordinal : options.ordinals)
    requireArgument(ordinal >= 0 && ordinal < count, "cuda:", ordinal,
                    " does not exist: the number of devices is ", count);

  std::map<int, OnDevice<Gpu>> gpus;
  for (int ordinal : options.ordinals) {
    if (gpus.contains(ordinal))
      continue;
    check(cudaInitDevice(ordinal, 0, 0), "use cuda:", ordinal);
    auto stages =
        static_cast<int>(std::ranges::count(options.ordinals, ordinal));
    int spareSms = options.deviceCount() == 1 ? 0 : stages * smsPerWaiter;
    gpus[ordinal] = makeOnDevice<Gpu>(ordinal, ordinal, stages, spareSms);
  }
  return gpus;
}

PinnedMemory allocateBoard(int ordinal) {
  DeviceScope scope(ordinal);
  PinnedMemory memory = allocatePinned(sizeof(protocol::Board));
  new (memory.get()) protocol::Board{};
  return memory;
}

} // namespace

Context::Context(const Options &given)
    : options(given), gpus(openGpus(options)),
      board(allocateBoard(options.ordinals[0])),
      supervisor(*reinterpret_cast<protocol::Board *>(board.get()), options,
                 [this](Supervisor &caller) { communicators.patrol(caller); }) {
}

} // namespace quipc::runtime::cuda
