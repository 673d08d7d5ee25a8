#include "cpu/SharedObject.h"

#include "core/Error.h"

#include <cerrno>
#include <cstring>
#include <dlfcn.h>
#include <sys/mman.h>

namespace quipc::runtime::cpu {

SharedObject::SharedObject(std::span<const uint8_t> binary)
    : file(fdopen(memfd_create("quipc-kernels", MFD_CLOEXEC), "w"), fclose),
      library(nullptr, dlclose) {
  if (!file ||
      fwrite(binary.data(), 1, binary.size(), file.get()) != binary.size() ||
      fflush(file.get()) != 0)
    throw Error(QUIPC_DEVICE_ERROR,
                "cannot hold the kernels in memory: ", std::strerror(errno));

  // dlopen goes by the path's spelling, and an object that stayed loaded may
  // once have had this descriptor's number.
  std::string path = fb::concat("/proc/self/fd/", fileno(file.get()));
  while (void *other = dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD)) {
    dlclose(other);
    path.insert(0, "/.");
  }
  library.reset(dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL));
  if (!library)
    throw Error(QUIPC_INVALID_ARTIFACT, "cannot load the kernels: ", dlerror());
}

void *SharedObject::lookUp(const std::string &symbol) const {
  void *address = dlsym(library.get(), symbol.c_str());
  if (!address)
    throw Error(QUIPC_INVALID_ARTIFACT, "kernel '", symbol,
                "' is missing from its code object");
  return address;
}

} // namespace quipc::runtime::cpu
