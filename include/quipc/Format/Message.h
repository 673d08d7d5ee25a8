// Builds the text of errors in code that cannot use LLVM.

#ifndef QUIPC_FORMAT_MESSAGE_H
#define QUIPC_FORMAT_MESSAGE_H

#include <cstdint>
#include <sstream>
#include <string>
#include <vector>

namespace quipc::fb {

template <typename... Parts>
std::string concat(const Parts &...parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

/// Prints as `[1, 7]`.
inline std::string listText(const std::vector<int64_t> &values) {
  // Without a stream, which takes long to make: a step has 100,000 such lists.
  std::string text;
  for (int64_t value : values)
    text += (text.empty() ? "" : ", ") + std::to_string(value);
  return "[" + text + "]";
}

} // namespace quipc::fb

#endif // QUIPC_FORMAT_MESSAGE_H
