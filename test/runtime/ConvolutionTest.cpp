#include "Pipeline.h"

#include <array>
#include <cmath>
#include <map>

namespace quipc::test {
namespace {

using fb::Computed, fb::DType;

struct Geometry {
  Shape input, filter, stride, padding, dilation;

  int64_t groups() const { return input[3] / filter[3]; }

  Shape output() const {
    auto extent = [&](size_t axis) {
      int64_t reach = (filter[axis + 1] - 1) * dilation[axis] + 1;
      return (input[axis + 1] + 2 * padding[axis] - reach) / stride[axis] + 1;
    };
    return {input[0], extent(0), extent(1), filter[0]};
  }
};

template <typename Visit>
void forEachIndex(const Shape &shape, const Visit &visit) {
  for (Shape at(4); at[0] < shape[0]; ++at[0])
    for (at[1] = 0; at[1] < shape[1]; ++at[1])
      for (at[2] = 0; at[2] < shape[2]; ++at[2])
        for (at[3] = 0; at[3] < shape[3]; ++at[3])
          visit(at);
}

/// Visits the output, input and filter elements that meet in each product.
template <typename Visit>
void forEachProduct(const Geometry &geometry, const Visit &visit) {
  const Shape &filter = geometry.filter;
  forEachIndex(geometry.output(), [&](const Shape &out) {
    int64_t group = out[3] / (filter[0] / geometry.groups());
    forEachIndex({1, filter[1], filter[2], filter[3]}, [&](const Shape &tap) {
      Shape in{out[0], 0, 0, group * filter[3] + tap[3]};
      for (size_t axis : {1, 2}) {
        in[axis] = out[axis] * geometry.stride[axis - 1] -
                   geometry.padding[axis - 1] +
                   tap[axis] * geometry.dilation[axis - 1];
        if (in[axis] < 0 || in[axis] >= geometry.input[axis])
          return;
      }
      visit(std::array{out, in, Shape{out[3], tap[1], tap[2], tap[3]}});
    });
  });
}

void checkConvolution(const Geometry &geometry, DType dtype, Computed computed,
                      uint32_t gpuArch) {
  // In the order of `Computed`.
  std::array shapes{geometry.output(), geometry.input, geometry.filter};
  auto written = static_cast<size_t>(computed);
  LibraryCalls calls(gpuArch);
  std::vector<Array> arrays;
  arrays.reserve(shapes.size());
  for (const Shape &shape : shapes)
    arrays.push_back(arrays.size() == written ? calls.output(dtype, shape)
                                              : calls.input(dtype, shape));
  fb::ConvolutionT convolution =
      plainConvolution(arrays[1].view(), arrays[2].view(), arrays[0].view());
  convolution.computed = computed;
  convolution.stride = geometry.stride;
  convolution.padding = geometry.padding;
  convolution.dilation = geometry.dilation;
  convolution.groups = geometry.groups();
  addCommand(calls.step(), std::move(convolution));
  calls.runStep();

  std::map<Shape, double> sums;
  forEachProduct(geometry, [&](const std::array<Shape, 3> &at) {
    size_t lhs = (written + 1) % 3, rhs = (written + 2) % 3;
    sums[at[written]] += arrays[lhs].get(at[lhs]) * arrays[rhs].get(at[rhs]);
  });
  // The sums are exact in f32, so only a 16-bit result is rounded.
  double precision = dtype == DType::BF16 ? 0x1p-8 : 0;
  forEachIndex(shapes[written], [&](const Shape &at) {
    ASSERT_NEAR(arrays[written].get(at), sums[at],
                precision * std::abs(sums[at]))
        << fb::EnumNameComputed(computed) << testing::PrintToString(at);
  });
}

class ConvolutionTest : public testing::TestWithParam<Geometry> {};

TEST_P(ConvolutionTest, EqualsTheSumOfProducts) {
  for (DType dtype : {DType::F64, DType::F32, DType::BF16})
    for (Computed computed : fb::EnumValuesComputed())
      checkConvolution(GetParam(), dtype, computed, 0);
}

TEST_P(ConvolutionTest, EqualsItOnAGpuWithoutAWorkspace) {
  if (countGpus() == 0)
    GTEST_SKIP() << "no GPU";
  for (DType dtype : {DType::F32, DType::BF16})
    for (Computed computed : fb::EnumValuesComputed())
      checkConvolution(GetParam(), dtype, computed, 80);
  EXPECT_THROW(checkConvolution(GetParam(), DType::F64, Computed::Output, 80),
               std::runtime_error);
}

INSTANTIATE_TEST_SUITE_P(
    Shapes, ConvolutionTest,
    testing::Values(
        Geometry{{2, 5, 6, 3}, {4, 3, 2, 3}, {1, 1}, {1, 0}, {1, 1}},
        Geometry{{1, 9, 8, 4}, {6, 2, 3, 2}, {3, 2}, {2, 3}, {2, 1}},
        Geometry{{2, 17, 18, 2}, {2, 1, 3, 1}, {1, 1}, {0, 1}, {1, 2}},
        Geometry{{1, 1, 1, 1}, {1, 1, 1, 1}, {1, 1}, {0, 0}, {1, 1}}));

} // namespace
} // namespace quipc::test
