//===- KernelArguments.h - A kernel's struct, as data -----------*- C++ -*-===//

#ifndef QUIPC_PROVIDERS_KERNELARGUMENTS_H
#define QUIPC_PROVIDERS_KERNELARGUMENTS_H

#include "quipc/Providers/Providers.h"
#include "quipc/Providers/Tensors.h"

namespace quipc {

/// One dimension of a tensor that the TMA copies. The first must have adjacent
/// elements.
struct TmaAxis {
  int64_t extent, stride;
  /// How much of it one copy moves.
  int64_t box;
};

/// The elements in a row of a tile, which has the 128 bytes of the swizzle.
int64_t countPanelColumns(const Tensor &tensor);

/// Whether the TMA can address such a tensor.
bool canMap(const Tensor &tensor, llvm::ArrayRef<TmaAxis> axes);

/// Notes where a struct has addresses, which only the runtime knows.
class KernelArguments {
public:
  /// `arguments` starts as zeros. It and `launch`, which has its inputs and
  /// outputs, must outlive this.
  template <typename Struct>
  KernelArguments(Struct &arguments, const Offer::Launch &launch)
      : bytes(reinterpret_cast<char *>(&arguments), sizeof(Struct)),
        launch(launch) {
    llvm::fill(bytes, 0);
  }

  /// `field` will point `offset` bytes into `tensor`, unless that is null.
  void point(const void *field, const Tensor &tensor, int64_t offset = 0);
  /// `field` will be a descriptor for tiles with a swizzle of 128 bytes.
  void map(const void *field, const Tensor &tensor,
           llvm::ArrayRef<TmaAxis> axes);

  /// The kernel gets a pointer to each of `passed` after the struct.
  qexec::ArgumentsAttr finish(mlir::ValueRange passed = {}) const;

private:
  qexec::PointerAttr locate(const void *field, const Tensor &tensor,
                            int64_t offset) const;
  int64_t findOperand(mlir::Value view) const;

  llvm::MutableArrayRef<char> bytes;
  const Offer::Launch &launch;
  llvm::SmallVector<mlir::Attribute> fields;
};

} // namespace quipc

#endif // QUIPC_PROVIDERS_KERNELARGUMENTS_H
