//===- HoistInvariants.cpp - Work that never changes runs at load time ----===//

#include "KeepDecoded.h"
#include "dialects/Quip/GroupedOps.h"
#include "dialects/Quip/QuantOps.h"
#include "dialects/Quip/ShardOps.h"
#include "mlir/IR/Dominance.h"
#include "mlir/Transforms/CSE.h"
#include "quipc/Passes.h"
#include "quipc/Support/Names.h"
#include "quipc/Transforms/StepEditor.h"

namespace quipc {
#define GEN_PASS_DEF_HOISTINVARIANTSPASS
#include "quipc/Passes.h.inc"
} // namespace quipc

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

/// Finds the invariant values that are worth their memory: those that take more
/// than a few instructions, and casts of weights that a product reads.
static SetVector<Value> findWorthHoisting(func::FuncOp function,
                                          StepEditor &editor) {
  DenseMap<Value, bool> isCostly; // Has the invariant values.
  SetVector<Value> chosen;
  // Evaluation must not cost a second copy of what training has in FP8.
  DenseSet<StateOp> converted;
  if (dropVariant(function.getName()) == kEvalFunction)
    converted.insert_range(editor.getFp8Weights());
  for (Operation &op : function.front()) {
    // Decoded weights are kept only as far as the budget says.
    bool isInvariant =
        op.getNumResults() > 0 && !isa<DecodeOp>(op) &&
        !op.hasTrait<Collective>() && !isa<AllGatherOp, ReduceScatterOp>(op) &&
        llvm::all_of(op.getOperands(),
                     [&](Value operand) { return isCostly.contains(operand); });
    if (auto read = dyn_cast<ReadOp>(op))
      isInvariant = editor.getState(read).getRole() == Role::Frozen &&
                    !converted.contains(editor.getState(read));
    if (isInvariant) {
      bool costly = isLibraryCall(&op) ||
                    isa<ReduceOp, ScatterAddOp, HadamardOp, SinOp, CosOp, ExpOp,
                        LogOp, PowOp>(op) ||
                    llvm::any_of(op.getOperands(), [&](Value operand) {
                      return isCostly.lookup(operand);
                    });
      for (Value result : op.getResults())
        isCostly[result] = costly;
      continue;
    }

    for (Value operand : op.getOperands()) {
      if (!isCostly.contains(operand))
        continue;
      // Keep the smallest form: views and widening cost nothing where they are
      // used.
      auto isFree = [&](Operation *producer) {
        return isa<ReshapeOp, BroadcastOp, TransposeOp>(producer) ||
               (isa<ConvertOp>(producer) && !isLibraryCall(&op) &&
                isExactConversion(elementOf(producer->getOperand(0)),
                                  elementOf(producer->getResult(0))));
      };
      while (isFree(operand.getDefiningOp()))
        operand = operand.getDefiningOp()->getOperand(0);
      if (isCostly.lookup(operand) ||
          (isa<MatmulOp, GroupedMatmulOp, AllGatherOp>(op) &&
           operand.getDefiningOp<ConvertOp>()))
        chosen.insert(operand);
    }
  }
  return chosen;
}

namespace {
struct HoistInvariantsPass
    : quipc::impl::HoistInvariantsPassBase<HoistInvariantsPass> {
  using Base::Base;
  void runOnOperation() override {
    StepEditor editor(getOperation());
    SmallVector<func::FuncOp> functions = editor.getLossFunctions();
    kDecodedBytes.set(getOperation(),
                      keepDecodedWeights(editor, functions, decodedBytes));
    func::FuncOp refresh =
        editor.appendFunction(kRefreshProgram, "compute_invariants");
    Inserter builder = Inserter::atEnd(refresh);

    // The writes hold on to the clones while CSE finds those that functions
    // share.
    SmallVector<std::pair<Value, WriteOp>> hoisted;
    IRMapping mapping;
    for (func::FuncOp function : functions)
      for (Value value : findWorthHoisting(function, editor))
        hoisted.emplace_back(
            value, WriteOp::create(builder.builder, value.getLoc(), "pending",
                                   builder.cloneComputation(value, mapping),
                                   ReduceKindAttr()));
    IRRewriter rewriter(&getContext());
    DominanceInfo dominance(refresh);
    eliminateCommonSubExpressions(rewriter, dominance, refresh);

    DenseMap<Value, StateOp> states;
    for (auto [value, write] : hoisted) {
      StateOp &state = states[write.getValue()];
      if (state) {
        write.erase();
      } else {
        state = editor.addState(Role::Internal,
                                "invariant" + std::to_string(states.size()),
                                typeOf(value));
        write.setState(state.getSymName());
      }
      value.replaceAllUsesWith(Inserter(value.getDefiningOp()).read(state));
    }
    llvm::for_each(functions, eraseDeadOps);
  }
};
} // namespace
