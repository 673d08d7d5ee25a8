//===- Codecs.h - How quantized weights are stored --------------*- C++ -*-===//

#ifndef QUIPC_DIALECTS_QUIP_CODECS_H
#define QUIPC_DIALECTS_QUIP_CODECS_H

#include "mlir/IR/TypeRange.h"

namespace quipc::quip {

/// A decoder gives this many adjacent weights at a time.
inline constexpr int64_t kDecodedGroup = 8;

struct Encoding {
  llvm::StringRef codec;
  /// Tensors, or the same as memrefs.
  mlir::TypeRange parts;
  int64_t rows, columns;
  llvm::ArrayRef<double> numbers;
};

/// Why this cannot be decoded, if it cannot.
std::optional<std::string> findDefect(const Encoding &encoding);

/// C++ statements, for both targets, that set `Real values[8]` to the weights
/// from row-major position `8 * group` on. The parts are `p0`, `p1` and so on.
std::string printDecoder(const Encoding &encoding);

/// Evenly spaced numbers.
struct Grid {
  double least, step;
  int64_t levels;
};

/// The one on which all of a codec's weights lie, if any.
std::optional<Grid> findGrid(llvm::StringRef codec);

} // namespace quipc::quip

#endif // QUIPC_DIALECTS_QUIP_CODECS_H
