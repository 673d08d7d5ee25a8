// Strided floating-point matrices, and what one thread does with them.

#ifndef QUIPC_RUNTIME_CPU_MATRIX_H
#define QUIPC_RUNTIME_CPU_MATRIX_H

#include "quipc/Format/Layout.h"

#include <vector>

namespace quipc::runtime::cpu {

struct Matrix {
  std::byte *data;
  fb::DType dtype;
  int64_t rows, columns;
  /// The elements between rows, or if not `rowMajor`, between columns.
  int64_t leadingDimension;
  bool rowMajor = true;

  Matrix transposed() const {
    return {data, dtype, columns, rows, leadingDimension, !rowMajor};
  }
  Matrix sliceRows(int64_t first, int64_t count) const {
    Matrix slice = *this;
    slice.data +=
        first * (rowMajor ? leadingDimension : 1) * fb::elementBytes(dtype);
    slice.rows = count;
    return slice;
  }
  Matrix sliceColumns(int64_t first, int64_t count) const {
    return transposed().sliceRows(first, count).transposed();
  }
  template <typename Element>
  Element *row(int64_t index) const {
    return reinterpret_cast<Element *>(data) + index * leadingDimension;
  }
};

/// Reusable room for one f32 matrix at a time.
class Scratch {
public:
  /// Row-major, with unspecified contents.
  Matrix take(int64_t rows, int64_t columns);
  Matrix zeros(int64_t rows, int64_t columns);
  /// A dense f32 copy with the same orientation.
  Matrix widen(const Matrix &source);

private:
  std::vector<float> storage;
};

/// Copies row-major matrices of one type, of f32 and a 16-bit type, or E4M3 to
/// f32.
void copy(const Matrix &source, const Matrix &destination);

/// result = scale * lhs x rhs + keep * result, all f32 or all f64.
void multiply(const Matrix &lhs, const Matrix &rhs, const Matrix &result,
              float scale = 1, float keep = 0);

/// Leaves the choice of threads to the callers of `multiply`.
void disableBlasThreads();

} // namespace quipc::runtime::cpu

#endif // QUIPC_RUNTIME_CPU_MATRIX_H
