// The file that makes a folder a checkpoint.

#ifndef QUIPC_RUNTIME_STORAGE_MANIFEST_H
#define QUIPC_RUNTIME_STORAGE_MANIFEST_H

#include "storage/Frozen.h"

namespace quipc::storage {

struct Manifest {
  Digest weights, optimizer, extra;
  FrozenIdentities frozen;
  /// The weights that training did not write, but the caller asked to keep.
  std::vector<std::string> held;
};

std::string printManifest(const Manifest &manifest);
Manifest readManifest(const InputFile &file);

} // namespace quipc::storage

#endif // QUIPC_RUNTIME_STORAGE_MANIFEST_H
