//===- SplitReductions.cpp - Long reductions in two steps -----------------===//
//
// A kernel's blocks cannot wait for each other, and atomics would make sums
// differ by run. So a reduction with few results first reduces many pieces,
// then those. A Hadamard transform of a row that a block cannot hold is split
// too.
//
//===----------------------------------------------------------------------===//

#include "Grouping.h"
#include "Pieces.h"
#include "RowTransforms.h"
#include "dialects/Quip/HadamardMatrix.h"
#include "quipc/Analysis/Indexing.h"
#include "quipc/Passes.h"
#include "quipc/Transforms/StepEditor.h"

#include <numbers>

namespace quipc {
#define GEN_PASS_DEF_SPLITREDUCTIONSPASS
#include "quipc/Passes.h.inc"
} // namespace quipc

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

/// A divisor of `length` near `ideal`: without padding, the pieces can be
/// reduced by the kernel that computes them.
static int64_t choosePiece(int64_t length, int64_t ideal, int64_t multiple) {
  for (int64_t piece = ideal; piece <= 2 * ideal; piece += multiple)
    if (length % piece == 0)
      return piece;
  for (int64_t piece = ideal; 2 * piece >= ideal; piece -= multiple)
    if (length % piece == 0)
      return piece;
  return ideal;
}

/// The length of the pieces, or 0 to leave the reduction whole.
static int64_t choosePiece(const ReductionDomain &domain, bool mayTransform) {
  constexpr int64_t kEnoughRows = 32, kLongRow = 16384,
                    kEnoughResults = 1 << 17, kLongColumn = 64,
                    kManyColumns = 4096;
  if (domain.reducesRows)
    return domain.rows < kEnoughRows && domain.columns > kLongRow
               ? choosePiece(domain.columns, kLongRow / 2, 8)
               : 0;
  int64_t results = domain.rows / domain.chunk * domain.columns;
  if (domain.chunk < kLongColumn || results >= kEnoughResults)
    return 0;
  // A band may be a block, and its totals go through memory.
  int64_t bands = domain.columns < kManyColumns            ? 512
                  : domain.columns <= kMostColumnsBothWays ? 256
                  : mayTransform                           ? 128
                                                           : 64;
  // Blocks that transform fill the card, so one too many takes another round.
  int64_t ideal = mayTransform ? llvm::divideCeilSigned(domain.rows, bands)
                               : domain.rows / bands;
  return choosePiece(domain.chunk,
                     std::clamp<int64_t>(ideal, 4, domain.chunk / 4), 1);
}

static void split(ReduceOp op, bool mayTransform) {
  ReductionDomain domain(op);
  int64_t piece = choosePiece(domain, mayTransform);
  if (piece == 0)
    return;
  int64_t outer = domain.rows / domain.chunk,
          length = domain.reducesRows ? domain.columns : domain.chunk;
  int64_t inner = domain.reducesRows ? 1 : domain.columns,
          pieces = llvm::divideCeilSigned(length, piece);

  Inserter b(op);
  Value input = b.reshape(b.transpose(op.getInput(), domain.order),
                          {outer, length, inner});
  if (int64_t missing = pieces * piece - length)
    input = b.concat({input, b.identity(op.getKind(), {outer, missing, inner},
                                        elementOf(op))},
                     1);
  Value partial = b.reduce(
      op.getKind(), b.reshape(input, {outer, pieces, piece, inner}), {2});
  op.replaceAllUsesWith(
      b.reshape(b.reduce(op.getKind(), partial, {1}), shapeOf(op)));
  op.erase();
}

/// Takes one of Sylvester's steps first, which leaves two transforms of half
/// the length.
static void split(HadamardOp op) {
  if (getRowBytes(op) <= kMostRowBytes)
    return;
  int64_t length = shapeOf(op).back(), rows = sizeOf(op) / length,
          order = *getFactorOrder(length), rest = length / order / 2;
  Inserter b(op);
  Value pairs = b.widen(b.reshape(op.getInput(), {rows, order, 2, rest}));
  Value low = b.slice(pairs, 2, 0, 1), high = b.slice(pairs, 2, 1, 1);
  Value isSum = b.compare(Comparison::Eq, b.iota({2, 1}), 0.0);
  Value sums = b.add(low, high), differences = b.sub(low, high);
  Value halves = b.swapDims(b.select(isSum, sums, differences), 1, 2);
  Value input = b.convert(
      b.mul(b.reshape(halves, {2 * rows, length / 2}), 1 / std::numbers::sqrt2),
      elementOf(op));
  Value result =
      b.create<HadamardOp>(input.getType(), input, op.getTransposed());
  op.replaceAllUsesWith(b.reshape(
      b.swapDims(b.reshape(result, shapeOf(halves)), 1, 2), shapeOf(op)));
  op.erase();
  split(result.getDefiningOp<HadamardOp>());
}

namespace {
struct SplitReductionsPass
    : quipc::impl::SplitReductionsPassBase<SplitReductionsPass> {
  void runOnOperation() override {
    joinPiecesLate(getOperation());
    bool transforms = !getOperation().getOps<HadamardOp>().empty();
    for (ReduceOp op : llvm::to_vector(getOperation().getOps<ReduceOp>()))
      split(op, transforms);
    for (HadamardOp op : llvm::to_vector(getOperation().getOps<HadamardOp>()))
      split(op);
  }
};
} // namespace
