//===- GroupedProducts.h - Rewrites of grouped products ---------*- C++ -*-===//

#ifndef QUIPC_LIB_TRANSFORMS_GROUPEDPRODUCTS_H
#define QUIPC_LIB_TRANSFORMS_GROUPEDPRODUCTS_H

#include "dialects/Quip/GroupedOps.h"
#include "mlir/IR/PatternMatch.h"

namespace quipc {

/// A weight's gradient adds to its running total in place.
mlir::LogicalResult absorbIntoOuter(quip::AddOp op,
                                    mlir::PatternRewriter &rewriter);

/// Products get a table in place of their rows' choices. CSE then leaves one
/// for each routing.
void addSortingPatterns(mlir::RewritePatternSet &patterns);

} // namespace quipc

#endif // QUIPC_LIB_TRANSFORMS_GROUPEDPRODUCTS_H
