//===- SplitReductions.cpp - Long reductions in two steps -----------------===//
//
// A kernel's blocks cannot wait for each other, and atomics would make sums
// differ by run. So a reduction with few results first reduces many pieces,
// then those.
//
//===----------------------------------------------------------------------===//

#include "quipc/Analysis/Indexing.h"
#include "quipc/Passes.h"
#include "quipc/Transforms/StepEditor.h"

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
static int64_t choosePiece(const ReductionDomain &domain) {
  constexpr int64_t kEnoughRows = 32, kLongRow = 16384,
                    kEnoughResults = 1 << 17, kLongColumn = 64, kBands = 512;
  if (domain.reducesRows)
    return domain.rows < kEnoughRows && domain.columns > kLongRow
               ? choosePiece(domain.columns, kLongRow / 2, 8)
               : 0;
  int64_t results = domain.rows / domain.chunk * domain.columns;
  if (domain.chunk < kLongColumn || results >= kEnoughResults)
    return 0;
  return choosePiece(
      domain.chunk,
      std::clamp<int64_t>(domain.rows / kBands, 4, domain.chunk / 4), 1);
}

static void split(ReduceOp op) {
  ReductionDomain domain(op);
  int64_t piece = choosePiece(domain);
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

namespace {
struct SplitReductionsPass
    : quipc::impl::SplitReductionsPassBase<SplitReductionsPass> {
  void runOnOperation() override {
    for (ReduceOp op : llvm::to_vector(getOperation().getOps<ReduceOp>()))
      split(op);
  }
};
} // namespace
