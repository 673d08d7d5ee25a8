#include "Checker.h"

#include <array>
#include <bit>

namespace quipc::fb {
namespace {

/// CUDA's limits.
constexpr size_t mostParameterBytes = 4096, mostMapDimensions = 5;
constexpr int64_t mapAlignment = 16, largestBox = 256;

class LaunchVerifier : Checker {
public:
  LaunchVerifier(const Checker &checker, const LaunchT &launch)
      : Checker(checker), launch(launch) {}

  void verify() const {
    const ArgumentsT &arguments = *launch.arguments;
    require(artifact.target == Target::Cuda || arguments.tensor_maps.empty(),
            "only a CUDA kernel takes tensor maps");
    require(!arguments.bytes.empty() &&
                arguments.bytes.size() <= mostParameterBytes,
            "a kernel cannot take ", arguments.bytes.size(),
            " bytes of arguments");
    for (uint32_t operand : arguments.passed)
      getOperand(operand);
    for (const Pointer &pointer : arguments.pointers)
      verifyPointer(pointer, sizeof(void *), 0);
    for (const auto &map : arguments.tensor_maps)
      verifyTensorMap(*map);
  }

private:
  const Region &getOperand(uint32_t number) const {
    require(number < launch.operands.size(), "operand ", number,
            " does not exist");
    return launch.operands[number];
  }

  void verifyPointer(const Pointer &pointer, size_t fieldBytes,
                     uint64_t reach) const {
    require(fits(pointer.at(), fieldBytes, launch.arguments->bytes.size()),
            "a field at byte ", pointer.at(), " lies outside the arguments");
    require(
        fits(pointer.offset(), reach, getOperand(pointer.operand()).bytes()),
        "the field at byte ", pointer.at(), " reaches beyond its operand");
  }

  void verifyTensorMap(const TensorMapT &map) const {
    size_t rank = map.extents.size();
    require(map.data && rank >= 1 && rank <= mostMapDimensions &&
                map.strides.size() + 1 == rank && map.box.size() == rank,
            "a tensor map needs data, and 1 to ", mostMapDimensions,
            " dimensions");
    require(std::has_single_bit(map.element_bytes) && map.element_bytes <= 4 &&
                std::ranges::count(std::array{0U, 32U, 64U, 128U},
                                   map.swizzle_bytes) != 0,
            "a tensor map has an unknown element or swizzle");
    int64_t reach = map.element_bytes;
    for (size_t axis = 0; axis < rank; ++axis) {
      int64_t stride = axis == 0 ? map.element_bytes : map.strides[axis - 1];
      require(map.extents[axis] >= 1 && map.box[axis] >= 1 &&
                  map.box[axis] <= largestBox && stride > 0 &&
                  (axis == 0 || stride % mapAlignment == 0),
              "the TMA cannot copy ", listText(map.box), " of ",
              listText(map.extents), " with the strides ",
              listText(map.strides));
      reach = add(reach, multiply(map.extents[axis] - 1, stride));
    }
    verifyPointer(*map.data, tensorMapBytes, reach);
    require((getOperand(map.data->operand()).offset() + map.data->offset()) %
                    mapAlignment ==
                0,
            "a tensor map's data is misaligned");
  }

  const LaunchT &launch;
};

} // namespace

void verifyLaunch(const Checker &checker, const LaunchT &launch) {
  checker.require(launch.kernel < checker.artifact.kernels.size(), "kernel ",
                  launch.kernel, " does not exist");
  checker.require(launch.inputs <= launch.operands.size(),
                  "has more inputs than operands");
  if (launch.arguments)
    LaunchVerifier(checker, launch).verify();
}

} // namespace quipc::fb
