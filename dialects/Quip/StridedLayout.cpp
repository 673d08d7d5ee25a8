//===- StridedLayout.cpp - A view as strides into memory ------------------===//

#include "dialects/Quip/StridedLayout.h"
#include "llvm/ADT/STLExtras.h"

using namespace quipc;

StridedLayout StridedLayout::dense(llvm::ArrayRef<int64_t> shape) {
  StridedLayout layout;
  layout.shape.assign(shape);
  layout.strides.resize(shape.size());
  int64_t stride = 1;
  for (size_t dim = shape.size(); dim-- > 0; stride *= shape[dim])
    layout.strides[dim] = stride;
  return layout;
}

bool StridedLayout::isDense() const {
  StridedLayout expected = dense(shape);
  for (auto [size, stride, denseStride] :
       llvm::zip(shape, strides, expected.strides))
    if (size != 1 && stride != denseStride)
      return false;
  return true;
}

std::optional<StridedLayout>
StridedLayout::reshape(llvm::ArrayRef<int64_t> newShape) const {
  // Runs of dimensions that are evenly spaced as a whole, innermost last.
  struct Run {
    int64_t size, stride;
  };
  llvm::SmallVector<Run> runs;
  for (auto [size, stride] : llvm::zip(shape, strides)) {
    if (size == 1)
      continue;
    if (!runs.empty() && runs.back().stride == size * stride)
      runs.back() = {runs.back().size * size, stride};
    else
      runs.push_back({size, stride});
  }

  StridedLayout result = dense(newShape);
  result.offset = offset;
  for (size_t dim = newShape.size(); dim-- > 0;) {
    int64_t size = newShape[dim];
    if (size <= 1)
      continue;
    if (runs.empty() || runs.back().size % size != 0)
      return std::nullopt;
    result.strides[dim] = runs.back().stride;
    runs.back() = {runs.back().size / size, runs.back().stride * size};
    if (runs.back().size == 1)
      runs.pop_back();
  }
  return result;
}
