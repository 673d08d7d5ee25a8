//===- Pieces.cpp - Concatenations whose pieces share work ----------------===//

#include "Pieces.h"
#include "quipc/Transforms/StepEditor.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

static constexpr size_t kMostPieces = 4, kMostAncestors = 64;
/// Pieces start where a vector does.
static constexpr int64_t kPieceAlignment = 8;

/// The values that `piece` is computed from, element by element.
static SetVector<Value> findAncestors(Value piece) {
  SetVector<Value> found;
  found.insert(piece);
  for (size_t next = 0; next < std::min(found.size(), kMostAncestors); ++next)
    if (Operation *op = found[next].getDefiningOp();
        op && (op->hasTrait<OpTrait::Elementwise>() || isa<ReshapeOp>(op)))
      found.insert_range(op->getOperands());
  found.remove_if([](Value value) {
    return isa_and_nonnull<ConstantOp, BroadcastOp>(value.getDefiningOp());
  });
  return found;
}

/// Whether its two pieces become the even and the odd columns of longer rows.
static bool interleaves(ConcatOp op) {
  return shapeOf(op).back() == 2 &&
         llvm::all_of(op->getUsers(), [](Operation *user) {
           return isa<ReshapeOp>(user) &&
                  shapeOf(user->getResult(0)).back() > 2;
         });
}

static bool sharesWork(ConcatOp op) {
  ValueRange pieces = op.getInputs();
  if (op.getDim() != rankOf(op) - 1 || pieces.size() < 2 ||
      pieces.size() > kMostPieces || !isFloat(op) ||
      !llvm::all_equal(pieces.getTypes()) || llvm::all_equal(pieces) ||
      (shapeOf(pieces[0]).back() % kPieceAlignment != 0 && !interleaves(op)))
    return false;
  SetVector<Value> first = findAncestors(pieces[0]);
  return llvm::any_of(findAncestors(pieces[1]),
                      [&](Value value) { return first.contains(value); });
}

/// Whether each column of the result comes from that column of the operands.
static bool keepsColumns(Operation *op) {
  return op->hasTrait<OpTrait::Elementwise>() ||
         (isa<ReshapeOp, ReduceOp>(op) && rankOf(op->getResult(0)) > 0 &&
          shapeOf(op->getResult(0)).back() ==
              shapeOf(op->getOperand(0)).back());
}

/// Computes `op` for each of `count` pieces, and joins those.
static ConcatOp computeByPiece(Operation *op, size_t count) {
  Inserter b(op);
  Value result = op->getResult(0);
  Shape shape(shapeOf(result));
  int64_t width = shape.back() /= static_cast<int64_t>(count);
  SmallVector<Value> pieces;
  for (size_t number : llvm::seq(count)) {
    IRMapping mapping;
    for (Value operand : op->getOperands()) {
      auto concat = operand.getDefiningOp<ConcatOp>();
      mapping.map(operand, isByPiece(operand.getDefiningOp()) &&
                                   concat.getInputs().size() == count
                               ? concat.getInputs()[number]
                               : b.slice(operand, rankOf(operand) - 1,
                                         number * width, width));
    }
    pieces.push_back(b.builder.clone(*op, mapping)->getResult(0));
    pieces.back().setType(typeOf(result).clone(shape));
  }
  auto joined = ConcatOp::create(b.builder, op->getLoc(), result.getType(),
                                 pieces, rankOf(result) - 1);
  result.replaceAllUsesWith(joined);
  return joined;
}

/// Lets the kernel that walks over one piece find the maximum of a whole row.
static void compareAcrossPieces(ReduceOp op, ValueRange pieces) {
  Inserter b(op);
  Value largest = pieces.front();
  for (Value piece : pieces.drop_front())
    largest = b.binary<MaxOp>(largest, piece);
  op.getInputMutable().assign(largest);
}

void quipc::joinPiecesLate(func::FuncOp function) {
  for (Operation &op : function.front()) {
    if (auto concat = dyn_cast<ConcatOp>(op); concat && sharesWork(concat))
      concat.setByPiece(true);
    const auto joined = llvm::find_if(op.getOperands(), [](Value operand) {
      return isByPiece(operand.getDefiningOp());
    });
    if (joined == op.operand_end())
      continue;
    if (!keepsColumns(&op)) {
      if (auto reduce = dyn_cast<ReduceOp>(op);
          reduce && reduce.getKind() == ReduceKind::Max)
        compareAcrossPieces(reduce, (*joined).getDefiningOp()->getOperands());
      continue;
    }
    ConcatOp moved =
        computeByPiece(&op, (*joined).getDefiningOp()->getNumOperands());
    if (!isa<ReduceOp>(op))
      moved.setByPiece(true);
  }
  eraseDeadOps(function);
}
