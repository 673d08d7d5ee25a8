#include "core/Dlpack.h"

#include "quipc/Format/Layout.h"

#include <dlpack/dlpack.h>

namespace quipc::runtime {
namespace {

/// kDLBool, which headers before DLPack 0.8 lack.
constexpr uint8_t boolCode = 6;

uint8_t typeCode(fb::DType dtype) {
  switch (dtype) {
  case fb::DType::Bool:
    return boolCode;
  case fb::DType::U8:
  case fb::DType::E4M3:
    return kDLUInt;
  case fb::DType::I8:
  case fb::DType::I16:
  case fb::DType::I32:
  case fb::DType::I64:
    return kDLInt;
  case fb::DType::BF16:
    return kDLBfloat;
  case fb::DType::F16:
  case fb::DType::F32:
  case fb::DType::F64:
    break;
  }
  return kDLFloat;
}

struct ExportedTensor {
  DLManagedTensor managed;
  Memory segment;
  std::vector<int64_t> shape;
};

} // namespace

void *exportDlpack(const Image &image, const fb::TensorT &tensor, int device) {
  auto exported = std::make_unique<ExportedTensor>();
  exported->segment = image.segments[tensor.segment];
  exported->shape = tensor.shape;
  if (tensor.shard_elements != 0)
    exported->shape = {static_cast<int64_t>(tensor.shard_elements)};

  DLTensor &view = exported->managed.dl_tensor;
  view.data = image.address(tensor);
  view.device = {image.artifact->target == fb::Target::Cuda ? kDLCUDA : kDLCPU,
                 device};
  view.ndim = static_cast<int>(exported->shape.size());
  view.dtype = {typeCode(tensor.dtype),
                static_cast<uint8_t>(8 * fb::elementBytes(tensor.dtype)), 1};
  view.shape = exported->shape.data();
  view.strides = nullptr;
  view.byte_offset = 0;

  exported->managed.manager_ctx = exported.get();
  exported->managed.deleter = [](DLManagedTensor *managed) {
    delete static_cast<ExportedTensor *>(managed->manager_ctx);
  };
  return &exported.release()->managed;
}

} // namespace quipc::runtime
