//===- AttentionSource.cpp - The text of an attention's kernels -----------===//

#include "AttentionSource.h"
#include "quipc/Codegen/Emitters.h"
#include "quipc/Codegen/ScalarOps.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;
using llvm::formatv;

static std::string defineSwitches(bool spans, bool dropout, bool changes) {
  return formatv("#define QUIPC_SPANS {0}\n#define QUIPC_DROPOUT {1}\n#define "
                 "QUIPC_CHANGES {2}\n",
                 int{spans}, int{dropout}, int{changes});
}

/// Whether the region does anything to a score in a run.
static bool changesRuns(const AnyAttention &op) {
  if (op.change.empty())
    return false;
  auto backward = dyn_cast<FusedAttentionBackwardOp>(op.op);
  Block scratch;
  OpBuilder builder(op.op->getContext());
  builder.setInsertionPointToEnd(&scratch);
  TensorBuilder b(builder, op.op->getLoc());
  IRMapping mapping;
  mapping.map(op.change.getArguments(), op.change.getArguments());
  mapping.map(op.change.getArguments().back(),
              b.integer({}, builder.getI1Type(), 1));
  return (backward && backward.getOfTerm()) ||
         applyFormula(b, getChangedScore(op.change), {}, mapping) !=
             op.change.getArgument(0);
}

FailureOr<AttentionSource> AttentionSource::of(const AnyAttention &op,
                                               int keySize, int valueSize) {
  AttentionSource source;
  source.sizes = formatv("#define QUIPC_BF16 {0}\n#define QUIPC_KEY_SIZE "
                         "{1}\n#define QUIPC_VALUE_SIZE {2}\n",
                         int{elementOf(op.query).isBF16()}, keySize, valueSize);
  source.switches = defineSwitches(static_cast<bool>(op.spans),
                                   static_cast<bool>(op.seed), changesRuns(op));
  if (op.change.empty())
    return source;
  SmallVector<std::string> arguments = {"score"};
  for (auto [number, term] : llvm::enumerate(op.terms))
    arguments.push_back(
        formatv("loadTerm<{0}, {1}, {2}>(args, {3}, at)",
                getMemoryType(ScalarBuilder::getScalarType(elementOf(term))),
                shapeOf(term)[2] > 1, shapeOf(term)[3] > 1, number));
  arguments.push_back("isInRun");
  FailureOr<std::string> statements =
      emitScoreChange(op.change, arguments, {"change.score", "change.slope"});
  if (failed(statements))
    return failure();
  source.change = std::move(*statements);
  return source;
}

std::string AttentionSource::print(attention::Pass pass, int rows,
                                   StringRef entry, StringRef file) const {
  constexpr std::array<StringRef, 4> kPasses = {"Forward", "Queries", "Keys",
                                                "Term"};
  return formatv("{0}{1}#define QUIPC_CHANGE {2}\n#define QUIPC_PASS "
                 "{3}\n#define QUIPC_ROWS {4}\n#define QUIPC_ENTRY "
                 "{5}\n#include \"{6}\"\n",
                 sizes, switches, change, kPasses[static_cast<size_t>(pass)],
                 rows, entry, file);
}

std::string AttentionSource::printEnds() const {
  return sizes + defineSwitches(false, false, false) +
         "#define QUIPC_CHANGE\n#define QUIPC_PASS Keys\n#include "
         "\"AttentionEnds.cu\"\n";
}
