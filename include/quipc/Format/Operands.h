// The memory that a verified artifact's operations touch.

#ifndef QUIPC_FORMAT_OPERANDS_H
#define QUIPC_FORMAT_OPERANDS_H

#include "quipc/Format/Artifact_generated.h"

namespace quipc::fb {

struct Operand {
  enum Use : uint8_t { Read, Written, Workspace };

  const Region &region;
  /// Null where the operation knows only bytes.
  const ViewT *view;
  Use use;
};

/// For a choice, those of all its alternatives.
std::vector<Operand> listOperands(const OperationUnion &operation);

bool overlap(const Region &one, const Region &other);

} // namespace quipc::fb

#endif // QUIPC_FORMAT_OPERANDS_H
