//===- ChunkHead.cpp - Logits a few rows at a time ------------------------===//
//
// A large product whose rows are each reduced to a few numbers, as an output
// head's are by its loss, is computed in chunks of rows. This runs before
// differentiation, so any loss gets its gradient in chunks too; the scheduler
// then runs each chunk's forward and backward together.
//
// Where the loss ignores some rows, the others move to the front, and the
// device computes only as many as there are. A vocabulary is first padded to
// whole vectors, as the fast GEMMs need.
//
//===----------------------------------------------------------------------===//

#include "PaddedHead.h"
#include "RowChunks.h"
#include "dialects/Quip/Fp8Ops.h"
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

static constexpr int64_t kMostChunks = 256, kRowsOfTile = 64,
                         kRowsOfCountedTile = 256;
/// A smaller head gains less from skipping rows than moving them costs.
static constexpr int64_t kFewestSkippingRows = 1024, kFewestClasses = 8192;
/// Rows of 16-bit numbers must be a multiple of the first long for a fast GEMM,
/// and are best one of the second.
static constexpr int64_t kAlignment = 8, kBestAlignment = 64;
/// With fewer, copying the weights takes longer than the slow GEMM.
static constexpr int64_t kFewestPaddedRows = 128;
/// Chunks of this size keep a GEMM at full speed.
static constexpr int64_t kFreeChunkBytes = 1 << 30, kFreeChunkRows = 2048;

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

  /// For the head of one product: the condition of the rows that matter, if the
  /// others can be left out.
  LabelledRows::Mask findMask(MatmulOp product) const {
    auto isWide = [&](Value value) {
      return 2 * getWidth(value) > getWidth(product);
    };
    auto isOwn = [&](OpOperand &operand) {
      // Nothing else may need a gradient, which would sum over all rows.
      return ops.contains(operand.get().getDefiningOp()) ||
             !isFloat(operand.get()) || matchNumber(operand.get());
    };
    SmallVector<Value> kept;
    for (Operation *end : ends) {
      kept.push_back(end->getResult(0));
      if (sizeOf(kept.back()) != getRows(end->getOperand(0)))
        return {};
    }
    for (Operation *op : ops) {
      if (op != product &&
          (isWide(op->getResult(0))
               ? !llvm::all_of(op->getOpOperands(), isOwn)
               : isa<SliceOp>(op) && isWide(op->getOperand(0))))
        return {};
    }
    // As an argmax compares the logits with their maximum.
    return LabelledRows::findMask(kept, [&](Operation *op) {
      return ops.contains(op) && isWide(op->getResult(0));
    });
  }

  DenseSet<Operation *> ops;
  SetVector<Operation *> ends;
};
} // namespace

/// With a `mask`, only its rows are computed. Gives the number of chunks.
static int64_t rebuild(Head &head, int64_t mostRows, int64_t rowsPerChunk,
                       LabelledRows::Mask mask = {}) {
  int64_t tile = mask && rowsPerChunk > kRowsOfCountedTile ? kRowsOfCountedTile
                                                           : kRowsOfTile;
  if (rowsPerChunk > tile && rowsPerChunk < mostRows)
    rowsPerChunk -= rowsPerChunk % tile;
  rowsPerChunk = std::clamp(
      rowsPerChunk, llvm::divideCeilSigned(mostRows, kMostChunks), mostRows);

  SmallVector<Operation *> ends = head.ends.takeVector();
  llvm::sort(ends, [](Operation *lhs, Operation *rhs) {
    return lhs->isBeforeInBlock(rhs);
  });
  Inserter b(ends.back());
  auto labelled =
      mask ? std::make_unique<LabelledRows>(b, mask, rowsPerChunk) : nullptr;
  ChunkBuilder::Matrices taken;
  SmallVector<SmallVector<Value>> pieces(ends.size());
  for (int64_t first = 0; first < mostRows; first += rowsPerChunk) {
    std::map<int64_t, ChunkBuilder> byCount;
    for (auto [end, own] : llvm::zip_equal(ends, pieces))
      if (int64_t count =
              std::min(rowsPerChunk, getRows(end->getOperand(0)) - first);
          count > 0)
        own.push_back(byCount
                          .try_emplace(count, b, head.ops, labelled.get(),
                                       taken, first, count)
                          .first->second.buildEnd(end));
  }

  for (auto [end, own] : llvm::zip_equal(ends, pieces)) {
    b.location = end->getLoc();
    Value joined = b.concat(own, 0);
    if (labelled)
      joined = labelled->moveBack(joined);
    if (auto reduce = dyn_cast<ReduceOp>(end)) {
      Shape byRow(shapeOf(reduce.getInput()));
      byRow.back() = 1;
      joined = b.reduce(reduce.getKind(), b.reshape(joined, byRow),
                        reduce.getDims());
    }
    end->getResult(0).replaceAllUsesWith(
        b.reshape(joined, shapeOf(end->getResult(0))));
  }
  auto function = ends.back()->getParentOfType<func::FuncOp>();
  sortTopologically(&function.front());
  eraseDeadOps(function);
  return llvm::divideCeilSigned(mostRows, rowsPerChunk);
}

