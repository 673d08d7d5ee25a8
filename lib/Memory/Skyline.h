//===- Skyline.h - A backtracking search for a placement --------*- C++ -*-===//

#ifndef QUIPC_LIB_MEMORY_SKYLINE_H
#define QUIPC_LIB_MEMORY_SKYLINE_H

#include "Packing.h"

#include <optional>

namespace quipc::packing {

/// Looks for a placement under `ceiling`, and gives up after about `effort`
/// steps. It suits up to some hundreds of blocks.
std::optional<Placement> searchSkyline(llvm::ArrayRef<Block> blocks,
                                       int64_t ceiling, int64_t effort);

} // namespace quipc::packing

#endif // QUIPC_LIB_MEMORY_SKYLINE_H
