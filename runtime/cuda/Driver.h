// The driver's functions. CUDA 12.6's runtime lacks some that quipc needs.

#ifndef QUIPC_RUNTIME_CUDA_DRIVER_H
#define QUIPC_RUNTIME_CUDA_DRIVER_H

#include "cuda/Support.h"

#include <cuda.h>

namespace quipc::runtime::cuda {

/// As every driver since CUDA 12.0 has it.
void *findDriverFunction(const char *name);

/// Nothing links the driver, so that the back end loads without one.
#define QUIPC_DRIVER(function)                                                 \
  ([] {                                                                        \
    static void *const found = findDriverFunction(#function);                  \
    return reinterpret_cast<decltype(&(function))>(found);                     \
  }())

/// Throws "cannot <action>: <the driver's reason>".
void checkDriver(CUresult result, const std::string &action);

/// 12020 for CUDA 12.2.
int getDriverVersion();

} // namespace quipc::runtime::cuda

#endif // QUIPC_RUNTIME_CUDA_DRIVER_H
