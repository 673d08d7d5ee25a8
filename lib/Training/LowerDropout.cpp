//===- LowerDropout.cpp - Masks from the counter-based generator ----------===//

#include "quipc/Passes.h"
#include "quipc/Support/Names.h"
#include "quipc/Transforms/StepEditor.h"

#include <cmath>

namespace quipc {
#define GEN_PASS_DEF_LOWERDROPOUTPASS
#include "quipc/Passes.h.inc"
} // namespace quipc

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

static Value buildKey(Inserter &b, DropoutOp op, StepEditor &editor) {
  FlatSymbolRefAttr common = op.getKeyAttr();
  return common ? b.read(editor.symbols.lookup<StateOp>(common.getAttr()))
                : editor.buildRandomKey(b);
}

static Value buildNoise(DropoutOp op, StepEditor &editor) {
  Inserter b(op);
  Value bits = StepEditor::buildRandomBits(b, buildKey(b, op, editor),
                                           op.getStream(), shapeOf(op));
  // As many bits as convert exactly.
  int digits = elementOf(op).isF64() ? 53 : 24;
  double half = std::ldexp(1, digits - 1);
  Value steps = b.sub(
      b.convert(b.binary<AndOp>(bits, 2 * half - 1), elementOf(op)), half);
  return b.add(op.getInput(),
               b.mul(steps, op.getProbability().convertToDouble() / half));
}

static Value buildDropout(DropoutOp op, StepEditor &editor) {
  if (op.getAddsNoise())
    return buildNoise(op, editor);
  Inserter b(op);
  double probability = op.getProbability().convertToDouble();
  if (probability == 1)
    return b.mul(op.getInput(), 0.0);

  // The bits are uniform over all of i64.
  Value bits = StepEditor::buildRandomBits(b, buildKey(b, op, editor),
                                           op.getStream(), shapeOf(op));
  auto threshold = static_cast<int64_t>(std::ldexp(probability - 0.5, 64));
  Value keeps = b.compare(Comparison::Ge, bits,
                          b.integer(shapeOf(op), elementOf(bits), threshold));
  Value wide = b.widen(op.getInput());
  Value scale =
      b.select(keeps, b.constantLike(wide, 1 / (1 - probability)), 0.0);
  return b.convert(b.mul(wide, scale), elementOf(op));
}

namespace {
struct LowerDropoutPass : quipc::impl::LowerDropoutPassBase<LowerDropoutPass> {
  void runOnOperation() override {
    StepEditor editor(getOperation());
    for (func::FuncOp function :
         llvm::to_vector(getOperation().getOps<func::FuncOp>())) {
      for (DropoutOp op :
           llvm::make_early_inc_range(function.getOps<DropoutOp>())) {
        op.replaceAllUsesWith(buildDropout(op, editor));
        op.erase();
      }
      if (function.getName().split('.').first == kTrainFunction &&
          !function.getOps<RandomBitsOp>().empty())
        kDropout.set(getOperation());
    }
  }
};
} // namespace
