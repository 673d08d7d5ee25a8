//===- OwnLosses.cpp - Sums and averages of the parts' own losses ---------===//

#include "OwnLosses.h"
#include "Totals.h"
#include "quipc/Analysis/Indexing.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

/// The divisions by one number that is counted from the inputs alone.
static SmallVector<DivOp> findRatios(func::FuncOp function,
                                     StepEditor &editor) {
  enum Source : uint8_t { Constants, Inputs, Count, Model };
  DenseMap<Value, Source> sources;
  SmallVector<DivOp> ratios;
  for (Operation &op : function.front()) {
    Source source =
        isa<LibraryOpInterface, AttentionOp>(op) ? Model : Constants;
    if (auto read = dyn_cast<ReadOp>(op)) {
      Role role = editor.getState(read).getRole();
      if (role != Role::Frozen)
        source = role == Role::Input ? Inputs : Model;
    }
    for (Value operand : op.getOperands())
      source = std::max(source, sources.lookup(operand));
    for (Value result : op.getResults())
      sources[result] = isa<ReduceOp>(op) && source == Inputs ? Count : source;
    if (auto ratio = dyn_cast<DivOp>(op);
        ratio && isFloat(ratio) && sources.lookup(ratio.getRhs()) == Count &&
        sizeOf(stripViews(ratio.getRhs())) == 1)
      ratios.push_back(ratio);
  }
  return ratios;
}

static void excuseEmptyParts(ArrayRef<func::FuncOp> functions,
                             StepEditor &editor) {
  // A ratio is known in both functions by its line, and its turn on that line.
  llvm::MapVector<std::pair<Location, unsigned>,
                  SmallVector<std::pair<DivOp, StateOp>, 2>>
      ratios;
  for (func::FuncOp function : functions) {
    Counters counters(function, functions.front(), editor);
    DenseMap<Location, unsigned> turns;
    for (DivOp ratio : findRatios(function, editor)) {
      Inserter b(ratio);
      Value count = b.unary<AbsOp>(b.reshape(stripViews(ratio.getRhs()), {}));
      ratios[{ratio.getLoc(), turns[ratio.getLoc()]++}].emplace_back(
          ratio, counters.count(count, ReduceKind::Max, 1));
    }
  }
  for (auto &alike : llvm::make_second_range(ratios)) {
    for (DivOp ratio : llvm::make_first_range(alike)) {
      Inserter b(ratio);
      Value count = ratio.getRhs(), largest;
      for (StateOp state : llvm::make_second_range(alike)) {
        Value own = b.convert(b.read(state), elementOf(count));
        largest = largest ? b.binary<MaxOp>(largest, own) : own;
      }
      ratio.getRhsMutable().assign(
          b.select(b.compare(Comparison::Eq, count, 0.0), largest, count));
    }
  }
}

/// Its micro-batch has the number 0, as the first one has.
static void useOtherStreams(func::FuncOp continuation) {
  constexpr int64_t kBeyondAllStreams = int64_t(1) << 32;
  for (Operation &op : continuation.front())
    TypeSwitch<Operation *>(&op).Case<DropoutOp, AttentionOp>([](auto draw) {
      draw.setStream(draw.getStream() + kBeyondAllStreams);
    });
}

func::FuncOp quipc::findContinuation(func::FuncOp function,
                                     StepEditor &editor) {
  FlatSymbolRefAttr name = kContinuedBy.get(function);
  return name ? editor.symbols.lookup<func::FuncOp>(name.getAttr())
              : func::FuncOp();
}

void quipc::combineOwnLosses(func::FuncOp function, bool averages,
                             StepEditor &editor) {
  SmallVector<func::FuncOp, 2> functions = {function};
  if (func::FuncOp last = findContinuation(function, editor))
    useOtherStreams(functions.emplace_back(last));
  int64_t parts = 0;
  for (func::FuncOp own : functions)
    parts += Division(own, editor).countParts();
  if (parts == 1)
    return;
  excuseEmptyParts(functions, editor);
  for (func::FuncOp own : functions) {
    for (WriteOp write : editor.getReportWrites(own)) {
      write.setCombine(ReduceKind::Sum);
      if (averages)
        write.getValueMutable().assign(
            Inserter(write).div(write.getValue(), static_cast<double>(parts)));
    }
  }
}
