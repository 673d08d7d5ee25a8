// Sizes and layouts of a verified artifact's tensors and views.

#ifndef QUIPC_FORMAT_LAYOUT_H
#define QUIPC_FORMAT_LAYOUT_H

#include "quipc/Format/Artifact_generated.h"

#include <cstddef>
#include <cstdint>

namespace quipc::fb {

constexpr size_t segmentAlignment = 256;
constexpr size_t hyperparametersPerGroup = 8;

size_t elementBytes(DType dtype);
size_t tensorBytes(const TensorT &tensor);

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
