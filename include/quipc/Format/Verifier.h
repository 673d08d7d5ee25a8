// Checks that an artifact is consistent. Its machine code is not examined.

#ifndef QUIPC_FORMAT_VERIFIER_H
#define QUIPC_FORMAT_VERIFIER_H

#include "quipc/Format/Artifact_generated.h"

#include <cstddef>
#include <memory>
#include <optional>
#include <string>

namespace quipc::fb {

/// Returns the artifact's first defect, if it has one.
std::optional<std::string> findDefect(const ArtifactT &artifact);

/// The bytes of a `.quip` file.
std::string packArtifact(const ArtifactT &artifact);

/// Unpacks and verifies a `.quip` file of any version as one of the current, or
/// returns null and sets `defect`.
std::unique_ptr<ArtifactT> readArtifact(const void *data, size_t bytes,
                                        std::string &defect);

} // namespace quipc::fb

#endif // QUIPC_FORMAT_VERIFIER_H
