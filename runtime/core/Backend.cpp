#include "core/Backend.h"

#include "core/Error.h"

#include <dlfcn.h>
#include <filesystem>

namespace quipc::runtime {

std::unique_ptr<Backend> openBackend(fb::Target target, int device) {
  Dl_info core{};
  dladdr(reinterpret_cast<void *>(&openBackend), &core);
  std::filesystem::path path = core.dli_fname;
  path.replace_filename(target == fb::Target::Cuda ? "libquipc_cuda.so"
                                                   : "libquipc_cpu.so");

  // Never closed: memory and results hold its code beyond any trainer.
  void *library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void *entry = library ? dlsym(library, "quipcCreateBackend") : nullptr;
  if (!entry)
    throw Error(QUIPC_DEVICE_ERROR, "cannot load the back end: ", dlerror());
  return std::unique_ptr<Backend>(
      reinterpret_cast<decltype(&quipcCreateBackend)>(entry)(device));
}

} // namespace quipc::runtime
