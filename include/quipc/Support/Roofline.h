//===- Roofline.h - Rough times, in nanoseconds on an H100 ------*- C++ -*-===//
//
// They serve to compare choices, so only their ratios need to carry over to
// other cards.
//
//===----------------------------------------------------------------------===//

#ifndef QUIPC_SUPPORT_ROOFLINE_H
#define QUIPC_SUPPORT_ROOFLINE_H

#include "mlir/IR/BuiltinTypes.h"
#include "mlir/IR/Value.h"

namespace quipc::roofline {

inline constexpr double kBytesPerNs = 2500, kLinkBytesPerNs = 25;
inline constexpr double kLaunch = 1000, kLibraryLaunch = 3000,
                        kLinkLatency = 10000;
/// How many times as long as its forward pass attention's backward pass takes.
inline constexpr double kAttentionBackward = 2.5;

inline double move(int64_t bytes) {
  return static_cast<double>(bytes) / kBytesPerNs;
}

inline double cross(int64_t bytes) {
  return kLinkLatency + static_cast<double>(bytes) / kLinkBytesPerNs;
}

/// For `elements` x `depth` multiplications and additions.
inline double multiply(int64_t elements, int64_t depth, mlir::Type element) {
  constexpr double kHalfFlopsPerNs = 650e3, kWideFlopsPerNs = 50e3;
  return 2 * static_cast<double>(elements) * static_cast<double>(depth) /
         (element.getIntOrFloatBitWidth() == 16 ? kHalfFlopsPerNs
                                                : kWideFlopsPerNs);
}

/// For the forward pass, with [batch, length, heads, size] tensors.
inline double attend(mlir::Value query, mlir::Value key, bool causal) {
  constexpr double kFlopsPerNs = 400e3;
  return (causal ? 2 : 4) *
         static_cast<double>(
             llvm::cast<mlir::ShapedType>(query.getType()).getNumElements()) *
         static_cast<double>(
             llvm::cast<mlir::ShapedType>(key.getType()).getDimSize(1)) /
         kFlopsPerNs;
}

} // namespace quipc::roofline

#endif // QUIPC_SUPPORT_ROOFLINE_H
