//===- Cuda.cpp - The releases of CUDA that quipc is built for ------------===//

#include "quipc/Target/Cuda.h"

#include <algorithm>
#include <cstdlib>
#include <dlfcn.h>

using namespace quipc::target;

static bool isLoaded(const char *library) {
  void *handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  if (handle)
    dlclose(handle);
  return handle != nullptr;
}

const CudaRelease *quipc::target::chooseCudaRelease() {
  if (const char *major = std::getenv("QUIPC_CUDA")) {
    const auto *named =
        std::ranges::find(kCudaReleases, major, &CudaRelease::major);
    return named == kCudaReleases.end() ? nullptr : named;
  }
  for (auto library : {&CudaRelease::backend, &CudaRelease::runtime})
    for (const CudaRelease &release : kCudaReleases)
      if (isLoaded(release.*library))
        return &release;
  return &kCudaReleases.front();
}
