#include "Cubin.h"

#include <algorithm>
#include <cstring>
#include <elf.h>
#include <string_view>

namespace quipc::test {
namespace {

/// Starts each entry of `.nv.info`.
struct Attribute {
  static constexpr uint8_t sized = 4, registerCount = 0x2F;

  uint8_t format, kind;
  uint16_t size;
};

template <typename Value>
Value readAt(std::span<const uint8_t> bytes, size_t offset) {
  Value value{};
  std::memcpy(&value, &bytes[offset], sizeof value);
  return value;
}

int64_t countRegisters(std::span<const uint8_t> info) {
  uint32_t most = 0;
  for (size_t offset = 0; offset < info.size();) {
    auto attribute = readAt<Attribute>(info, offset);
    offset += sizeof attribute;
    // The count follows the function's number.
    if (attribute.kind == Attribute::registerCount)
      most = std::max(most, readAt<uint32_t>(info, offset + sizeof(uint32_t)));
    offset += attribute.format == Attribute::sized ? attribute.size : 0;
  }
  return most;
}

} // namespace

KernelResources readResources(std::span<const uint8_t> cubin) {
  auto header = readAt<Elf64_Ehdr>(cubin, 0);
  auto sectionAt = [&](size_t index) {
    return readAt<Elf64_Shdr>(cubin,
                              header.e_shoff + index * header.e_shentsize);
  };
  const auto *names = reinterpret_cast<const char *>(
      &cubin[sectionAt(header.e_shstrndx).sh_offset]);
  KernelResources resources;
  for (size_t index = 0; index < header.e_shnum; ++index) {
    Elf64_Shdr section = sectionAt(index);
    std::string_view name = names + section.sh_name;
    if (name == ".nv.info")
      resources.registers =
          countRegisters(cubin.subspan(section.sh_offset, section.sh_size));
    else if (name.starts_with(".nv.shared.") &&
             !name.starts_with(".nv.shared.reserved"))
      resources.sharedBytes += static_cast<int64_t>(section.sh_size);
  }
  return resources;
}

} // namespace quipc::test
