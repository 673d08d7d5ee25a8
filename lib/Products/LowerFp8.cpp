//===- LowerFp8.cpp - Products of 8-bit operands --------------------------===//

#include "Fp8Operands.h"
#include "dialects/Quip/GroupedOps.h"
#include "quipc/Analysis/Indexing.h"
#include "quipc/Passes.h"

namespace quipc {
#define GEN_PASS_DEF_LOWERFP8PASS
#include "quipc/Passes.h.inc"
} // namespace quipc

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

namespace {
/// One operand of a product.
struct Side {
  /// `isFlipped` if the product sums over the rows of `operand`.
  Side(Value operand, bool isFlipped) : value(operand), isFlipped(isFlipped) {
    if (auto transpose = value.getDefiningOp<TransposeOp>();
        transpose && rankOf(value) == 2) {
      value = transpose.getInput();
      this->isFlipped = !isFlipped;
    }
    Fp8OperandOp mark = findFp8Mark(value);
    isMarked = mark != nullptr;
    isWeight = mark && mark.getWeight();
  }

  /// Whether its rows' scales vary along the sum.
  bool needsFolding() const { return isFlipped && !isWeight; }

  /// What is rounded, with the rows that it has in memory.
  Value value;
  bool isFlipped, isMarked, isWeight;
};

/// Scales that vary along a sum, as one scale and factors of at most 1.
struct Folded {
  Folded(Inserter &b, Value scales)
      : scale(b.reduceAll(ReduceKind::Max, scales)),
        factors(b.div(scales, scale)) {}

  Value scale, factors;
};

} // namespace

/// Puts each weight's gradient behind the input's, whose kernel can then make
/// its transposed copies.
static void delayWeightGradients(func::FuncOp function) {
  SmallVector<MatmulOp> products(function.getOps<MatmulOp>());
  for (MatmulOp product : llvm::reverse(products)) {
    Side lhs(product.getLhs(), false), rhs(product.getRhs(), true);
    if (!lhs.needsFolding() || !rhs.needsFolding() ||
        lhs.isMarked == rhs.isMarked)
      continue;
    Operation *last = nullptr;
    for (Operation *user : (lhs.isMarked ? rhs : lhs).value.getUsers())
      if (auto other = dyn_cast<MatmulOp>(user);
          other && Side(other.getRhs(), true).isWeight)
        last = other;
    while (last && last->hasOneUse() && isa<MatmulOp>(*last->user_begin()))
      last = *last->user_begin();
    if (last && product->isBeforeInBlock(last) &&
        llvm::all_of(product->getUsers(), [&](Operation *user) {
          return last->isBeforeInBlock(user);
        }))
      product->moveAfter(last);
  }
}

namespace {
class Lowering {
public:
  Lowering(func::FuncOp function, Fp8States &states)
      : function(function), operands(function, states),
        scalesRows(llvm::is_contained(
            TargetAttr::of(function).findCard().getGeneration().providers,
            "hopper-gemm")),
        one(Inserter(&function.front().front())
                .constant({}, Float32Type::get(function.getContext()), 1)) {}

  void run() {
    delayWeightGradients(function);
    for (Operation *op :
         llvm::to_vector(llvm::make_pointer_range(function.front()))) {
      if (!isa<MatmulOp>(op) && !isGroupedProduct(op))
        continue;
      if (!findFp8Mark(op->getOperand(0)) && !findFp8Mark(op->getOperand(1))) {
        readSavedBytes(op);
        continue;
      }
      op->getResult(0).replaceAllUsesWith(
          TypeSwitch<Operation *, Value>(op)
              .Case<MatmulOp, GroupedMatmulOp, GroupedOuterOp>(
                  [&](auto product) { return lower(product); }));
      // An addend has to have one use to be updated in place.
      op->dropAllReferences();
      replaced.push_back(op);
    }
    for (Operation *op : replaced)
      op->erase();
    for (Operation &op : function.front())
      if (isa<Fp8OperandOp, SavedInFp8Op>(op))
        op.replaceAllUsesWith(op.getOperands());
    eraseDeadOps(function);
  }

private:
  static Value unmark(Value value) {
    auto mark = value.getDefiningOp<Fp8OperandOp>();
    return mark ? mark.getInput() : value;
  }

