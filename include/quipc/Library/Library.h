//===- Library.h - A training step that C programs link ---------*- C++ -*-===//

#ifndef QUIPC_LIBRARY_LIBRARY_H
#define QUIPC_LIBRARY_LIBRARY_H

#include "llvm/Support/Error.h"

#include <string>

namespace quipc {

struct LibraryOptions {
  /// Starts the name of each file and C symbol. See `checkLibraryName`.
  std::string name;
  std::string folder;
  /// The archive that the artifact was compiled from, for its weights.
  std::string archive;
  /// The folder that holds quipc's own lib/ and include/.
  std::string installation;
};

/// Makes a library's name of a file's: "my-model.pt2" gives "my_model".
std::string deriveLibraryName(llvm::StringRef path);
llvm::Error checkLibraryName(llvm::StringRef name);

/// Writes a shared library that holds the artifact, its header, the runtime and
/// a CMake package. Returns whether the archive had weights to go with them.
llvm::Expected<bool> writeLibrary(llvm::StringRef artifact,
                                  const LibraryOptions &options);

/// Writes the initial values of the artifact's parameters, buffers and frozen
/// tensors as safetensors. Returns false, having written nothing, if the
/// archive has no weights.
llvm::Expected<bool> writeInitialWeights(llvm::StringRef artifact,
                                         llvm::StringRef archive,
                                         llvm::StringRef path);

/// The same, for an artifact that is about to be written to `path`. The weights
/// go beside it, but replace only those that were written for an artifact.
llvm::Error writeWeightsBeside(llvm::StringRef artifact,
                               llvm::StringRef archive, llvm::StringRef path);

} // namespace quipc

#endif // QUIPC_LIBRARY_LIBRARY_H
