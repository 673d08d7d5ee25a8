//===- Inspect.h - An artifact, described for people ------------*- C++ -*-===//

#ifndef QUIPC_INSPECT_INSPECT_H
#define QUIPC_INSPECT_INSPECT_H

#include "quipc/Format/Artifact_generated.h"
#include "llvm/Support/Error.h"
#include "llvm/Support/MemoryBufferRef.h"

namespace quipc {

enum class ReportFormat : uint8_t { Table, Json, Html };

/// Describes a `.quip` file. It runs none of the file's code.
llvm::Expected<std::string> inspect(llvm::MemoryBufferRef file,
                                    ReportFormat format);
/// The same for an artifact that is known to be sound, and may lack its code.
llvm::Expected<std::string> inspect(const fb::ArtifactT &artifact,
                                    llvm::StringRef path, ReportFormat format);

} // namespace quipc

#endif // QUIPC_INSPECT_INSPECT_H
