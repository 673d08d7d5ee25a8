#include "cuda/Hopper.h"

#include <algorithm>
#include <bit>

namespace quipc::runtime::cuda {

constexpr int64_t elementBytes = 2, alignment = 16;

int Hopper::countSms() const {
  int all = attributeOf(device, cudaDevAttrMultiProcessorCount);
  return std::max(all - spareSms, all / 2);
}

cudaKernel_t Hopper::findKernel(const std::string &code, const char *symbol) {
  Library &library = libraries[code];
  if (!library)
    library = loadLibrary(findOwnCode(code));
  return cuda::findKernel(library, symbol);
}

cudaKernel_t Hopper::withAllMemory(cudaKernel_t kernel) const {
  reserveSharedMemory(kernel, hopper::sharedBytes, device);
  return kernel;
}

bool Hopper::canMap(const void *data, std::span<const Axis> axes) {
  return reinterpret_cast<uintptr_t>(data) % alignment == 0 &&
         axes[0].stride == 1 &&
         std::ranges::all_of(axes.subspan(1), [](const Axis &axis) {
           return axis.extent == 1 ||
                  (axis.stride > 0 &&
                   axis.stride * elementBytes % alignment == 0);
         });
}

hopper::TensorMap Hopper::map(void *data, std::span<const Axis> axes) {
  std::vector<cuuint64_t> extents, strides;
  std::vector<cuuint32_t> box, steps(axes.size(), 1);
  for (const Axis &axis : axes) {
    extents.push_back(axis.extent);
    strides.push_back(axis.extent == 1 ? alignment
                                       : axis.stride * elementBytes);
    box.push_back(axis.box);
  }
  CUtensorMap made{};
  checkDriver(QUIPC_DRIVER(cuTensorMapEncodeTiled)(
                  &made, CU_TENSOR_MAP_DATA_TYPE_UINT16, axes.size(), data,
                  extents.data(), &strides[1], box.data(), steps.data(),
                  CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                  CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                  CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
              "describe a tensor to the copy engine");
  return std::bit_cast<hopper::TensorMap>(made);
}

} // namespace quipc::runtime::cuda
