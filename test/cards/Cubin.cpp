#include "Cubin.h"

#include <cstring>
#include <elf.h>
#include <string>

namespace quipc::test {
namespace {

using Bytes = std::span<const uint8_t>;

/// Starts each entry of a section `.nv.info`.
struct Attribute {
  static constexpr uint8_t sized = 4, parameter = 0x17, registerCount = 0x2F;

  uint8_t format, kind;
  uint16_t size;
};

struct RegisterCount {
  uint32_t symbol, count;
};

struct Parameter {
  uint32_t index;
  uint16_t ordinal, offset;
  uint32_t flags : 18, bytes : 14;
};

template <typename Value>
Value readAt(const void *bytes, size_t offset) {
  Value value{};
  std::memcpy(&value, static_cast<const uint8_t *>(bytes) + offset,
              sizeof value);
  return value;
}

/// Of size 0 if there is none.
Elf64_Shdr findSection(const void *cubin, const std::string &name) {
  auto header = readAt<Elf64_Ehdr>(cubin, 0);
  auto sectionAt = [&](size_t index) {
    return readAt<Elf64_Shdr>(cubin,
                              header.e_shoff + index * header.e_shentsize);
  };
  const char *names =
      static_cast<const char *>(cubin) + sectionAt(header.e_shstrndx).sh_offset;
  for (size_t index = 0; index < header.e_shnum; ++index)
    if (names + sectionAt(index).sh_name == name)
      return sectionAt(index);
  return {};
}

Bytes readSection(const void *cubin, const std::string &name) {
  Elf64_Shdr section = findSection(cubin, name);
  return {static_cast<const uint8_t *>(cubin) + section.sh_offset,
          section.sh_size};
}

template <typename Value>
std::vector<Value> readAttributes(Bytes info, uint8_t kind) {
  std::vector<Value> values;
  for (size_t offset = 0; offset < info.size();) {
    auto attribute = readAt<Attribute>(info.data(), offset);
    offset += sizeof attribute;
    if (attribute.kind == kind)
      values.push_back(readAt<Value>(info.data(), offset));
    offset += attribute.format == Attribute::sized ? attribute.size : 0;
  }
  return values;
}

} // namespace

KernelResources readResources(const void *cubin, std::string_view kernel) {
  KernelResources resources;
  resources.sharedBytes = static_cast<int64_t>(
      findSection(cubin, ".nv.shared." + std::string(kernel)).sh_size);
  Bytes symbols = readSection(cubin, ".symtab"),
        names = readSection(cubin, ".strtab");
  for (auto [symbol, count] : readAttributes<RegisterCount>(
           readSection(cubin, ".nv.info"), Attribute::registerCount)) {
    auto name =
        readAt<Elf64_Sym>(symbols.data(), symbol * sizeof(Elf64_Sym)).st_name;
    if (reinterpret_cast<const char *>(&names[name]) == kernel)
      resources.registers = count;
  }
  return resources;
}

std::vector<size_t> readParameters(const void *cubin, std::string_view kernel) {
  std::vector<Parameter> parameters = readAttributes<Parameter>(
      readSection(cubin, ".nv.info." + std::string(kernel)),
      Attribute::parameter);
  std::vector<size_t> sizes(parameters.size());
  for (Parameter parameter : parameters)
    sizes.at(parameter.ordinal) = parameter.bytes;
  return sizes;
}

Bytes readInstructions(const void *cubin, std::string_view kernel) {
  return readSection(cubin, ".text." + std::string(kernel));
}

} // namespace quipc::test
