//===- ChooseFp8.cpp - Which products run in FP8 --------------------------===//
//
// Only a weight and its place in the model decide, and never the batch. So all
// of a step's variants agree, and can share the converted weights. Evaluation
// stays in bf16, to measure the model as it will be saved and used.
//
//===----------------------------------------------------------------------===//

#include "dialects/Quip/Fp8Ops.h"
#include "dialects/Quip/GroupedOps.h"
#include "dialects/Quip/QuantOps.h"
#include "kernels/GroupedHopperArguments.h"
#include "quipc/Analysis/Indexing.h"
#include "quipc/Passes.h"
#include "quipc/Support/Names.h"
#include "quipc/Transforms/StepEditor.h"

namespace quipc {
#define GEN_PASS_DEF_CHOOSEFP8PASS
#include "quipc/Passes.h.inc"
} // namespace quipc

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

static bool isProduct(Operation *op) {
  return isa<MatmulOp, GroupedMatmulOp>(op);
}

static int64_t getDepth(Operation *product) {
  return shapeOf(product->getOperand(0)).back();
}
static int64_t getWidth(Operation *product) {
  return shapeOf(product->getResult(0)).back();
}

/// The value under any views, casts and constant factors.
static Value stripLinearOps(Value value) {
  while (true) {
    Operation *op = value.getDefiningOp();
    if (!isView(op) && !isa<ConvertOp>(op) &&
        !(isa<MulOp>(op) && matchNumber(op->getOperand(1))))
      return value;
    value = op->getOperand(0);
  }
}

/// The products from which one of `values` is computed without another product.
static DenseSet<Operation *> findNearestProducts(ArrayRef<Value> values) {
  DenseSet<Operation *> products;
  SetVector<Value> reached(llvm::from_range, values);
  for (size_t next = 0; next < reached.size(); ++next) {
    Operation *op = reached[next].getDefiningOp();
    if (isProduct(op))
      products.insert(op);
    if (!isProduct(op) || isa<MatmulOp>(op)) // An addend passes through.
      reached.insert_range(op->getOperands().drop_front(isProduct(op) ? 2 : 0));
  }
  return products;
}

/// If one product narrows what `second` widens, as in an adapter, that one.
static Operation *findFirstFactor(Operation *second) {
  Operation *first = stripLinearOps(second->getOperand(0)).getDefiningOp();
  return isProduct(first) &&
                 getDepth(second) < std::max(getDepth(first), getWidth(second))
             ? first
             : nullptr;
}

namespace {
/// What the products of a function are there for.
struct Purposes {
  explicit Purposes(func::FuncOp function) {
    SmallVector<Value> operands, routes;
    for (Operation &op : function.front()) {
      if (isProduct(&op) || isa<ConvolutionOp>(op))
        llvm::append_range(operands, op.getOperands().take_front(2));
      if (auto grouped = dyn_cast<GroupedMatmulOp>(op))
        routes.push_back(grouped.getRoute());
      if (Operation *first = isProduct(&op) ? findFirstFactor(&op) : nullptr) {
        firstFactors.insert(first);
        secondFactors.insert(&op);
      }
    }
    inner = findNearestProducts(operands);
    routers = findNearestProducts(routes);
  }

  /// Whether it is no head, router or adapter.
  bool isLayer(Operation *op) const {
    return inner.contains(op) && !routers.contains(op) &&
           !firstFactors.contains(op) && !secondFactors.contains(op);
  }

  /// No other product depends on a head.
  DenseSet<Operation *> inner, routers, secondFactors;
  SetVector<Operation *> firstFactors;
};
} // namespace

static bool hasKernel(Operation *product) {
  if (!elementOf(product->getOperand(0)).isBF16() ||
      std::min(getDepth(product), getWidth(product)) < kLeastFp8Size)
    return false;
  auto grouped = dyn_cast<GroupedMatmulOp>(product);
  if (!grouped)
    return rankOf(product->getResult(0)) == 2;
  return getDepth(product) % kFp8Multiple == 0 &&
         getWidth(product) % kFp8Multiple == 0 &&
         grouped.countGroups() <= grouped::sm90::mostGroups &&
         llvm::is_contained(
             TargetAttr::of(product).findCard().getGeneration().providers,
             "hopper-grouped");
}