/// All of them, unless the product is worth chunking.
static int64_t countRowsPerChunk(MatmulOp product, int64_t mostBytes) {
  if (mostBytes == 0 || bytesOf(product) <= bytesOf(product.getLhs()))
    return getRows(product);
  return std::min(getRows(product),
                  mostBytes / (bytesOf(product) / getRows(product)));
}

static bool isFrozen(Value weights, StepEditor &editor) {
  while (isa_and_present<ReshapeOp, TransposeOp, ConvertOp, ConcatOp>(
      weights.getDefiningOp()))
    weights = weights.getDefiningOp()->getOperand(0);
  StateOp state = editor.getStateRead(weights);
  return state && state.getRole() == Role::Frozen;
}

/// The bytes of a chunk that saves memory and takes no longer, or 0. A head
/// that is trained has none, as each chunk would add to its whole gradient.
static int64_t findFreeChunk(func::FuncOp function, StepEditor &editor) {
  int64_t most = 0;
  for (MatmulOp product : function.getOps<MatmulOp>()) {
    int64_t rows = getRows(product),
            chunks = std::min(
                llvm::divideCeilSigned(bytesOf(product), kFreeChunkBytes),
                rows / kFreeChunkRows);
    if (Head head; chunks < 2 || !head.grow(product) || head.ends.empty())
      continue;
    if (!isFrozen(product.getRhs(), editor))
      return 0;
    int64_t tiles = llvm::divideCeilSigned(rows, chunks * kRowsOfCountedTile);
    most =
        std::max(most, tiles * kRowsOfCountedTile * (bytesOf(product) / rows));
  }
  return most;
}

/// Only where counted products come close to the vendor's GEMMs, so that a
/// batch with all its labels loses little.
static bool gainsFromSkipping(MatmulOp product) {
  return rankOf(product) == 2 && isHalf(elementOf(product)) &&
         getRows(product) >= kFewestSkippingRows &&
         getWidth(product) >= kFewestClasses &&
         getWidth(product) % kAlignment == 0 &&
         getWidth(product.getLhs()) % kAlignment == 0 &&
         (!product.getAddend() || isBias(product.getAddend())) &&
         llvm::is_contained(
             TargetAttr::of(product).findCard().getGeneration().providers,
             "hopper-grouped");
}

/// Unless memory is so short that the padded copy of the weights would be
/// larger than a chunk.
static void padHeads(func::FuncOp function, int64_t chunkBytes) {
  auto isWorthPadding = [&](MatmulOp product) {
    return rankOf(product) == 2 && isHalf(elementOf(product)) &&
           getWidth(product) % kAlignment != 0 &&
           getWidth(product) >= kFewestClasses &&
           getRows(product) >= kFewestPaddedRows &&
           (chunkBytes == 0 || bytesOf(product.getRhs()) <= chunkBytes) &&
           !findFp8Mark(product.getRhs()) && Head().grow(product);
  };
  bool hasPadded = false;
  for (MatmulOp product : llvm::to_vector(function.getOps<MatmulOp>())) {
    if (!isWorthPadding(product))
      continue;
    padHead(product, llvm::divideCeilSigned(getWidth(product), kBestAlignment) *
                         kBestAlignment);
    hasPadded = true;
  }
  if (hasPadded)
    eraseDeadOps(function);
}

/// Rebuilds one head that can skip rows. Gives its chunks, or 0 if none is
/// left.
static int64_t skipRows(func::FuncOp function, int64_t mostBytes) {
  for (MatmulOp product : function.getOps<MatmulOp>())
    if (Head head; gainsFromSkipping(product) && head.grow(product))
      if (LabelledRows::Mask mask = head.findMask(product))
        return rebuild(head, sizeOf(mask.condition),
                       countRowsPerChunk(product, mostBytes), mask);
  return 0;
}

/// Chunks all other heads together. Gives the number of chunks.
static int64_t chunkHeads(func::FuncOp function, int64_t mostBytes) {
  Head head;
  int64_t rowsPerChunk = std::numeric_limits<int64_t>::max(), mostRows = 0;
  for (MatmulOp product : function.getOps<MatmulOp>()) {
    int64_t rows = getRows(product),
            own = countRowsPerChunk(product, mostBytes);
    if (rankOf(product) != 2 || rows == 1 || own == rows || !head.grow(product))
      continue;
    mostRows = std::max(mostRows, rows);
    rowsPerChunk = std::min(rowsPerChunk, own);
  }
  return head.ends.empty() ? 1 : rebuild(head, mostRows, rowsPerChunk);
}

namespace {
struct ChunkHeadPass : quipc::impl::ChunkHeadPassBase<ChunkHeadPass> {
  using Base::Base;

  void runOnOperation() override {
    StepEditor editor(getOperation());
    for (func::FuncOp function : editor.getLossFunctions()) {
      padHeads(function, chunkBytes);
      int64_t chunks = 1, bytes = findFreeChunk(function, editor);
      if (bytes == 0 || (chunkBytes != 0 && chunkBytes < bytes))
        bytes = chunkBytes;
      while (int64_t own = skipRows(function, bytes))
        chunks = std::max(chunks, own);
      chunks = std::max(chunks, chunkHeads(function, bytes));
      if (chunkBytes != 0 && function.getName() == kTrainFunction)
        kHeadChunks.set(getOperation(), chunks);
    }
  }
};
} // namespace
