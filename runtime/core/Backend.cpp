#include "core/Backend.h"

#include "core/Error.h"
#include "quipc/Target/Cuda.h"

#include <dlfcn.h>
#include <filesystem>

namespace quipc::runtime {
namespace {

const char *nameBackend(fb::Target kind) {
  if (kind == fb::Target::Cpu)
    return "libquipc_cpu.so";
  const target::CudaRelease *release = target::chooseCudaRelease();
  requireArgument(release != nullptr, target::kBadCudaRelease);
  return release->backend;
}

void *findEntry(fb::Target target, const char *symbol) {
  Dl_info core{};
  dladdr(reinterpret_cast<void *>(&findEntry), &core);
  std::filesystem::path path = core.dli_fname;
  path.replace_filename(nameBackend(target));

  // Never closed: memory and results hold its code beyond any trainer.
  void *library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void *entry = library ? dlsym(library, symbol) : nullptr;
  if (!entry)
    throw Error(QUIPC_DEVICE_ERROR, "cannot load the back end: ", dlerror());
  return entry;
}

} // namespace

std::unique_ptr<Backend> openBackend(const Options &options) {
  return std::unique_ptr<Backend>(
      reinterpret_cast<decltype(&quipcCreateBackend)>(
          findEntry(options.target, "quipcCreateBackend"))(options));
}

NcclId createNcclId() {
  NcclId id{};
  reinterpret_cast<decltype(&quipcCreateNcclId)>(
      findEntry(fb::Target::Cuda, "quipcCreateNcclId"))(id);
  return id;
}

} // namespace quipc::runtime
