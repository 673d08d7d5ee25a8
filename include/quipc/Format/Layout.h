// Sizes and layouts of a verified artifact's tensors and views.

#ifndef QUIPC_FORMAT_LAYOUT_H
#define QUIPC_FORMAT_LAYOUT_H

#include "quipc/Format/Artifact_generated.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <tuple>

namespace quipc::fb {

constexpr size_t segmentAlignment = 256;
constexpr size_t mostDevices = 64;
constexpr size_t mostVotes = 8;
/// Of a CUtensorMap.
constexpr size_t tensorMapBytes = 128;

constexpr size_t alignUp(size_t bytes) {
  return (bytes + segmentAlignment - 1) & ~(segmentAlignment - 1);
}

constexpr int64_t divideUp(int64_t number, int64_t divisor) {
  return (number + divisor - 1) / divisor;
}

size_t groupCount(const ArtifactT &artifact);

size_t elementBytes(DType dtype);
size_t tensorBytes(const TensorT &tensor);
/// What it takes on each rank, which is less if it is sharded.
size_t storedBytes(const TensorT &tensor);
int64_t elementCount(const ViewT &view);

/// The bytes [offset, offset + bytes) of a tensor, which lie `place` bytes into
/// a rank's memory for it.
struct Share {
  /// Those of them that are among the `count` from `first` on.
  Share within(size_t first, size_t count) const {
    size_t begin = std::clamp(first, offset, offset + bytes),
           end = std::clamp(first + count, offset, offset + bytes);
    return {begin, end - begin, place + begin - offset};
  }

  size_t offset, bytes, place;
};
Share shareOf(const TensorT &tensor, size_t rank);

/// What replicas have in common: the role, the name and the variant.
using TensorIdentity = std::tuple<Role, std::string_view, std::string_view>;
TensorIdentity identityOf(const TensorT &tensor);

/// Splits `step:short`. The variant may be empty.
std::pair<std::string_view, std::string_view>
splitProgramName(std::string_view name);

/// Whether it waits for, or is waited for by, another device or rank.
bool isLink(Operation operation);
/// Whether it is a link to the other ranks.
bool isCollective(Operation operation);

/// Whether the view is row-major without gaps.
bool isDense(const ViewT &view);

/// How a BLAS addresses the last two dimensions of a view.
struct MatrixLayout {
  bool rowMajor;
  int64_t leadingDimension;
};

/// The leading dimension is 0 if a BLAS cannot address them.
MatrixLayout matrixLayout(const ViewT &view);

} // namespace quipc::fb

#endif // QUIPC_FORMAT_LAYOUT_H