namespace {
class Marker {
public:
  explicit Marker(StepEditor &editor) : editor(editor) {}

  /// Adds the weights of the products that it marks.
  void run(func::FuncOp function, SetVector<WeightAttr> &weights) {
    Purposes purposes(function);
    for (Operation &op : function.front()) {
      StateOp state =
          purposes.isLayer(&op) ? findWeight(op.getOperand(1)) : StateOp();
      if (!state || !hasKernel(&op))
        continue;
      describe(state, &op, weights);
      for (unsigned operand : {0, 1})
        op.setOperand(operand, mark(op.getOperand(operand), operand == 1));
    }
    for (Operation *adapter : purposes.firstFactors)
      shareSavedInput(adapter);
    eraseDeadOps(function);
  }

private:
  /// The tensor that `value` is a form of, or is decoded from.
  StateOp findWeight(Value value) {
    for (Operation *op = value.getDefiningOp();
         isa<ReshapeOp, TransposeOp, SliceOp, ConvertOp, DecodeOp>(op);
         op = value.getDefiningOp())
      value = op->getOperand(0);
    StateOp state = editor.getStateRead(value);
    return state && llvm::is_contained({Role::Parameter, Role::Frozen},
                                       state.getRole())
               ? state
               : StateOp();
  }

  static void describe(StateOp state, Operation *product,
                       SetVector<WeightAttr> &weights) {
    auto add = [&](StringRef name, int64_t width) {
      weights.insert(
          WeightAttr::get(state.getContext(), name,
                          DenseI64ArrayAttr::get(state.getContext(),
                                                 {width, getDepth(product)})));
    };
    if (!state.getMemberNames())
      return add(state.getDisplayName(), getWidth(product));
    for (auto [name, rows] :
         llvm::zip_equal(state.getMemberNames()->getAsValueRange<StringAttr>(),
                         *state.getMemberRows()))
      add(name, rows);
  }

  /// A weight is marked as it lies in memory, and a token once for all picks.
  Value mark(Value value, bool isWeight) {
    if (Value known = marked[isWeight].lookup(value))
      return known;
    Operation *op = value.getDefiningOp();
    Inserter b(op->getNextNode());
    b.location = op->getLoc();
    bool goesUnder = isWeight ? isa<TransposeOp>(op) && rankOf(value) == 2
                              : isa<BroadcastOp>(op) && rankOf(value) == 3 &&
                                    shapeOf(op->getOperand(0)).back() > 1;
    Value result =
        goesUnder ? b.applyView(op, mark(op->getOperand(0), isWeight))
                  : b.create<Fp8OperandOp>(value.getType(), value, isWeight);
    return marked[isWeight][value] = result;
  }

  /// Attention keeps its own result in any case.
  void shareSavedInput(Operation *adapter) {
    Value input = adapter->getOperand(0);
    if (rankOf(input) == 2 && marked[/*isWeight=*/false].contains(input) &&
        !isa<ReadOp, LibraryOpInterface>(stripViews(input).getDefiningOp()))
      adapter->setOperand(0, Inserter(adapter).unary<SavedInFp8Op>(input));
  }

  StepEditor &editor;
  std::array<DenseMap<Value, Value>, 2> marked;
};

struct ChooseFp8Pass : quipc::impl::ChooseFp8PassBase<ChooseFp8Pass> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    PrecisionAttr precision = kPrecision.get(module);
    if (!precision || precision.getValue() != Precision::Fp8)
      return;
    if (target::Card card = TargetAttr::of(module).findCard();
        card.capability < target::kLeastFp8Capability) {
      emitError(UnknownLoc::get(&getContext()))
          << "the " << card.name << " has no FP8, which needs compute "
          << "capability 8.9 or higher: use the precision bf16";
      return signalPassFailure();
    }
    StepEditor editor(module);
    // A variant may take a branch that the largest batch does not.
    SetVector<WeightAttr> weights;
    for (func::FuncOp function : editor.getLossFunctions())
      if (dropVariant(function.getName()) != kEvalFunction)
        Marker(editor).run(function, weights);
    kFp8Weights.set(module, weights.getArrayRef());
  }
};
} // namespace
