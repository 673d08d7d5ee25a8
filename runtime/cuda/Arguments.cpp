#include "cuda/Arguments.h"

#include "cuda/Driver.h"
#include "quipc/Format/Layout.h"

#include <cstring>

namespace quipc::runtime::cuda {
namespace {

static_assert(sizeof(CUtensorMap) == fb::tensorMapBytes);

CUtensorMap encode(const fb::TensorMapT &map, void *data) {
  std::vector<cuuint64_t> extents(map.extents.begin(), map.extents.end()),
      strides(map.strides.begin(), map.strides.end());
  std::vector<cuuint32_t> box(map.box.begin(), map.box.end()),
      steps(box.size(), 1);
  // The driver wants an address even for no strides.
  strides.push_back(0);
  CUtensorMap encoded{};
  checkDriver(QUIPC_DRIVER(cuTensorMapEncodeTiled)(
                  &encoded,
                  map.element_bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                  : map.element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                           : CU_TENSOR_MAP_DATA_TYPE_UINT32,
                  extents.size(), data, extents.data(), strides.data(),
                  box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
                  map.swizzle_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                  : map.swizzle_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                  : map.swizzle_bytes == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                                            : CU_TENSOR_MAP_SWIZZLE_NONE,
                  CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                  CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
              "describe a tensor to the TMA");
  return encoded;
}

} // namespace

std::vector<uint8_t> fillArguments(const Image &image,
                                   const fb::LaunchT &launch) {
  std::vector<uint8_t> bytes = image.fillPointers(launch);
  for (const auto &map : launch.arguments->tensor_maps) {
    CUtensorMap encoded = encode(*map, image.address(launch, *map->data));
    std::memcpy(&bytes[map->data->at()], &encoded, sizeof(encoded));
  }
  return bytes;
}

} // namespace quipc::runtime::cuda
