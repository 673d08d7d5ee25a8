//===- Location.h - Where in the user's model an op came from ---*- C++ -*-===//

#ifndef QUIPC_SUPPORT_LOCATION_H
#define QUIPC_SUPPORT_LOCATION_H

#include "mlir/IR/BuiltinAttributes.h"
#include "mlir/IR/Location.h"

#include <string>

namespace quipc {

// An imported op's location is NameLoc(module path, source), or the source
// alone outside any module. The source is a FileLineColLoc, or, for a line
// inside a library, CallSiteLoc(that line, the user's own line).

/// "model.layers.0.mlp", or empty.
llvm::StringRef getModulePath(mlir::Location location);

/// "in model.layers.0.mlp at mlp.py:12, called from train.py:40", or empty.
std::string describeLocation(mlir::Location location);

/// The `quip.check_index` of a condition has a FusedLoc of its location and
/// its message. Nothing uses its result. Gives null for any other location.
mlir::StringAttr getConditionMessage(mlir::Location location);

} // namespace quipc

#endif // QUIPC_SUPPORT_LOCATION_H
