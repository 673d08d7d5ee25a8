//===- Interface.h - The text of a generated library ------------*- C++ -*-===//

#ifndef QUIPC_LIB_LIBRARY_INTERFACE_H
#define QUIPC_LIB_LIBRARY_INTERFACE_H

#include "quipc/Format/Artifact_generated.h"
#include "llvm/ADT/ArrayRef.h"
#include "llvm/Support/Error.h"

namespace quipc {

llvm::Expected<std::unique_ptr<fb::ArtifactT>>
unpackArtifact(llvm::StringRef bytes);

struct LibraryText {
  std::string header, source, cmakePackage;
};

/// Joins the runs of ASCII letters and digits with '_'. Starts with `prefix` if
/// it would otherwise not start with a letter.
std::string toIdentifier(llvm::StringRef text, llvm::StringRef prefix);

std::string getWeightsFileName(llvm::StringRef name);

/// `bytes` is the artifact's file. The library loads `dependencies` before its
/// back end.
LibraryText generateLibraryText(const fb::ArtifactT &artifact,
                                llvm::StringRef bytes, llvm::StringRef name,
                                llvm::ArrayRef<std::string> dependencies);

} // namespace quipc

#endif // QUIPC_LIB_LIBRARY_INTERFACE_H
