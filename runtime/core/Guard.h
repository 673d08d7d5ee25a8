// What every entry point of the C API does: check pointers, and turn exceptions
// into statuses.

#ifndef QUIPC_RUNTIME_CORE_GUARD_H
#define QUIPC_RUNTIME_CORE_GUARD_H

#include "core/Error.h"

namespace quipc::runtime {

inline thread_local std::string lastError;

template <typename Body>
quipc_status guarded(const Body &body) {
  try {
    body();
    return QUIPC_OK;
  } catch (const Error &error) {
    lastError = error.what();
    return error.status;
  } catch (const std::bad_alloc &) {
    lastError = "out of memory";
    return QUIPC_OUT_OF_MEMORY;
  } catch (const std::exception &error) {
    lastError = error.what();
    return QUIPC_DEVICE_ERROR;
  }
}

template <typename Pointee>
Pointee &nonNull(Pointee *pointer, const char *name) {
  if (!pointer)
    throw Error(QUIPC_INVALID_ARGUMENT, "'", name, "' is null");
  return *pointer;
}

/// An out parameter, which stays null if the call fails.
template <typename Pointee>
Pointee *&cleared(Pointee **output, const char *name) {
  return nonNull(output, name) = nullptr;
}

} // namespace quipc::runtime

#endif // QUIPC_RUNTIME_CORE_GUARD_H
