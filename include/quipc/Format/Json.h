// Parses the JSON of a file that may be hostile, in code that cannot use LLVM.

#ifndef QUIPC_FORMAT_JSON_H
#define QUIPC_FORMAT_JSON_H

#include <algorithm>
#include <nlohmann/json.hpp>
#include <stdexcept>

namespace quipc {

using Json = nlohmann::json;

/// Throws. Each array and object costs some 100 bytes, and one byte of text.
inline Json parseJsonObject(const std::string &text) {
  constexpr std::ptrdiff_t maxContainers = 1 << 20;
  if (std::ranges::count(text, '[') + std::ranges::count(text, '{') >
      maxContainers)
    throw std::invalid_argument("it has over a million arrays and objects");
  Json json = Json::parse(text);
  if (!json.is_object())
    throw std::invalid_argument("it is not a JSON object");
  return json;
}

/// Throws. Unlike `get`, this neither rounds nor wraps.
inline uint64_t toUnsigned(const Json &json) {
  if (!json.is_number_unsigned())
    throw std::invalid_argument("a number is not a whole one from 0 up");
  return json.get<uint64_t>();
}

} // namespace quipc

#endif // QUIPC_FORMAT_JSON_H
