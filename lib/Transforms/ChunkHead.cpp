//===- ChunkHead.cpp - Logits a few rows at a time ------------------------===//
//
// A large product whose rows are each reduced to a few numbers, as an output
// head's are by its loss, is computed in chunks of rows. This runs before
// differentiation, so any loss gets its gradient in chunks too; the scheduler
// then runs each chunk's forward and backward together.
//
//===----------------------------------------------------------------------===//

#include "mlir/Analysis/TopologicalSortUtils.h"
#include "quipc/Passes.h"
#include "quipc/Support/Names.h"
#include "quipc/Transforms/StepEditor.h"

#include <map>

namespace quipc {
#define GEN_PASS_DEF_CHUNKHEADPASS
#include "quipc/Passes.h.inc"
} // namespace quipc

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

static constexpr int64_t kMostChunks = 256, kRowsOfTile = 64;

// A row is a tensor's last dimension.

static int64_t getWidth(Value value) {
  return rankOf(value) == 0 ? 0 : shapeOf(value).back();
}
static int64_t getRows(Value value) { return sizeOf(value) / getWidth(value); }

/// Whether `op` only drops or reorders whole rows.
static bool rearrangesRows(Operation *op) {
  int64_t last = rankOf(op->getOperand(0)) - 1;
  return TypeSwitch<Operation *, bool>(op)
      .Case([](ReshapeOp reshape) {
        return getWidth(reshape.getInput()) == getWidth(reshape);
      })
      .Case([&](SliceOp slice) { return slice.getDim() != last; })
      .Case([&](TransposeOp transpose) {
        return transpose.getPermutation().back() == last;
      })
      .Default(false);
}

/// Whether each row of the result comes from the same row of the operands.
static bool worksByRow(Operation *op) {
  if (isa<SoftmaxOp, LogSoftmaxOp, NormalizeOp>(op) ||
      op->hasTrait<OpTrait::Elementwise>())
    return true;
  Value input = op->getOperand(0);
  if (auto gather = dyn_cast<GatherOp>(op))
    return gather.getDim() == rankOf(input) - 1;
  auto slice = dyn_cast<SliceOp>(op);
  return (isa<ReduceOp, BroadcastOp>(op) ||
          (slice && slice.getDim() == rankOf(input) - 1)) &&
         shapeOf(input).drop_back() == shapeOf(op->getResult(0)).drop_back();
}

/// Whether `op` leaves a number or a few of each row.
static bool condensesRows(Operation *op) {
  if (auto reduce = dyn_cast<ReduceOp>(op))
    return getWidth(reduce) == 1;
  return isa<CrossEntropyOp>(op) || (isa<GatherOp>(op) && worksByRow(op));
}

namespace {
/// What is computed by row from some products.
struct Head {
  /// Fails if the product's result is needed whole.
  bool grow(MatmulOp product) {
    SetVector<Operation *> reached;
    SmallVector<Operation *> found;
    reached.insert(product);
    for (size_t next = 0; next < reached.size(); ++next) {
      Value value = reached[next]->getResult(0);
      bool isWide = 2 * getWidth(value) > getWidth(product);
      for (Operation *user : value.getUsers()) {
        bool isEnd = isWide && condensesRows(user);
        if (isEnd)
          found.push_back(user);
        if (rearrangesRows(user) || worksByRow(user))
          reached.insert(user);
        else if (isWide && !isEnd)
          return false;
      }
    }
    ops.insert_range(reached);
    ends.insert_range(found);
    return true;
  }

  DenseSet<Operation *> ops;
  SetVector<Operation *> ends;
};

/// Builds one chunk of rows of a head's values, as matrices.
class ChunkBuilder {
public:
  ChunkBuilder(Inserter &b, const Head &head, int64_t first, int64_t count)
      : b(b), head(head), first(first), count(count) {}

  /// A column or so, which is all that is kept of the chunk.
  Value buildEnd(Operation *op) {
    auto loss = dyn_cast<CrossEntropyOp>(op);
    if (!loss)
      return compute(op, {});
    Value logits = get(loss.getLogits(), {});
    b.location = op->getLoc();
    Value labels = b.slice(loss.getLabels(), 0, first, count);
    return b.reshape(
        b.create<CrossEntropyOp>(typeOf(labels).clone(elementOf(logits)),
                                 logits, labels),
        {count, 1});
  }

private:
  /// The ops that rearrange a value's rows before the chunk is taken, last one
  /// first.
  using Views = std::vector<Operation *>;

  Value get(Value value, const Views &views) {
    Operation *op = value.getDefiningOp();
    if (!head.ops.contains(op))
      return take(value, views);
    Value &known = chunks[{op, views}];
    if (!known)
      known = compute(op, views);
    return known;
  }

