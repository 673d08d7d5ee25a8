//===- Inspect.h - An artifact, described for people ------------*- C++ -*-===//

#ifndef QUIPC_INSPECT_INSPECT_H
#define QUIPC_INSPECT_INSPECT_H

#include "llvm/Support/Error.h"
#include "llvm/Support/MemoryBufferRef.h"

namespace quipc {

enum class ReportFormat : uint8_t { Table, Json, Html };

/// Describes a `.quip` file. It runs none of the file's code.
llvm::Expected<std::string> inspect(llvm::MemoryBufferRef file,
                                    ReportFormat format);

} // namespace quipc

#endif // QUIPC_INSPECT_INSPECT_H
