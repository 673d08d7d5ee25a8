#include "Fixture.h"

#include <cmath>
#include <cstring>
#include <tuple>

namespace quipc::test {
namespace {

using fb::DType;

enum class Addend : uint8_t { None, Row, Dense, InPlace };

struct Types {
  DType operands, result;
  int resultPrecision;
};

struct Size {
  int64_t batches, rows, columns, depth;
};

/// The inputs' sums are exact in f32, so only the last rounding is left.
double roundToEven(double value, int precision) {
  int exponent = 0;
  double fraction = std::frexp(value, &exponent);
  return std::ldexp(std::nearbyint(std::ldexp(fraction, precision)),
                    exponent - precision);
}

void checkProduct(Types types, Addend kind, Size size, bool lhsTransposed,
                  bool rhsTransposed) {
  auto [batches, rows, columns, depth] = size;
  LibraryCalls calls;
  // This splits the result into more tiles, whatever the number of cores.
  calls.artifact.deterministic = true;
  // The leading dimensions are padded, and one rhs serves all the batches.
  Array lhs =
      calls.input(types.operands, {batches, rows, depth},
                  lhsTransposed ? Shape{depth * (rows + 3), 1, rows + 3}
                                : Shape{rows * (depth + 3), depth + 3, 1});
  Array rhs = calls.input(types.operands, {batches, depth, columns},
                          rhsTransposed ? Shape{0, 1, depth + 1}
                                        : Shape{0, columns + 1, 1});
  Shape shape{batches, rows, columns};
  Array addend = calls.input(types.result, shape,
                             kind == Addend::Row ? Shape{0, 0, 1} : Shape{});
  Array result = calls.output(types.result, shape);

  fb::MatmulT matmul;
  matmul.lhs = lhs.view();
  matmul.rhs = rhs.view();
  matmul.result = result.view();
  matmul.workspace = LibraryCalls::noWorkspace();
  if (kind == Addend::InPlace) {
    std::memcpy(result.data, addend.data, result.bytes);
    matmul.addend = result.view();
  } else if (kind != Addend::None) {
    matmul.addend = addend.view();
  }
  addCommand(calls.step(), std::move(matmul));
  calls.runStep();

  for (int64_t batch = 0; batch < batches; ++batch) {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = 0; column < columns; ++column) {
        Shape index{batch, row, column};
        double sum = kind == Addend::None ? 0 : addend.get(index);
        for (Shape left{batch, row, 0}, right{batch, 0, column};
             left[2] < depth; ++left[2], ++right[1])
          sum += lhs.get(left) * rhs.get(right);
        ASSERT_EQ(result.get(index), roundToEven(sum, types.resultPrecision))
            << "at " << testing::PrintToString(index) << " of "
            << testing::PrintToString(shape);
      }
    }
  }
}

class MatmulTest : public testing::TestWithParam<std::tuple<Types, Addend>> {};

TEST_P(MatmulTest, EqualsTheRoundedExactSum) {
  auto [types, addend] = GetParam();
  for (Size size : {Size{3, 5, 7, 9}, Size{1, 1, 7, 4}, Size{2, 6, 1, 4},
                    Size{1, 4, 5, 1}, Size{1, 1, 1, 1}})
    for (bool lhsTransposed : {false, true})
      for (bool rhsTransposed : {false, true})
        checkProduct(types, addend, size, lhsTransposed, rhsTransposed);
}

TEST_P(MatmulTest, CoversAResultOfManyTiles) {
  auto [types, addend] = GetParam();
  checkProduct(types, addend, {1, 101, 117, 140}, true, false);
  checkProduct(types, addend, {2, 75, 50, 150}, false, true);
}

INSTANTIATE_TEST_SUITE_P(
    Cpu, MatmulTest,
    testing::Combine(testing::Values(Types{DType::F64, DType::F64, 53},
                                     Types{DType::F32, DType::F32, 24},
                                     Types{DType::BF16, DType::F32, 24},
                                     Types{DType::BF16, DType::BF16, 8},
                                     Types{DType::F16, DType::F16, 11}),
                     testing::Values(Addend::None, Addend::Row, Addend::Dense,
                                     Addend::InPlace)));

} // namespace
} // namespace quipc::test