  /// One kernel runs a sum of products if no other comes between them. So their
  /// operands are made before the first.
  static Operation *findFirstOfSum(MatmulOp product) {
    constexpr int kMostBetween = 16;
    Operation *first = product, *op = product;
    Value addend = isHalf(elementOf(product)) ? product.getAddend() : Value();
    for (int between = 0; addend && between < kMostBetween; ++between) {
      op = op->getPrevNode();
      if (op == product.getLhs().getDefiningOp() ||
          op == product.getRhs().getDefiningOp())
        break;
      if (op != addend.getDefiningOp())
        continue;
      if (!isa<MatmulOp, ScaledMatmulOp>(op))
        break;
      first = op;
      between = 0;
      OpOperand *next = cast<LibraryOpInterface>(op).getInPlaceOperand();
      addend = next ? next->get() : Value();
    }
    return first;
  }

  /// Unless it needs folding, its rows then run along the sum.
  Scaled round(const Side &side, Operation *user) {
    return side.isWeight
               ? operands.getWeights(unmark(side.value), side.isFlipped, user)
               : operands.getRows(unmark(side.value));
  }

  Value lower(MatmulOp product) {
    Side lhs(product.getLhs(), false), rhs(product.getRhs(), true);
    Operation *first = findFirstOfSum(product);
    Scaled left = round(lhs, first), right = round(rhs, first);
    // The factors are ready before the product that may make the copy.
    auto fold = [&](Scaled &own, Value otherScales) {
      Operation *ready = own.bytes.getDefiningOp();
      if (otherScales && ready->isBeforeInBlock(otherScales.getDefiningOp()))
        ready = otherScales.getDefiningOp();
      Inserter b(ready->getNextNode());
      b.location = product.getLoc();
      Folded folded(b,
                    otherScales ? b.mul(own.scales, otherScales) : own.scales);
      own = {operands.transpose(own.bytes, folded.factors, first),
             folded.scale};
    };
    if (lhs.needsFolding() && rhs.needsFolding()) {
      // A row counts by the product of its scales. That goes into the gradient,
      // so that layers with one input share its copy.
      Scaled &input = lhs.isMarked ? left : right;
      fold(lhs.isMarked ? right : left, input.scales);
      input = {operands.transpose(input.bytes, {}, first), one};
    } else if (lhs.needsFolding() || rhs.needsFolding()) {
      fold(lhs.needsFolding() ? left : right, {});
    }
    return multiply(product, left, right);
  }

  /// What the card's kernel cannot do follows as ordinary ops, which fuse with
  /// the result's readers.
  Value multiply(MatmulOp product, Scaled left, Scaled right) {
    Inserter b(product);
    right.bytes = padToVectors(b, right.bytes, 0);
    Type element = elementOf(product);
    ArrayRef<int64_t> shape = shapeOf(product);
    auto type = RankedTensorType::get(
        {shapeOf(left.bytes)[0], shapeOf(right.bytes)[0]}, element);
    Value ofRows, ofColumns, addend = product.getAddend();
    if (sizeOf(left.scales) > 1 && !(scalesRows && element.isBF16()))
      ofRows = std::exchange(left.scales, one);
    if (sizeOf(right.scales) > 1)
      ofColumns = b.transposeMatrix(std::exchange(right.scales, one));
    bool isWhole = !ofRows && !ofColumns && type == product.getType();
    Value result =
        b.create<ScaledMatmulOp>(type, left.bytes, right.bytes, left.scales,
                                 right.scales, isWhole ? addend : Value());
    if (isWhole)
      return result;
    result = b.widen(b.slice(b.slice(result, 0, 0, shape[0]), 1, 0, shape[1]));
    for (Value scales : {ofRows, ofColumns})
      if (scales)
        result = b.mul(result, scales);
    return b.convert(addend ? b.add(result, b.widen(addend)) : result, element);
  }

