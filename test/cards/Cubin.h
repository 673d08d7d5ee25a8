#ifndef QUIPC_TEST_CARDS_CUBIN_H
#define QUIPC_TEST_CARDS_CUBIN_H

#include <cstdint>
#include <span>

namespace quipc::test {

struct KernelResources {
  int64_t registers = 0, sharedBytes = 0;
};

/// Those of the one kernel in a cubin that NVRTC made.
KernelResources readResources(std::span<const uint8_t> cubin);

} // namespace quipc::test

#endif // QUIPC_TEST_CARDS_CUBIN_H
