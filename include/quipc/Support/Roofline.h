//===- Roofline.h - Rough times, in nanoseconds on one card -----*- C++ -*-===//

#ifndef QUIPC_SUPPORT_ROOFLINE_H
#define QUIPC_SUPPORT_ROOFLINE_H

#include "mlir/IR/BuiltinTypes.h"
#include "mlir/IR/Value.h"
#include "quipc/Target/Cards.h"

namespace quipc {

/// On a module: the name of the card that it is planned for. The CPU target has
/// one too, so that it runs the same program.
inline constexpr llvm::StringLiteral kCardAttr = "quip.card";

/// That of the nearest module around `op` that has one, or the default.
target::Card getCard(mlir::Operation *op);

class Roofline {
public:
  static constexpr double kLinkBytesPerNs = 25;
  static constexpr double kLaunch = 1000, kLibraryLaunch = 3000,
                          kLinkLatency = 10000;
  /// How many times as long as its forward pass attention's backward pass
  /// takes.
  static constexpr double kAttentionBackward = 2.5;

  /// For the card that `op` is planned for.
  explicit Roofline(mlir::Operation *op);

  static double cross(int64_t bytes) {
    return kLinkLatency + static_cast<double>(bytes) / kLinkBytesPerNs;
  }
  double move(int64_t bytes) const {
    return static_cast<double>(bytes) / bytesPerNs;
  }
  /// For `elements` x `depth` multiplications and additions.
  double multiply(int64_t elements, int64_t depth, mlir::Type element) const;
  /// For the forward pass, with [batch, length, heads, size] tensors.
  double attend(mlir::Value query, mlir::Value key, bool causal) const;

private:
  double bytesPerNs, halfFlopsPerNs, wideFlopsPerNs, attentionFlopsPerNs;
};

} // namespace quipc

#endif // QUIPC_SUPPORT_ROOFLINE_H
