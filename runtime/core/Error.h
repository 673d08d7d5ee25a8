#ifndef QUIPC_RUNTIME_CORE_ERROR_H
#define QUIPC_RUNTIME_CORE_ERROR_H

#include "quipc/Format/Message.h"
#include "quipc/Runtime/quipc.h"

#include <stdexcept>

namespace quipc::runtime {

/// A failure on its way to the C API. Exported, as back ends throw it too.
class QUIPC_API Error : public std::runtime_error {
public:
  template <typename... Parts>
  explicit Error(quipc_status status, const Parts &...parts)
      : std::runtime_error(fb::concat(parts...)), status(status) {}

  quipc_status status;
};

template <typename... Parts>
void requireArgument(bool condition, const Parts &...parts) {
  if (!condition)
    throw Error(QUIPC_INVALID_ARGUMENT, parts...);
}

/// Hands control back to a caller that polls.
inline void requireReady(bool isReady) {
  if (!isReady)
    throw Error(QUIPC_PENDING, "the devices are still busy");
}

} // namespace quipc::runtime

#endif // QUIPC_RUNTIME_CORE_ERROR_H