  /// Routed rows, with one pick if that stands for all.
  Value findDistinctRows(Value rows) {
    Value &known = distinctRows[rows];
    if (known)
      return known;
    if (auto broadcast = rows.getDefiningOp<BroadcastOp>();
        broadcast &&
        shapeOf(broadcast.getInput()) ==
            ArrayRef<int64_t>{shapeOf(rows)[0], 1, shapeOf(rows)[2]})
      return known = unmark(broadcast.getInput());
    std::optional<StridedLayout> layout = getLayoutIn(rows, stripViews(rows));
    if (!layout || layout->strides[1] != 0)
      return known = unmark(rows);
    return known = Inserter(rows.getDefiningOp()->getNextNode())
                       .slice(rows, 1, 0, 1);
  }

  Value lower(GroupedMatmulOp product) {
    Scaled rows = operands.getRows(findDistinctRows(product.getLhs())),
           weights = operands.getWeights(unmark(product.getRhs()),
                                         !product.getTransposed(), product);
    return Inserter(product).create<ScaledGroupedMatmulOp>(
        product.getType(), rows.bytes, weights.bytes, product.getRoute(),
        rows.scales, weights.scales);
  }

  Value lower(GroupedOuterOp product) {
    Scaled left = operands.getRows(findDistinctRows(product.getLhs())),
           right = operands.getRows(findDistinctRows(product.getRhs()));
    Inserter b(product);
    ArrayRef<int64_t> rows = shapeOf(product.getLhs());
    Folded folded(b, b.broadcast(b.mul(left.scales, right.scales),
                                 {rows[0], rows[1], 1}));
    auto transpose = [&](Scaled own, bool folds) {
      return operands.transpose(own.bytes, folds ? folded.factors : Value(),
                                product, product.getRoute(),
                                product.countGroups());
    };
    bool foldsLhs = !findFp8Mark(product.getLhs());
    Value lhs = transpose(left, foldsLhs), rhs = transpose(right, !foldsLhs);
    return b.create<ScaledGroupedOuterOp>(product.getType(), lhs, rhs,
                                          product.getRoute(), folded.scale,
                                          product.getAddend());
  }

  void readSavedBytes(Operation *product) {
    for (unsigned number : {0, 1}) {
      Side side(product->getOperand(number), number == 1);
      auto mark = side.value.getDefiningOp<SavedInFp8Op>();
      Scaled saved = mark ? operands.lookUpRows(mark.getInput()) : Scaled();
      if (!side.isFlipped || !saved.bytes)
        continue;
      Inserter b(product);
      Value &wide = widened[mark];
      if (!wide) {
        Value bytes = b.slice(saved.bytes, 1, 0, shapeOf(mark)[1]);
        wide = b.convert(
            b.mul(b.convert(bytes, elementOf(saved.scales)), saved.scales),
            elementOf(mark));
        // Or it could join the kernel that made the bytes, and be saved too.
        kRecomputed.set(wide.getDefiningOp(), 0);
      }
      product->setOperand(number, number == 0 ? b.transposeMatrix(wide) : wide);
    }
  }

  func::FuncOp function;
  Fp8Operands operands;
  /// Whether the card has a kernel that takes a scale for each row.
  bool scalesRows;
  Value one;
  DenseMap<Value, Value> distinctRows, widened;
  SmallVector<Operation *> replaced;
};

struct LowerFp8Pass : quipc::impl::LowerFp8PassBase<LowerFp8Pass> {
  void runOnOperation() override {
    StepEditor editor(getOperation());
    Fp8States states(editor);
    for (func::FuncOp function : editor.getLossFunctions())
      if (!function.getOps<Fp8OperandOp>().empty())
        Lowering(function, states).run();
  }
};
} // namespace
