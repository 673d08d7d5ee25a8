//===- Addresses.h - Placed buffers in an artifact's terms ------*- C++ -*-===//

#ifndef QUIPC_PROVIDERS_ADDRESSES_H
#define QUIPC_PROVIDERS_ADDRESSES_H

#include "quipc/Format/Artifact_generated.h"
#include "quipc/Providers/Tensors.h"

namespace quipc {

fb::DType getDType(mlir::Type element);

/// For one device.
class Addresses {
public:
  /// From its first element to the end of its buffer.
  fb::Region getRegion(const Tensor &tensor) const;
  /// Null for a null tensor.
  std::unique_ptr<fb::ViewT> getView(const Tensor &tensor) const;
  std::unique_ptr<fb::Region> getWorkspace(qexec::CallOp call) const;

  /// The artifact's number for each of the device's segments.
  llvm::DenseMap<int64_t, uint32_t> segments;
};

} // namespace quipc

#endif // QUIPC_PROVIDERS_ADDRESSES_H