  Value take(Value value, const Views &views) {
    int64_t width = getWidth(value);
    for (Operation *view : llvm::reverse(views)) {
      Shape shape(shapeOf(view->getResult(0)));
      shape.back() = width;
      value = isa<ReshapeOp>(view) ? b.reshape(value, shape)
                                   : b.applyView(view, value);
    }
    return b.slice(b.reshape(value, {getRows(value), width}), 0, first, count);
  }

  Value compute(Operation *op, Views views) {
    if (rearrangesRows(op)) {
      views.push_back(op);
      return get(op->getOperand(0), views);
    }
    SmallVector<Value> operands;
    for (OpOperand &operand : op->getOpOperands()) {
      b.location = op->getLoc();
      operands.push_back(!isa<MatmulOp>(op) ? get(operand.get(), views)
                         : operand.getOperandNumber() == 1 ? operand.get()
                         : operand.getOperandNumber() == 0
                             ? take(operand.get(), views)
                             : takeAddend(operand.get(), views));
    }
    b.location = op->getLoc();
    Value result = op->getResult(0);
    if (auto reduce = dyn_cast<ReduceOp>(op))
      return b.reduceRows(reduce.getKind(), operands[0]);
    if (auto slice = dyn_cast<SliceOp>(op))
      return b.slice(operands[0], 1, slice.getStart(), getWidth(result),
                     slice.getStep());
    if (isa<GatherOp>(op))
      return b.gather(operands[0], operands[1], 1);
    Operation *clone = b.builder.clone(*op);
    clone->setOperands(operands);
    clone->getResult(0).setType(
        typeOf(result).clone({count, getWidth(result)}));
    return clone->getResult(0);
  }

  /// A bias stays one row, so that its gradient is summed chunk by chunk.
  Value takeAddend(Value addend, const Views &views) {
    auto bias = addend.getDefiningOp<BroadcastOp>();
    if (bias && getRows(bias.getInput()) == 1)
      return b.broadcast(bias.getInput(), {count, getWidth(addend)});
    return get(addend, views);
  }

  Inserter &b;
  const Head &head;
  int64_t first, count;
  std::map<std::pair<Operation *, Views>, Value> chunks;
};
} // namespace

/// Gives the number of chunks.
static int64_t chunkHead(func::FuncOp function, int64_t mostBytes) {
  Head head;
  int64_t rowsPerChunk = std::numeric_limits<int64_t>::max(), mostRows = 0;
  for (MatmulOp product : function.getOps<MatmulOp>()) {
    if (rankOf(product) != 2 || getRows(product) == 1 ||
        bytesOf(product) <= mostBytes ||
        bytesOf(product) <= bytesOf(product.getLhs()) || !head.grow(product))
      continue;
    int64_t rows = getRows(product);
    mostRows = std::max(mostRows, rows);
    rowsPerChunk =
        std::min(rowsPerChunk, mostBytes / (bytesOf(product) / rows));
  }
  if (head.ends.empty())
    return 1;
  if (rowsPerChunk > kRowsOfTile)
    rowsPerChunk -= rowsPerChunk % kRowsOfTile;
  rowsPerChunk =
      std::max(rowsPerChunk, llvm::divideCeilSigned(mostRows, kMostChunks));

  SmallVector<Operation *> ends = head.ends.takeVector();
  llvm::sort(ends, [](Operation *lhs, Operation *rhs) {
    return lhs->isBeforeInBlock(rhs);
  });
  Inserter b(ends.back());
  SmallVector<SmallVector<Value>> pieces(ends.size());
  for (int64_t first = 0; first < mostRows; first += rowsPerChunk) {
    std::map<int64_t, ChunkBuilder> byCount;
    for (auto [end, own] : llvm::zip_equal(ends, pieces))
      if (int64_t count =
              std::min(rowsPerChunk, getRows(end->getOperand(0)) - first);
          count > 0)
        own.push_back(byCount.try_emplace(count, b, head, first, count)
                          .first->second.buildEnd(end));
  }

  for (auto [end, own] : llvm::zip_equal(ends, pieces)) {
    b.location = end->getLoc();
    Value joined = b.concat(own, 0);
    if (auto reduce = dyn_cast<ReduceOp>(end)) {
      Shape byRow(shapeOf(reduce.getInput()));
      byRow.back() = 1;
      joined = b.reduce(reduce.getKind(), b.reshape(joined, byRow),
                        reduce.getDims());
    }
    end->getResult(0).replaceAllUsesWith(
        b.reshape(joined, shapeOf(end->getResult(0))));
  }
  sortTopologically(&function.front());
  eraseDeadOps(function);
  return llvm::divideCeilSigned(mostRows, rowsPerChunk);
}

namespace {
struct ChunkHeadPass : quipc::impl::ChunkHeadPassBase<ChunkHeadPass> {
  using Base::Base;

  void runOnOperation() override {
    for (func::FuncOp function :
         StepEditor(getOperation()).getLossFunctions()) {
      int64_t chunks = chunkHead(function, chunkBytes);
      if (function.getName() == kTrainFunction)
        kHeadChunks.set(getOperation(), chunks);
    }
  }
};
} // namespace
