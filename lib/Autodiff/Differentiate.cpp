//===- Differentiate.cpp - Reverse-mode differentiation -------------------===//

#include "dialects/Quip/GroupedOps.h"
#include "quipc/Autodiff/VjpOpInterface.h"
#include "quipc/Passes.h"
#include "quipc/Support/Names.h"
#include "quipc/Transforms/StepEditor.h"

namespace quipc {
#define GEN_PASS_DEF_DIFFERENTIATEPASS
#include "quipc/Passes.h.inc"
} // namespace quipc

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

#include "quipc/Autodiff/VjpOpInterface.cpp.inc"

/// Widens a 16-bit gradient at its source, so that the product which makes it
/// can write f32 directly.
static Value widenAtSource(Value gradient, Inserter &b) {
  Operation *op = gradient.getDefiningOp();
  if (auto convert = dyn_cast<ConvertOp>(op);
      convert && isFloat(convert.getInput()) && !elementOf(convert).isF64())
    return b.convert(widenAtSource(convert.getInput(), b),
                     b.builder.getF32Type());
  if (elementOf(gradient).isF64() || gradient.hasNUsesOrMore(2))
    return b.widen(gradient);

  Inserter here(op);
  if (auto product = dyn_cast<MatmulOp>(op);
      product && !product.getAddend() && isHalf(elementOf(product)))
    return here.matmul(product.getLhs(), product.getRhs(), {},
                       b.builder.getF32Type());
  if (auto outer = dyn_cast<GroupedOuterOp>(op);
      outer && isHalf(elementOf(outer)))
    return here.create<GroupedOuterOp>(
        typeOf(outer).clone(b.builder.getF32Type()), outer.getLhs(),
        outer.getRhs(), outer.getRoute(), Value());
  if (isa<ReshapeOp, SliceOp, TransposeOp>(op))
    return here.applyView(op, widenAtSource(op->getOperand(0), here));
  if (isa<MulOp>(op) && matchNumber(op->getOperand(1)) &&
      !isHalf(elementOf(gradient)))
    return here.mul(widenAtSource(op->getOperand(0), here), op->getOperand(1));
  if (auto add = dyn_cast<AddOp>(op)) {
    Value lhs = widenAtSource(add.getLhs(), here);
    return here.add(lhs, widenAtSource(add.getRhs(), here));
  }
  return b.widen(gradient);
}

static bool isSharedWeight(Value value) {
  return value.hasNUsesOrMore(2) &&
         llvm::all_of(value.getUses(), [](OpOperand &use) {
           return isa<MatmulOp, GroupedMatmulOp>(use.getOwner()) &&
                  use.getOperandNumber() == 1;
         });
}

namespace {
/// Appends the backward pass to one function.
class Differentiator {
public:
  Differentiator(func::FuncOp function, StepEditor &editor)
      : function(function), editor(editor),
        builder(function.front().getTerminator()) {}

  /// Gives the gradient of each parameter that the loss depends on.
  FailureOr<DenseMap<StateOp, Value>> run() {
    SmallVector<Operation *> forward = findActiveOps();
    Value loss = editor.getLossWrite(function).getValue();
    builder.location = loss.getLoc();
    gradients[loss] = buildSeed(loss);

    DenseMap<StateOp, Value> results;
    for (Operation *op : llvm::reverse(forward)) {
      builder.location = op->getLoc();
      Value gradient = gradients.lookup(op->getResult(0));
      if (gradient)
        gradient = builder.convert(gradient, elementOf(op->getResult(0)));
      if (auto read = dyn_cast<ReadOp>(op)) {
        if (gradient)
          accumulate(results[editor.getState(read)],
                     widenAtSource(gradient, builder));
      } else if (failed(propagate(op, gradient))) {
        return failure();
      }
    }
    return results;
  }

private:
  /// The loss scale, where there is one.
  Value buildSeed(Value loss) {
    SmallVector<StateOp> scales = editor.getStates(Role::LossScale);
    if (scales.empty())
      return builder.constantLike(loss, 1);
    return builder.reshape(builder.slice(builder.read(scales.front()), 0, 0, 1),
                           shapeOf(loss));
  }

  /// Only values that vary with a trainable tensor get a gradient.
  SmallVector<Operation *> findActiveOps() {
    SmallVector<Operation *> ops;
    for (Operation &op : function.front()) {
      auto read = dyn_cast<ReadOp>(op);
      bool varies = read ? editor.getState(read).getRole() == Role::Parameter
                         : llvm::any_of(op.getOperands(), [&](Value operand) {
                             return active.contains(operand);
                           });
      if (!varies || isa<StopGradientOp>(op) || op.getNumResults() == 0 ||
          !isFloat(op.getResult(0)))
        continue;
      active.insert_range(op.getResults());
      if (isSharedWeight(op.getResult(0)))
        sharedWeights.insert(op.getResult(0));
      if (isa<BroadcastOp>(op) && !op.hasOneUse())
        sharedBroadcasts.insert(op.getResult(0));
      ops.push_back(&op);
    }
    return ops;
  }

