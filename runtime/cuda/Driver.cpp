#include "cuda/Driver.h"

namespace quipc::runtime::cuda {

void *findDriverFunction(const char *name) {
  void *entry = nullptr;
  cudaError_t error = cudaGetDriverEntryPointByVersion(
      name, &entry, 12000, cudaEnableDefault, nullptr);
  check(entry || error != cudaSuccess ? error : cudaErrorSymbolNotFound,
        "find the driver's ", name);
  return entry;
}

void checkDriver(CUresult result, const std::string &action) {
  if (result == CUDA_SUCCESS)
    return;
  const char *reason = nullptr;
  QUIPC_DRIVER(cuGetErrorString)(result, &reason);
  bool isUnreadable = result == CUDA_ERROR_UNSUPPORTED_PTX_VERSION ||
                      result == CUDA_ERROR_INVALID_IMAGE ||
                      result == CUDA_ERROR_NO_BINARY_FOR_GPU;
  throw Error(result == CUDA_ERROR_OUT_OF_MEMORY ? QUIPC_OUT_OF_MEMORY
                                                 : QUIPC_DEVICE_ERROR,
              "cannot ", action, ": ", reason ? reason : "unknown error",
              isUnreadable ? ". If a newer CUDA than this driver's built the "
                             "artifact, compile it again on this machine"
                           : "");
}

int getDriverVersion() {
  static const int version = [] {
    int found = 0;
    check(cudaDriverGetVersion(&found), "query the driver");
    return found;
  }();
  return version;
}

} // namespace quipc::runtime::cuda
