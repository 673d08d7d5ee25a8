#include "quipc/Format/Safetensors.h"

#include "quipc/Format/Json.h"
#include "quipc/Format/Message.h"

#include <bit>
#include <cstring>

namespace quipc::safetensors {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr size_t lengthBytes = sizeof(uint64_t);
constexpr const char *metadataKey = "__metadata__";

/// In the order of `quipc_dtype`.
constexpr std::pair<const char *, size_t> dtypes[] = {
    {"BOOL", 1}, {"U8", 1},  {"I8", 1},   {"I16", 2}, {"I32", 4},
    {"I64", 8},  {"F16", 2}, {"BF16", 2}, {"F32", 4}, {"F64", 8}};

template <typename... Parts>
void require(bool condition, const Parts &...parts) {
  if (!condition)
    throw std::invalid_argument(fb::concat(parts...));
}

Entry parseEntry(const std::string &name, const Json &json) {
  const Json &shape = json.at("shape"), &range = json.at("data_offsets");
  require(shape.is_array() && shape.size() <= maxRank, "the shape of '", name,
          "' is not a list of at most ", maxRank, " sizes");
  require(range.is_array() && range.size() == 2 &&
              toUnsigned(range[0]) <= toUnsigned(range[1]),
          "'", name, "' has no valid range of bytes");
  Entry entry{{json.at("dtype").get<std::string>(), {}},
              toUnsigned(range[1]) - toUnsigned(range[0]),
              toUnsigned(range[0])};

  uint64_t expected = elementBytes(entry.type.dtype);
  bool isKnown = expected != 0;
  for (const Json &item : shape) {
    uint64_t size = toUnsigned(item);
    require(size <= INT64_MAX &&
                !__builtin_mul_overflow(expected, size, &expected),
            "'", name, "' is too large");
    entry.type.shape.push_back(static_cast<int64_t>(size));
  }
  require(!isKnown || entry.bytes == expected, "'", name, "' is ",
          entry.type.text(), ", but has ", entry.bytes, " bytes");
  return entry;
}

void requireFilled(const Header &header, uint64_t dataBytes) {
  std::vector<std::pair<uint64_t, uint64_t>> ranges;
  for (const auto &[name, entry] : header)
    ranges.emplace_back(entry.offset, entry.offset + entry.bytes);
  std::ranges::sort(ranges);
  uint64_t filled = 0;
  for (auto [first, end] : ranges) {
    require(first == filled, "its tensors overlap or leave a gap");
    filled = end;
  }
  require(filled <= dataBytes, "it is cut short: its tensors need ", filled,
          " bytes, and it has ", dataBytes);
  require(filled == dataBytes, "it has bytes after its last tensor");
}

Header parseHeader(const std::string &text, uint64_t dataBytes) {
  Header header;
  const Json json = parseJsonObject(text);
  for (const auto &[name, fields] : json.get_ref<const Json::object_t &>())
    if (name != metadataKey)
      header[name] = parseEntry(name, fields);
  requireFilled(header, dataBytes);
  for (auto &[name, entry] : header)
    entry.offset += lengthBytes + text.size();
  return header;
}

} // namespace

Type Type::of(const quipc_tensor_info &tensor) {
  return {dtypeName(tensor.dtype), {tensor.shape, tensor.shape + tensor.rank}};
}

std::string Type::text() const { return dtype + fb::listText(shape); }

const char *dtypeName(quipc_dtype dtype) { return dtypes[dtype].first; }

size_t elementBytes(const std::string &dtype) {
  for (auto [name, bytes] : dtypes)
    if (dtype == name)
      return bytes;
  return 0;
}

std::optional<Layout> layOut(const Header &header, std::string &defect) try {
  require(!header.contains(metadataKey), "a tensor cannot be named ",
          metadataKey);
  Layout layout;
  Json json = {{metadataKey, {{"format", "pt"}}}};
  uint64_t offset = 0;
  // With the widest elements first, every tensor is aligned.
  for (size_t width : {8, 4, 2, 1}) {
    for (const auto &[name, entry] : header) {
      if (elementBytes(entry.type.dtype) != width)
        continue;
      layout.order.push_back(name);
      json[name] = {{"dtype", entry.type.dtype},
                    {"shape", entry.type.shape},
                    {"data_offsets", {offset, offset + entry.bytes}}};
      offset += entry.bytes;
    }
  }
  std::string text = json.dump();
  text.append(-text.size() % lengthBytes, ' ');
  uint64_t length = text.size();
  require(length <= maxHeaderBytes, "the tensors' names take over ",
          maxHeaderBytes, " bytes");
  layout.start.assign(reinterpret_cast<const char *>(&length), lengthBytes);
  layout.start += text;
  return layout;
} catch (const std::exception &error) {
  defect = error.what();
  return std::nullopt;
}

std::optional<Header> readHeader(const Reader &read, uint64_t fileBytes,
                                 std::string &defect) {
  uint64_t length = 0;
  if (fileBytes >= lengthBytes)
    std::memcpy(&length, read(0, lengthBytes).data(), lengthBytes);
  if (length == 0 || length > maxHeaderBytes) {
    defect = fb::concat("it does not start with a header of at most ",
                        maxHeaderBytes, " bytes");
    return std::nullopt;
  }
  if (length > fileBytes - lengthBytes) {
    defect = "it is cut short within its header";
    return std::nullopt;
  }
  std::string text = read(lengthBytes, length);
  try {
    return parseHeader(text, fileBytes - lengthBytes - length);
  } catch (const std::exception &error) {
    defect = error.what();
    return std::nullopt;
  }
}

} // namespace quipc::safetensors
