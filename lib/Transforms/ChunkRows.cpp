//===- ChunkRows.cpp - The wide middle of an MLP, a few rows at a time ----===//

#include "RowChunks.h"
#include "dialects/Quip/QuantOps.h"
#include "mlir/Analysis/TopologicalSortUtils.h"
#include "quipc/Passes.h"
#include "quipc/Support/Names.h"

namespace quipc {
#define GEN_PASS_DEF_CHUNKROWSPASS
#include "quipc/Passes.h.inc"
} // namespace quipc

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

/// Each chunk adds to the graph in every layer, and reads the weights again.
static constexpr int64_t kMostChunks = 16, kFewestRows = 512, kRowsOfTile = 128;

/// The operands that have the result's rows, in its order. None if `op` does
/// not go row by row.
static SmallVector<Value> getRowOperands(Operation *op) {
  if (op->getNumOperands() == 0 || op->getNumResults() != 1 ||
      rankOf(op->getResult(0)) == 0)
    return {};
  if (auto product = dyn_cast<MatmulOp>(op); product && rankOf(product) == 2) {
    SmallVector<Value> operands = {product.getLhs()};
    if (product.getAddend())
      operands.push_back(product.getAddend());
    return operands;
  }
  if (isa<ReshapeOp>(op) ? rearrangesRows(op)
                         : isa<HadamardOp>(op) || worksByRow(op))
    return op->getOperands();
  return {};
}

namespace {
/// All that goes row by row around a product's wide result.
class Stretch {
public:
  explicit Stretch(MatmulOp product) : product(product) {}

  /// Fails if a wide value is needed whole.
  bool grow() {
    SetVector<Operation *> reached;
    reached.insert(product);
    for (size_t next = 0; next < reached.size(); ++next) {
      Operation *op = reached[next];
      for (Value operand : getRowOperands(op))
        if (isWide(operand) && !getRowOperands(operand.getDefiningOp()).empty())
          reached.insert(operand.getDefiningOp());
      if (!isWide(op->getResult(0)))
        continue;
      for (Operation *user : op->getUsers()) {
        if (!llvm::is_contained(getRowOperands(user), op->getResult(0)))
          return false;
        reached.insert(user);
      }
    }
    // An adapter's second product and its sum then stay with the layer's.
    for (size_t next = 0; next < reached.size(); ++next)
      for (Operation *user : reached[next]->getUsers())
        if (follows(user, reached))
          reached.insert(user);
    ops.insert_range(reached);
    order = reached.takeVector();
    llvm::sort(order, [](Operation *lhs, Operation *rhs) {
      return lhs->isBeforeInBlock(rhs);
    });
    return !needsOwnResults();
  }

  /// Gives the number of chunks.
  int64_t rebuild(int64_t mostBytes) {
    int64_t rows = getRows(product), chunks = 1;
    // Equal chunks share their kernels.
    while (bytesOf(product) > chunks * mostBytes && chunks < kMostChunks &&
           rows >= 2 * chunks * kFewestRows)
      chunks *= 2;
    int64_t each =
        llvm::divideCeilSigned(rows, chunks * kRowsOfTile) * kRowsOfTile;

    auto isOutside = [&](Operation *user) { return !ops.contains(user); };
    SmallVector<Operation *> ends =
        llvm::filter_to_vector(order, [&](Operation *op) {
          return llvm::any_of(op->getUsers(), isOutside);
        });
    Operation *after = order.back()->getNextNode();
    Inserter b(after);
    ChunkBuilder::Matrices taken;
    SmallVector<SmallVector<Value>> pieces(ends.size());
    for (int64_t first = 0; first < rows; first += each) {
      ChunkBuilder chunk(b, ops, nullptr, taken, first,
                         std::min(each, rows - first));
      for (auto [end, own] : llvm::zip_equal(ends, pieces))
        own.push_back(chunk.get(end->getResult(0)));
    }
    for (auto [end, own] : llvm::zip_equal(ends, pieces)) {
      b.location = end->getLoc();
      end->getResult(0).replaceUsesWithIf(
          b.reshape(b.concat(own, 0), shapeOf(end->getResult(0))),
          [&](OpOperand &use) { return isOutside(use.getOwner()); });
    }
    sortTopologically(after->getBlock(),
                      {order.front()->getIterator(), after->getIterator()});
    return llvm::divideCeilSigned(rows, each);
  }

  DenseSet<Operation *> ops;

private:
  bool isWide(Value value) {
    return 2 * getWidth(value) >= getWidth(product) &&
           getWidth(value) > getWidth(product.getLhs());
  }

  /// Whether `op` is narrow, and has all that varies by row from `reached`.
  bool follows(Operation *op, const SetVector<Operation *> &reached) {
    SmallVector<Value> operands = getRowOperands(op);
    return !operands.empty() && !isWide(op->getResult(0)) &&
           getRows(op->getResult(0)) == getRows(product) &&
           llvm::all_of(operands, [&](Value operand) {
             return reached.contains(operand.getDefiningOp()) ||
                    isBias(operand) || matchNumber(operand);
           });
  }

  /// Whether a chunk would have to wait for all chunks.
  bool needsOwnResults() const {
    DenseSet<Operation *> dependents;
    for (Operation &op : llvm::make_range(order.front()->getIterator(),
                                          ++order.back()->getIterator())) {
      bool isOwn = ops.contains(&op);
      for (OpOperand &operand : op.getOpOperands()) {
        Operation *producer = operand.get().getDefiningOp();
        bool isWeight = isa<MatmulOp>(op) && operand.getOperandNumber() == 1;
        if (!dependents.contains(producer) &&
            (!ops.contains(producer) || (isOwn && !isWeight)))
          continue;
        if (isOwn)
          return true;
        dependents.insert(&op);
      }
    }
    return false;
  }

  MatmulOp product;
  SmallVector<Operation *> order;
};

struct ChunkRowsPass : quipc::impl::ChunkRowsPassBase<ChunkRowsPass> {
  using Base::Base;

  void runOnOperation() override {
    if (chunkBytes == 0)
      return markAllAnalysesPreserved();
    for (func::FuncOp function : StepEditor(getOperation()).getLossFunctions())
      if (int64_t chunks = chunk(function);
          chunks > 1 && function.getName() == kTrainFunction)
        kRowChunks.set(getOperation(), chunks);
  }

  /// Gives the most chunks of any stretch.
  int64_t chunk(func::FuncOp function) const {
    int64_t most = 1;
    DenseSet<Operation *> done;
    for (MatmulOp product : llvm::to_vector(function.getOps<MatmulOp>())) {
      if (rankOf(product) != 2 || bytesOf(product) <= chunkBytes ||
          getRows(product) < 2 * kFewestRows ||
          getWidth(product) < 2 * getWidth(product.getLhs()) ||
          done.contains(product))
        continue;
      if (Stretch stretch(product); stretch.grow()) {
        most = std::max(most, stretch.rebuild(chunkBytes));
        done.insert_range(stretch.ops);
      }
    }
    eraseDeadOps(function);
    return most;
  }
};
} // namespace
