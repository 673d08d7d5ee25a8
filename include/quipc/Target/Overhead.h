//===- Overhead.h - What a GPU takes beside the buffers ---------*- C++ -*-===//

#ifndef QUIPC_TARGET_OVERHEAD_H
#define QUIPC_TARGET_OVERHEAD_H

#include <cstdint>
#include <string_view>

namespace quipc::target {

/// Code, the libraries' handles, and with several ranks NCCL's buffers.
int64_t getFixedOverheadBytes(int64_t ranks);

/// Whether a program runs its commands one after another. Branches take far
/// more of the driver's memory, which only training and evaluation are worth.
bool runsAsChain(std::string_view program, int64_t commands);
int64_t getGraphBytes(std::string_view program, int64_t commands);

/// What the driver adds to an allocation of that size.
int64_t getRoundingBytes(int64_t bytes);

} // namespace quipc::target

#endif // QUIPC_TARGET_OVERHEAD_H
