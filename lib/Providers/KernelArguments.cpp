//===- KernelArguments.cpp - A kernel's struct, as data -------------------===//

#include "quipc/Providers/KernelArguments.h"

using namespace mlir;
using namespace quipc;

static constexpr int64_t kTmaAlignment = 16, kSwizzleBytes = 128;

int64_t quipc::countPanelColumns(const Tensor &tensor) {
  return kSwizzleBytes / quip::elementBytes(tensor.getElement());
}

bool quipc::canMap(const Tensor &tensor, ArrayRef<TmaAxis> axes) {
  int64_t element = quip::elementBytes(tensor.getElement());
  return tensor.isAligned(kTmaAlignment) && axes.front().stride == 1 &&
         llvm::all_of(axes.drop_front(), [&](TmaAxis axis) {
           return axis.extent == 1 ||
                  (axis.stride > 0 &&
                   axis.stride * element % kTmaAlignment == 0);
         });
}

int64_t KernelArguments::findOperand(Value view) const {
  auto operands =
      llvm::to_vector(llvm::concat<const Value>(launch.inputs, launch.outputs));
  const Value *found = llvm::find(operands, view);
  assert(found != operands.end() && "the launch does not list this view");
  return found - operands.begin();
}

qexec::PointerAttr KernelArguments::locate(const void *field,
                                           const Tensor &tensor,
                                           int64_t offset) const {
  return qexec::PointerAttr::get(
      tensor.view.getContext(), static_cast<const char *>(field) - bytes.data(),
      findOperand(tensor.view), tensor.getStart() + offset);
}

void KernelArguments::point(const void *field, const Tensor &tensor,
                            int64_t offset) {
  if (tensor)
    fields.push_back(locate(field, tensor, offset));
}

void KernelArguments::map(const void *field, const Tensor &tensor,
                          ArrayRef<TmaAxis> axes) {
  int64_t element = quip::elementBytes(tensor.getElement());
  SmallVector<int64_t> extents, strides, box;
  for (TmaAxis axis : axes) {
    extents.push_back(axis.extent);
    strides.push_back(axis.extent == 1 ? kTmaAlignment : axis.stride * element);
    box.push_back(axis.box);
  }
  Builder b(tensor.view.getContext());
  fields.push_back(qexec::TensorMapAttr::get(
      b.getContext(), locate(field, tensor, 0), element, kSwizzleBytes,
      b.getDenseI64ArrayAttr(extents),
      b.getDenseI64ArrayAttr(ArrayRef(strides).drop_front()),
      b.getDenseI64ArrayAttr(box)));
}

qexec::ArgumentsAttr KernelArguments::finish(ValueRange passed) const {
  Builder b(launch.outputs.front().getContext());
  return qexec::ArgumentsAttr::get(
      b.getContext(),
      DenseElementsAttr::getFromRawBuffer(
          VectorType::get(std::ssize(bytes), b.getI8Type()), bytes),
      b.getArrayAttr(fields),
      b.getDenseI64ArrayAttr(llvm::map_to_vector(
          passed, [&](Value view) { return findOperand(view); })));
}
