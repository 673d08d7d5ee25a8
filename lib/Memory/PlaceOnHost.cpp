//===- PlaceOnHost.cpp - Chooses the states that lie on the host ----------===//

#include "dialects/Exec/ExecOps.h"
#include "dialects/Quip/QuantOps.h"
#include "quipc/Analysis/Indexing.h"
#include "quipc/Memory/HostCandidates.h"
#include "quipc/Passes.h"
#include "quipc/Support/Names.h"
#include "quipc/Support/Spreading.h"
#include "quipc/Transforms/StepEditor.h"

namespace quipc {
#define GEN_PASS_DEF_PLACEONHOSTPASS
#include "quipc/Passes.h.inc"
} // namespace quipc

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

/// A tensor under this fraction of the largest of its kind stays.
static constexpr int64_t kSmallFraction = 1024;
/// One of this many times the usual size, such as a head, takes as much room
/// while it is in use. It goes last.
static constexpr int64_t kOutsized = 8;

static int64_t getBytes(StateOp state) { return bytesOf(state.getType()); }

/// Adds the gathers from `table`. False if anything else reads it, or if a
/// gather would fetch its elements many times over.
static bool collectGathers(Value table, SmallVectorImpl<Operation *> &gathers) {
  return llvm::all_of(table.getUses(), [&](OpOperand &use) {
    Operation *user = use.getOwner();
    if (isa<ReshapeOp, ConvertOp>(user))
      return collectGathers(user->getResult(0), gathers);
    gathers.push_back(user);
    return isa<GatherOp>(user) && use.getOperandNumber() == 0 &&
           sizeOf(user->getResult(0)) <= 2 * sizeOf(table);
  });
}

static void dropSmall(SmallVectorImpl<StateOp> &states) {
  int64_t largest = 0;
  for (StateOp state : states)
    largest = std::max(largest, getBytes(state));
  llvm::erase_if(states, [&](StateOp state) {
    return getBytes(state) * kSmallFraction < largest;
  });
}

static void sortBySize(MutableArrayRef<StateOp> states) {
  llvm::sort(states, [](StateOp lhs, StateOp rhs) {
    return getBytes(lhs) != getBytes(rhs) ? getBytes(lhs) > getBytes(rhs)
                                          : lhs->isBeforeInBlock(rhs);
  });
}

static void orderForStaging(MutableArrayRef<StateOp> states) {
  if (states.empty())
    return;
  int64_t mean =
      llvm::sum_of(llvm::map_range(states, getBytes)) / std::ssize(states);
  spreadEvenly(states);
  auto isOutsized = [&](StateOp state) {
    return getBytes(state) > kOutsized * mean;
  };
  SmallVector<StateOp> last = llvm::filter_to_vector(states, isOutsized);
  llvm::copy(last, llvm::remove_if(states, isOutsized));
}

/// The frozen weights that training reads only as 8-bit copies. Codes are no
/// larger than those, and stay.
static SmallVector<StateOp> findReplacedByFp8(ModuleOp module) {
  StepEditor editor(module);
  SmallVector<StateOp> weights = editor.getFp8Weights();
  if (weights.empty())
    return weights;
  DenseSet<StateOp> needed;
  for (ReadOp op :
       editor.symbols.lookup<func::FuncOp>(kTrainFunction).getOps<ReadOp>())
    needed.insert(editor.getState(op));
  llvm::erase_if(weights, [&](StateOp state) {
    return needed.contains(state) || state.getOnHost() ||
           !isa<FloatType>(state.getType().getElementType());
  });
  return weights;
}

