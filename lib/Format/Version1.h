#ifndef QUIPC_LIB_FORMAT_VERSION1_H
#define QUIPC_LIB_FORMAT_VERSION1_H

#include "quipc/Format/Artifact_generated.h"

#include <optional>

namespace quipc::fb {

/// Turns an unverified artifact of version 1 into one of version 2, or returns
/// its first defect.
std::optional<std::string> migrateVersion1(ArtifactT &artifact);

} // namespace quipc::fb

#endif // QUIPC_LIB_FORMAT_VERSION1_H