  LogicalResult propagate(Operation *op, Value gradient) {
    bool needsOthers =
        llvm::any_of(op->getResults().drop_front(),
                     [&](Value result) { return gradients.contains(result); });
    if (!gradient && !needsOthers)
      return success();
    auto rule = dyn_cast<VjpOpInterface>(op);
    if (!rule || needsOthers)
      return op->emitError() << "the loss needs the derivative of "
                             << op->getName() << ", which has none";

    SmallVector<bool> wanted =
        llvm::map_to_vector(op->getOperands(), [&](Value operand) {
          return active.contains(operand);
        });
    SmallVector<Value> parts(op->getNumOperands());
    rule.buildVjp(builder, gradient, wanted, parts);
    for (auto [operand, part] : llvm::zip_equal(op->getOperands(), parts))
      if (part && active.contains(operand))
        addPart(operand, part);
    return success();
  }

  /// Keeps a sum of many parts small and precise, as those of a head's chunks
  /// must be.
  void addPart(Value value, Value part) {
    auto broadcast = value.getDefiningOp<BroadcastOp>();
    if (broadcast && sharedBroadcasts.contains(value))
      return addPart(broadcast.getInput(),
                     builder.sumTo(part, shapeOf(broadcast.getInput())));
    accumulate(gradients[value], sharedWeights.contains(value)
                                     ? widenAtSource(part, builder)
                                     : part);
  }

  void accumulate(Value &total, Value part) {
    total = total ? builder.add(total, part) : part;
  }

  func::FuncOp function;
  StepEditor &editor;
  Inserter builder;
  DenseSet<Value> active, sharedWeights, sharedBroadcasts;
  DenseMap<Value, Value> gradients;
};

struct DifferentiatePass
    : quipc::impl::DifferentiatePassBase<DifferentiatePass> {
  using Base::Base;

  void runOnOperation() override {
    StepEditor editor(getOperation());
    SmallVector<StateOp> parameters = editor.getStates(Role::Parameter);
    // The training function comes first, and decides which parameters train.
    llvm::MapVector<StateOp, StateOp> gradientStates;
    for (func::FuncOp function : editor.getLossFunctions()) {
      if (dropVariant(function.getName()) == kEvalFunction)
        continue;
      FailureOr<DenseMap<StateOp, Value>> gradients =
          Differentiator(function, editor).run();
      if (failed(gradients))
        return signalPassFailure();
      if (gradientStates.empty()) {
        if (failed(freezeUnused(parameters, *gradients)))
          return signalPassFailure();
        for (StateOp parameter : editor.getStates(Role::Parameter))
          gradientStates[parameter] = addGradient(parameter, editor);
      }
      Inserter builder = Inserter::atEnd(function);
      for (auto [parameter, state] : gradientStates) {
        // One replica of a tied weight may be used without a gradient.
        Value gradient = gradients->lookup(parameter);
        if (!gradient)
          gradient = builder.constant(state.getType().getShape(),
                                      state.getType().getElementType(), 0);
        builder.location = gradient.getLoc();
        builder.write(state, gradient, ReduceKind::Sum);
      }
      eraseDeadOps(function);
    }
  }

  static StateOp addGradient(StateOp parameter, StepEditor &editor) {
    RankedTensorType type = parameter.getType();
    StateOp gradient =
        editor.addState(Role::Gradient, parameter.getDisplayName(),
                        isHalf(type.getElementType())
                            ? type.clone(Float32Type::get(type.getContext()))
                            : type);
    gradient.setDeviceAttr(parameter.getDeviceAttr());
    return gradient;
  }

  LogicalResult freezeUnused(ArrayRef<StateOp> parameters,
                             const DenseMap<StateOp, Value> &gradients) {
    Location nowhere = UnknownLoc::get(&getContext());
    DenseSet<StringRef> reached;
    for (StateOp parameter : llvm::make_first_range(gradients))
      reached.insert(parameter.getDisplayName());
    SetVector<StringRef> unused;
    for (StateOp parameter : parameters) {
      if (reached.contains(parameter.getDisplayName()))
        continue;
      unused.insert(parameter.getDisplayName());
      parameter.setRole(Role::Frozen);
    }
    if (!unused.empty() && !allowUnused)
      return emitError(nowhere)
             << "no gradient reaches " << unused.getArrayRef()
             << ": unused, detached or only used under no_grad. Freeze "
             << (unused.size() == 1 ? "it" : "them")
             << ", or pass allow_unused=True";
    if (gradients.empty())
      return emitError(nowhere, "the loss depends on no trainable tensor, so "
                                "there is nothing to train");
    return success();
  }
};
} // namespace