HostCandidates quipc::findHostCandidates(ModuleOp module) {
  StepEditor editor(module);
  // Only the training function counts, so that others leave the choice alone.
  DenseSet<StateOp> read, busy;
  for (func::FuncOp function : module.getOps<func::FuncOp>()) {
    bool trains = function.getName() == kTrainFunction;
    for (ReadOp op : function.getOps<ReadOp>()) {
      read.insert(editor.getState(op));
      if (SmallVector<Operation *> gathers;
          trains && !collectGathers(op, gathers))
        busy.insert(editor.getState(op));
    }
    // Whether they are kept decoded may change with a later program.
    for (DecodeOp decode : function.getOps<DecodeOp>())
      for (Value part : decode.getParts())
        if (StateOp state = editor.getStateRead(stripReshapes(part)))
          busy.insert(state);
  }

  SmallVector<StateOp> frozen;
  SetVector<StateOp> optimizer;
  for (StateOp state : module.getOps<StateOp>()) {
    StateOp whole = state.getSlab()
                        ? editor.symbols.lookup<StateOp>(*state.getSlab())
                        : state;
    if (state.getRole() == Role::Frozen && read.contains(state))
      frozen.push_back(state);
    else if (state.getRole() == Role::Master ||
             (state.getRole() == Role::OptimizerState && !state.getScalars()))
      optimizer.insert(whole);
  }
  HostCandidates candidates;
  candidates.optimizer = optimizer.takeVector();
  for (SmallVector<StateOp> *states : {&frozen, &candidates.optimizer}) {
    dropSmall(*states);
    llvm::erase_if(*states, [](StateOp state) { return state.getOnHost(); });
  }
  for (StateOp state : frozen)
    (busy.contains(state) ? candidates.frozen : candidates.idle)
        .push_back(state);
  sortBySize(candidates.idle);
  sortBySize(candidates.optimizer);
  orderForStaging(candidates.frozen);
  return candidates;
}

namespace {
struct PlaceOnHostPass : quipc::impl::PlaceOnHostPassBase<PlaceOnHostPass> {
  using Base::Base;

  void runOnOperation() override {
    room = hostBytes;
    for (StateOp state : getOperation().getOps<StateOp>())
      room -= state.getOnHost() ? getBytes(state) : 0;
    for (StateOp state : move(findReplacedByFp8(getOperation()), INT64_MAX))
      state.setStaged(true);
    if (idleBytes == 0 && optimizerBytes == 0 && frozenBytes == 0)
      return;
    HostCandidates candidates = findHostCandidates(getOperation());
    move(candidates.idle, idleBytes);
    for (StateOp state : move(candidates.frozen, frozenBytes))
      state.setStaged(true);
    move(skipExcess(candidates.optimizer, optimizerBytes), optimizerBytes);
    gatherOnce();
  }

  /// Slabs are few and large, so one that the smaller ones make up for stays.
  static SmallVector<StateOp> skipExcess(ArrayRef<StateOp> descending,
                                         int64_t wanted) {
    int64_t rest = llvm::sum_of(llvm::map_range(descending, getBytes));
    SmallVector<StateOp> needed;
    for (StateOp state : descending) {
      rest -= getBytes(state);
      if (getBytes(state) <= wanted || rest < wanted)
        wanted -= getBytes(needed.emplace_back(state));
    }
    return needed;
  }

  /// Gives those that went.
  SmallVector<StateOp> move(ArrayRef<StateOp> states, int64_t wanted) {
    SmallVector<StateOp> moved;
    for (StateOp state : states) {
      auto bytes = static_cast<int64_t>(
          llvm::alignTo(getBytes(state), qexec::kBufferAlignment));
      if (wanted <= 0 || bytes > room)
        continue;
      wanted -= getBytes(state);
      room -= bytes;
      moved.emplace_back(state).setOnHost(true);
    }
    return moved;
  }

  /// Or each kernel that needs the rows would fetch them again.
  void gatherOnce() {
    StepEditor editor(getOperation());
    for (func::FuncOp function : editor.getLossFunctions()) {
      for (ReadOp read : function.getOps<ReadOp>()) {
        StateOp state = editor.getState(read);
        if (SmallVector<Operation *> gathers; state.getOnHost() &&
                                              !state.getStaged() &&
                                              collectGathers(read, gathers))
          for (Operation *gather : gathers)
            kRoot.set(gather);
      }
    }
  }

  int64_t room = 0;
};
} // namespace
