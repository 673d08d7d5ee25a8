// Reads any bytes as a .quip file whose checksum is right.

#include "quipc/Format/Layout.h"
#include "quipc/Format/Verifier.h"

#include <cstdlib>

#define XXH_INLINE_ALL
#include <xxhash.h>

using namespace quipc;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  std::string file(data, data + size), defect;
  XXH64_hash_t hash = XXH3_64bits(file.data(), file.size());
  file.append(reinterpret_cast<const char *>(&hash), sizeof hash);
  auto artifact = fb::readArtifact(file.data(), file.size(), defect);
  if (!artifact) {
    if (defect.empty())
      std::abort();
    return 0;
  }
  // The runtime and the caller rely on this without looking again.
  for (const auto &tensor : artifact->tensors) {
    uint64_t room = artifact->segments.at(tensor->segment)->bytes;
    if (tensor->offset > room ||
        fb::tensorBytes(*tensor) > room - tensor->offset)
      std::abort();
  }
  return 0;
}
