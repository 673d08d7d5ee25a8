//===- Cuda.h - The releases of CUDA that quipc is built for ----*- C++ -*-===//

#ifndef QUIPC_TARGET_CUDA_H
#define QUIPC_TARGET_CUDA_H

#include <array>
#include <string_view>

namespace quipc::target {

struct CudaRelease {
  std::string_view major;
  /// The file names of quipc's back end, and of NVIDIA's libraries.
  const char *backend, *runtime, *nvrtc;
};

inline constexpr std::array kCudaReleases = {
    CudaRelease{"13", "libquipc_cuda.so", "libcudart.so.13", "libnvrtc.so.13"},
    CudaRelease{"12", "libquipc_cuda12.so", "libcudart.so.12",
                "libnvrtc.so.12"}};

/// The one that $QUIPC_CUDA names; or the one whose back end, or else whose
/// runtime, this process has loaded; or the newest. Null for a bad name.
const CudaRelease *chooseCudaRelease();
inline constexpr std::string_view kBadCudaRelease =
    "QUIPC_CUDA must be 12 or 13";

} // namespace quipc::target

#endif // QUIPC_TARGET_CUDA_H
