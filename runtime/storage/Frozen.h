// Tells base models apart by a few elements of each frozen tensor. A hash would
// need all of them, and would refuse a table that another machine rounds
// differently.

#ifndef QUIPC_RUNTIME_STORAGE_FROZEN_H
#define QUIPC_RUNTIME_STORAGE_FROZEN_H

#include "storage/Tensors.h"

namespace quipc::storage {

struct FrozenSample {
  /// As `F32[2, 3]`.
  std::string type;
  /// Each element's bits.
  std::vector<uint64_t> elements;
};

struct FrozenSamples {
  /// Whether the artifact has an evaluation, which may read further tensors.
  bool evaluates = false;
  std::map<std::string, FrozenSample> tensors;
};

FrozenSamples sampleFrozenTensors(quipc_trainer *trainer);

/// How the stored model differs from the trainer's, if it does.
std::optional<std::string> findMismatch(const FrozenSamples &wanted,
                                        const FrozenSamples &stored);

} // namespace quipc::storage

#endif // QUIPC_RUNTIME_STORAGE_FROZEN_H
