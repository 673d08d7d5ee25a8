// Reads any bytes as a safetensors file.

#include "quipc/Format/Safetensors.h"

#include <cstdlib>

using namespace quipc;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  auto read = [&](uint64_t offset, size_t bytes) {
    if (offset > size || bytes > size - offset)
      std::abort();
    return std::string(data + offset, data + offset + bytes);
  };
  std::string defect;
  std::optional header = safetensors::readHeader(read, size, defect);
  if (header.has_value() != defect.empty())
    std::abort();
  for (const auto &[name, entry] : header.value_or(safetensors::Header()))
    read(entry.offset, entry.bytes);
  return 0;
}
