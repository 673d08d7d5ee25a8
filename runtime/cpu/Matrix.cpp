#include "cpu/Matrix.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cblas.h>
#include <cmath>
#include <cstring>

namespace quipc::runtime::cpu {
namespace {

float fromBFloat16(uint16_t bits) {
  return std::bit_cast<float>(uint32_t{bits} << 16);
}

/// Rounds to nearest, ties to even.
uint16_t toBFloat16(float value) {
  constexpr uint16_t quietNan = 0x7FC0;
  auto bits = std::bit_cast<uint32_t>(value);
  return std::isnan(value) ? quietNan
                           : (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
}

constexpr std::array<float, 256> e4m3Values = [] {
  std::array<float, 256> values{};
  for (int bits = 0; bits < 128; ++bits) {
    int exponent = bits / 8,
        steps = exponent == 0 ? bits : (8 + bits % 8) << (exponent - 1);
    values[bits] = bits == 127 ? NAN : static_cast<float>(steps) / 512;
    values[128 + bits] = -values[bits];
  }
  return values;
}();

template <typename From, typename To, typename Conversion>
void convert(const Matrix &source, const Matrix &destination,
             Conversion conversion) {
  for (int64_t row = 0; row < source.rows; ++row)
    std::transform(source.row<From>(row),
                   source.row<From>(row) + source.columns,
                   destination.row<To>(row), conversion);
}

template <typename Element, typename Gemm>
void callGemm(Gemm gemm, const Matrix &lhs, const Matrix &rhs,
              const Matrix &result, float scale, float keep) {
  auto narrow = [](int64_t value) { return static_cast<blasint>(value); };
  gemm(CblasRowMajor, lhs.rowMajor ? CblasNoTrans : CblasTrans,
       rhs.rowMajor ? CblasNoTrans : CblasTrans, narrow(result.rows),
       narrow(result.columns), narrow(lhs.columns), scale, lhs.row<Element>(0),
       narrow(lhs.leadingDimension), rhs.row<Element>(0),
       narrow(rhs.leadingDimension), keep, result.row<Element>(0),
       narrow(result.leadingDimension));
}

} // namespace

Matrix Scratch::take(int64_t rows, int64_t columns) {
  storage.resize(std::max<size_t>(storage.size(), rows * columns));
  return {reinterpret_cast<std::byte *>(storage.data()), fb::DType::F32, rows,
          columns, columns};
}

Matrix Scratch::zeros(int64_t rows, int64_t columns) {
  Matrix matrix = take(rows, columns);
  std::fill_n(storage.begin(), rows * columns, 0.0F);
  return matrix;
}

Matrix Scratch::widen(const Matrix &source) {
  Matrix rows = source.rowMajor ? source : source.transposed();
  Matrix wide = take(rows.rows, rows.columns);
  copy(rows, wide);
  return source.rowMajor ? wide : wide.transposed();
}

void copy(const Matrix &source, const Matrix &destination) {
  if (source.dtype == destination.dtype) {
    for (int64_t row = 0; row < source.rows; ++row)
      std::memcpy(destination.sliceRows(row, 1).data,
                  source.sliceRows(row, 1).data,
                  source.columns * fb::elementBytes(source.dtype));
  } else if (source.dtype == fb::DType::E4M3) {
    convert<uint8_t, float>(source, destination,
                            [](uint8_t bits) { return e4m3Values[bits]; });
  } else if (source.dtype == fb::DType::BF16) {
    convert<uint16_t, float>(source, destination, fromBFloat16);
  } else if (destination.dtype == fb::DType::BF16) {
    convert<float, uint16_t>(source, destination, toBFloat16);
  } else if (source.dtype == fb::DType::F16) {
    convert<_Float16, float>(source, destination, [](_Float16 value) {
      return static_cast<float>(value);
    });
  } else {
    convert<float, _Float16>(source, destination, [](float value) {
      return static_cast<_Float16>(value);
    });
  }
}

void multiply(const Matrix &lhs, const Matrix &rhs, const Matrix &result,
              float scale, float keep) {
  if (result.dtype == fb::DType::F64)
    callGemm<double>(scipy_cblas_dgemm, lhs, rhs, result, scale, keep);
  else
    callGemm<float>(scipy_cblas_sgemm, lhs, rhs, result, scale, keep);
}

void disableBlasThreads() { scipy_openblas_set_num_threads(1); }

} // namespace quipc::runtime::cpu
