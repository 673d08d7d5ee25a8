// The header of a safetensors file: a length, then JSON that places each tensor
// in the bytes that follow.

#ifndef QUIPC_FORMAT_SAFETENSORS_H
#define QUIPC_FORMAT_SAFETENSORS_H

#include "quipc/Runtime/quipc.h"

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace quipc::safetensors {

constexpr uint64_t maxHeaderBytes = 32 << 20;
constexpr size_t maxRank = 64;

struct Type {
  /// As the format spells it: "F32". A file may hold kinds that quipc lacks.
  std::string dtype;
  std::vector<int64_t> shape;

  static Type of(const quipc_tensor_info &tensor);
  /// Prints as `F32[2, 3]`.
  std::string text() const;
  bool operator==(const Type &) const = default;
};

struct Entry {
  Type type;
  uint64_t bytes = 0;
  /// From the start of the file.
  uint64_t offset = 0;
};

using Header = std::map<std::string, Entry>;

const char *dtypeName(quipc_dtype dtype);
/// 0 for a kind that quipc lacks.
size_t elementBytes(const std::string &dtype);

/// The start of a file, and the order in which the tensors must follow it.
struct Layout {
  std::string start;
  std::vector<std::string> order;
};

/// Ignores the offsets. Sets `defect` if a name cannot be stored.
std::optional<Layout> layOut(const Header &header, std::string &defect);

/// Gives the bytes of a range within the file.
using Reader = std::function<std::string(uint64_t offset, size_t bytes)>;

/// Verifies that the tensors fill the file exactly, or sets `defect`.
std::optional<Header> readHeader(const Reader &read, uint64_t fileBytes,
                                 std::string &defect);

} // namespace quipc::safetensors

#endif // QUIPC_FORMAT_SAFETENSORS_H
