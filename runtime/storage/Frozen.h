// Tells base models apart by a hash of each frozen tensor.

#ifndef QUIPC_RUNTIME_STORAGE_FROZEN_H
#define QUIPC_RUNTIME_STORAGE_FROZEN_H

#include "storage/Tensors.h"

namespace quipc::storage {

struct FrozenIdentity {
  /// As `F32[2, 3]`.
  std::string type;
  /// Of all its bytes. The first release's checkpoints have only the sample.
  std::string hash;
  /// The bits of a few elements, which that release requires.
  std::vector<uint64_t> sample;
};

struct FrozenIdentities {
  /// Whether the artifact has an evaluation, which may read further tensors.
  bool evaluates = false;
  /// Whether the tensors outside the model are among them, and all are hashed.
  bool isComplete = true;
  std::map<std::string, FrozenIdentity> tensors;
};

bool hasEvaluation(quipc_trainer *trainer);

FrozenIdentities identify(const Tensors &frozen, bool evaluates);

/// How the stored model differs from the one with these tensors, if it does.
std::optional<std::string> findMismatch(const Tensors &frozen, bool evaluates,
                                        const FrozenIdentities &stored);

} // namespace quipc::storage

#endif // QUIPC_RUNTIME_STORAGE_FROZEN_H
