//===- Addresses.cpp - Placed buffers in an artifact's terms --------------===//

#include "quipc/Providers/Addresses.h"

using namespace mlir;
using namespace quipc;

fb::DType quipc::getDType(Type element) {
  using enum fb::DType;
  if (isa<FloatType>(element))
    return element.isBF16()     ? BF16
           : element.isF16()    ? F16
           : element.isF32()    ? F32
           : element.isFloat(8) ? E4M3
                                : F64;
  constexpr std::array kByLogOfWidth = {Bool, Bool, Bool, I8, I16, I32, I64};
  return element.isUnsignedInteger()
             ? U8
             : kByLogOfWidth[llvm::Log2_32(element.getIntOrFloatBitWidth())];
}

fb::Region Addresses::getRegion(const Tensor &tensor) const {
  qexec::BufferOp buffer = qexec::getBufferOf(tensor.view);
  int64_t skipped =
      tensor.layout.offset * quip::elementBytes(tensor.getElement());
  return fb::Region(segments.at(*buffer.getSegment()),
                    *buffer.getOffset() + skipped, buffer.getBytes() - skipped);
}

std::unique_ptr<fb::ViewT> Addresses::getView(const Tensor &tensor) const {
  if (!tensor)
    return nullptr;
  auto view = std::make_unique<fb::ViewT>();
  view->region = std::make_unique<fb::Region>(getRegion(tensor));
  view->dtype = getDType(tensor.getElement());
  view->shape = ArrayRef<int64_t>(tensor.layout.shape);
  view->strides = ArrayRef<int64_t>(tensor.layout.strides);
  return view;
}

std::unique_ptr<fb::Region> Addresses::getWorkspace(qexec::CallOp call) const {
  // An empty buffer has no place.
  if (call.getWorkspace().getType().getNumElements() == 0)
    return std::make_unique<fb::Region>(segments.at(qexec::kArenaSegment), 0,
                                        0);
  // The calls of an epilogue share a buffer.
  fb::Region buffer = getRegion(call.getWorkspace());
  return std::make_unique<fb::Region>(
      buffer.segment(), buffer.offset(),
      call.getWorkspace().getType().getNumElements());
}
