//===- Limits.h - What the importer refuses to go beyond --------*- C++ -*-===//
//
// Each is far above real use. docs/import.md lists them.
//
//===----------------------------------------------------------------------===//

#ifndef QUIPC_LIB_IMPORT_LIMITS_H
#define QUIPC_LIB_IMPORT_LIMITS_H

#include <cstddef>
#include <cstdint>

namespace quipc::importer {

/// Of one JSON file, and of all that are read.
inline constexpr uint64_t kMaxJsonFileBytes = uint64_t(1) << 28;
inline constexpr uint64_t kMaxJsonBytes = uint64_t(1) << 32;

inline constexpr size_t kMaxGraphs = 512;
inline constexpr int64_t kMaxMicroBatches = 1 << 16;
/// ATen calls in a graph, and the dialect's ops that they become.
inline constexpr int64_t kMaxNodes = 200'000;
inline constexpr int64_t kMaxOps = 2'000'000;
/// For a rule that builds ops for each tap of a window, or the like.
inline constexpr int64_t kMaxUnrolledSteps = 4096;

inline constexpr size_t kMaxRank = 64;
/// Far enough below 2^63 to add sizes safely.
inline constexpr int64_t kMaxElements = int64_t(1) << 48;
/// For a stored tensor that has more elements than its file.
inline constexpr int64_t kMaxExpandedElements = int64_t(1) << 28;

} // namespace quipc::importer

#endif // QUIPC_LIB_IMPORT_LIMITS_H
