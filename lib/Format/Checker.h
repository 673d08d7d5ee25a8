// What the parts of the artifact's verifier share.

#ifndef QUIPC_LIB_FORMAT_CHECKER_H
#define QUIPC_LIB_FORMAT_CHECKER_H

#include "quipc/Format/Layout.h"
#include "quipc/Format/Message.h"

#include <algorithm>
#include <limits>
#include <stdexcept>

namespace quipc::fb {

using Shape = std::vector<int64_t>;

constexpr int64_t largestInt32 = std::numeric_limits<int32_t>::max();

struct Defect : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline bool fits(uint64_t offset, uint64_t bytes, uint64_t limit) {
  return offset <= limit && bytes <= limit - offset;
}

struct Checker {
  explicit Checker(const ArtifactT &artifact) : artifact(artifact) {}

  template <typename... Parts>
  [[noreturn]] void fail(const Parts &...parts) const {
    throw Defect(concat(subject, ": ", parts...));
  }

  template <typename... Parts>
  void require(bool condition, const Parts &...parts) const {
    if (!condition)
      fail(parts...);
  }

  int64_t multiply(int64_t lhs, int64_t rhs) const {
    int64_t product = 0;
    require(!__builtin_mul_overflow(lhs, rhs, &product), "a size overflows");
    return product;
  }

  int64_t add(int64_t lhs, int64_t rhs) const {
    int64_t sum = 0;
    require(!__builtin_add_overflow(lhs, rhs, &sum), "a size overflows");
    return sum;
  }

  /// Makes sure that no product of the shape's extents overflows.
  void verifyShape(const Shape &shape, DType dtype) const {
    require(dtype <= DType::MAX, "unknown element type");
    auto bytes = static_cast<int64_t>(elementBytes(dtype));
    for (int64_t extent : shape) {
      require(extent >= 0, "the shape ", listText(shape), " is negative");
      bytes = multiply(bytes, std::max<int64_t>(extent, 1));
    }
  }

  void verifyRegion(const Region &region) const {
    require(region.segment() < usableBytes.size(), "segment ", region.segment(),
            " does not exist");
    require(
        fits(region.offset(), region.bytes(), usableBytes[region.segment()]),
        region.bytes(), " bytes at offset ", region.offset(),
        " lie outside segment ", region.segment(), ", which has ",
        usableBytes[region.segment()]);
  }

  const ArtifactT &artifact;
  std::vector<uint64_t> usableBytes;
  /// What is being verified, for messages.
  std::string subject = "artifact";
};

/// Needs the segments, tensors, kernels and channels to be sound.
void verifyCommands(const Checker &checker, const ProgramT &program);
/// Needs its operands to be sound too.
void verifyLaunch(const Checker &checker, const LaunchT &launch);

} // namespace quipc::fb

#endif // QUIPC_LIB_FORMAT_CHECKER_H
