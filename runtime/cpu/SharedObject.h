#ifndef QUIPC_RUNTIME_CPU_SHAREDOBJECT_H
#define QUIPC_RUNTIME_CPU_SHAREDOBJECT_H

#include <cstdint>
#include <cstdio>
#include <memory>
#include <span>
#include <string>

namespace quipc::runtime::cpu {

/// A shared object loaded from memory.
class SharedObject {
public:
  explicit SharedObject(std::span<const uint8_t> binary);

  void *lookUp(const std::string &symbol) const;

private:
  std::unique_ptr<FILE, int (*)(FILE *)> file;
  std::unique_ptr<void, int (*)(void *)> library;
};

} // namespace quipc::runtime::cpu

#endif // QUIPC_RUNTIME_CPU_SHAREDOBJECT_H
