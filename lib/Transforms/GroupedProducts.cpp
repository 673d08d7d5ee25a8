//===- GroupedProducts.cpp - Rewrites of grouped products -----------------===//

#include "GroupedProducts.h"
#include "dialects/Quip/TensorBuilder.h"
#include "quipc/Analysis/Indexing.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

LogicalResult quipc::absorbIntoOuter(AddOp op, PatternRewriter &rewriter) {
  for (auto [term, other] :
       {std::pair(op.getRhs(), op.getLhs()), {op.getLhs(), op.getRhs()}}) {
    auto outer = term.getDefiningOp<GroupedOuterOp>();
    if (!outer || !term.hasOneUse() || isHalf(elementOf(op)))
      continue;
    TensorBuilder b(rewriter, term.getLoc());
    Value addend = other;
    if (other.getDefiningOp<ReadOp>() &&
        (!outer.getAddend() || getAccumulator(outer))) {
      // A state's total goes to the first of a chain.
      rewriter.setInsertionPoint(outer);
      addend = rewriter.clone(*other.getDefiningOp())->getResult(0);
      if (outer.getAddend())
        addend = b.add(addend, outer.getAddend());
    } else if (outer.getAddend() || !other.getDefiningOp<GroupedOuterOp>() ||
               !other.hasOneUse()) {
      continue;
    }
    rewriter.replaceOp(
        op, b.create<GroupedOuterOp>(op.getType(), outer.getLhs(),
                                     outer.getRhs(), outer.getRoute(), addend));
    rewriter.eraseOp(outer);
    return success();
  }
  return failure();
}

template <typename OpT>
static LogicalResult sortRows(OpT op, PatternRewriter &rewriter) {
  if (op.isCounted() || elementOf(op.getRoute()).isInteger(32))
    return failure();
  Value table = SortRowsOp::create(rewriter, op.getRoute().getLoc(),
                                   op.getRoute(), op.countGroups());
  rewriter.modifyOpInPlace(op, [&] { op.getRouteMutable().assign(table); });
  return success();
}

void quipc::addSortingPatterns(RewritePatternSet &patterns) {
  patterns.add(sortRows<GroupedMatmulOp>).add(sortRows<GroupedOuterOp>);
}
