//===- ChainProducts.cpp - Sums of products add up in place ---------------===//
//
// A product reads its addend while it computes, at little cost. So in a sum of
// products, such as a layer and its adapter, each hands its result to the next,
// and no other kernel reads more than the last.
//
//===----------------------------------------------------------------------===//

#include "dialects/Quip/Fp8Ops.h"
#include "quipc/Analysis/Indexing.h"
#include "quipc/Passes.h"
#include "quipc/Transforms/StepEditor.h"

namespace quipc {
#define GEN_PASS_DEF_CHAINPRODUCTSPASS
#include "quipc/Passes.h.inc"
} // namespace quipc

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

/// Smaller products of like depth gain more from running side by side.
static constexpr int64_t kWorthChaining = 4 << 20;
/// A product this many times shallower than another takes no time beside it.
static constexpr int64_t kThin = 4;

static int64_t getDepth(MatmulOp product) {
  return shapeOf(product.getLhs()).back();
}

/// The op of that kind under any reshapes, if nothing else uses it.
template <typename OpT>
static OpT getOwn(Value value) {
  while (value.hasOneUse() && value.getDefiningOp<ReshapeOp>())
    value = value.getDefiningOp()->getOperand(0);
  return value.hasOneUse() ? value.getDefiningOp<OpT>() : OpT();
}

namespace {
/// A product times a number.
struct Term {
  MatmulOp product;
  double factor = 1;
};

struct Sum {
  void add(Value value) {
    if (auto sum = getOwn<AddOp>(value)) {
      sums.push_back(sum);
      add(sum.getLhs());
      add(sum.getRhs());
    } else if (std::optional<Term> term = matchTerm(value);
               term && fits(term->product)) {
      terms.push_back(*term);
      if (term->product.getAddend())
        addend = term->product.getAddend();
    } else {
      others.push_back(value);
    }
  }

  /// A 16-bit product is scaled in f32, and rounded again.
  static std::optional<Term> matchTerm(Value value) {
    if (auto product = getOwn<MatmulOp>(value))
      return Term{product};
    auto narrowing = getOwn<ConvertOp>(value);
    auto scaling = getOwn<MulOp>(narrowing ? narrowing.getInput() : value);
    std::optional<double> factor =
        scaling ? matchNumber(scaling.getRhs()) : std::nullopt;
    if (!factor)
      return std::nullopt;
    auto widening = getOwn<ConvertOp>(scaling.getLhs());
    auto product =
        getOwn<MatmulOp>(widening ? widening.getInput() : scaling.getLhs());
    if (!product || product.getAddend() || findFp8Mark(product.getRhs()) ||
        elementOf(product) != elementOf(value) ||
        kThin * sizeOf(product.getRhs()) > sizeOf(product))
      return std::nullopt;
    return Term{product, *factor};
  }

  bool fits(MatmulOp product) {
    return elementOf(product) == elementOf(product.getLhs()) &&
           !(addend && product.getAddend()) &&
           (terms.empty() ||
            terms.front().product.getType() == product.getType());
  }

  SmallVector<Term> terms;
  SmallVector<Value> others;
  SmallVector<Operation *> sums;
  /// The one that a product has already.
  Value addend;
};
} // namespace

/// Before a weight is rounded, so that the update can store it scaled.
static Value scale(Inserter &b, Value value, double factor) {
  Operation *op = value.getDefiningOp();
  if (isView(op))
    return b.applyView(op, scale(b, op->getOperand(0), factor));
  bool rounds = isa<ConvertOp>(op) && elementOf(op->getOperand(0)).isF32() &&
                isHalf(elementOf(value));
  return b.convert(b.mul(rounds ? op->getOperand(0) : b.widen(value), factor),
                   elementOf(value));
}

static void chain(AddOp root, DenseSet<Operation *> &done) {
  Sum sum;
  sum.add(root.getLhs());
  sum.add(root.getRhs());
  done.insert_range(sum.sums);
  if (sum.terms.size() < 2)
    return;
  // The shallowest starts, as it could not hide the reading of an addend.
  auto isShallower = [](Term lhs, Term rhs) {
    return getDepth(lhs.product) != getDepth(rhs.product)
               ? getDepth(lhs.product) < getDepth(rhs.product)
               : lhs.product->isBeforeInBlock(rhs.product);
  };
  llvm::sort(sum.terms, isShallower);
  if (bytesOf(root) < kWorthChaining &&
      kThin * getDepth(sum.terms.front().product) >
          getDepth(sum.terms.back().product))
    return;

  Inserter b(root);
  Value total = sum.addend;
  for (auto [product, factor] : sum.terms) {
    b.location = product.getLoc();
    total = b.matmul(product.getLhs(),
                     factor == 1 ? product.getRhs()
                                 : scale(b, product.getRhs(), factor),
                     total);
  }
  b.location = root.getLoc();
  total = b.reshape(total, shapeOf(root));
  for (Value other : sum.others)
    total = b.add(b.reshape(other, shapeOf(root)), total);
  root.replaceAllUsesWith(total);
}

namespace {
struct ChainProductsPass
    : quipc::impl::ChainProductsPassBase<ChainProductsPass> {
  void runOnOperation() override {
    DenseSet<Operation *> done;
    SmallVector<AddOp> sums(getOperation().getOps<AddOp>());
    for (AddOp op : llvm::reverse(sums))
      if (!done.contains(op))
        chain(op, done);
    eraseDeadOps(getOperation());
  }
};
} // namespace
