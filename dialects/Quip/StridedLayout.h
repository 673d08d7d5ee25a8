//===- StridedLayout.h - A view as strides into memory ----------*- C++ -*-===//

#ifndef QUIPC_DIALECTS_QUIP_STRIDEDLAYOUT_H
#define QUIPC_DIALECTS_QUIP_STRIDEDLAYOUT_H

#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/SmallVector.h"

#include <optional>

namespace quipc {

/// Element (i, j, ..) is at offset + i * strides[0] + j * strides[1] + ...
struct StridedLayout {
  llvm::SmallVector<int64_t, 4> shape, strides;
  int64_t offset = 0;

  static StridedLayout dense(llvm::ArrayRef<int64_t> shape);

  /// Whether the elements are adjacent and in row-major order.
  bool isDense() const;

  /// The same elements in another shape, if strides can express that.
  std::optional<StridedLayout> reshape(llvm::ArrayRef<int64_t> newShape) const;
};

} // namespace quipc

#endif // QUIPC_DIALECTS_QUIP_STRIDEDLAYOUT_H
