//===- StoredTensors.h - The raw weights in a .pt2 file ---------*- C++ -*-===//

#ifndef QUIPC_IMPORT_STOREDTENSORS_H
#define QUIPC_IMPORT_STOREDTENSORS_H

#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/STLFunctionalExtras.h"
#include "llvm/Support/Error.h"

namespace quipc {

/// Valid during the call that receives it.
struct StoredTensor {
  /// The label of its state.
  llvm::StringRef name;
  /// As safetensors spells it: "F32", "BF16", "BOOL".
  llvm::StringRef dtype;
  llvm::ArrayRef<int64_t> shape;
  /// Dense and row-major.
  llvm::StringRef bytes;
};

using StoredTensorReceiver =
    llvm::function_ref<llvm::Error(const StoredTensor &)>;

/// False for an archive of graphs alone, or one from the meta device. Reads no
/// graph.
llvm::Expected<bool> holdsStoredTensors(llvm::StringRef path);

/// Hands over each parameter, buffer and constant that has elements, one at a
/// time and tied ones once. Fails for one without values; opens no pickle.
llvm::Error readStoredTensors(llvm::StringRef path,
                              StoredTensorReceiver receive);

} // namespace quipc

#endif // QUIPC_IMPORT_STOREDTENSORS_H
