#ifndef QUIPC_TEST_CARDS_CUBIN_H
#define QUIPC_TEST_CARDS_CUBIN_H

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

namespace quipc::test {

struct KernelResources {
  int64_t registers = 0, sharedBytes = 0;
};

// These take a cubin that NVRTC made, and the name of one of its kernels.
KernelResources readResources(const void *cubin, std::string_view kernel);
/// The bytes of each parameter.
std::vector<size_t> readParameters(const void *cubin, std::string_view kernel);
std::span<const uint8_t> readInstructions(const void *cubin,
                                          std::string_view kernel);

} // namespace quipc::test

#endif // QUIPC_TEST_CARDS_CUBIN_H
