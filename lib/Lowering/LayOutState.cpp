//===- LayOutState.cpp - Gives each state its place in memory -------------===//

#include "dialects/Exec/ExecOps.h"
#include "quipc/Passes.h"
#include "quipc/Support/Stages.h"
#include "quipc/Transforms/StepEditor.h"

namespace quipc {
#define GEN_PASS_DEF_LAYOUTSTATEPASS
#include "quipc/Passes.h.inc"
} // namespace quipc

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;
using qexec::Segment;
using enum Segment;

static Segment getSegment(Role role) {
  switch (role) {
  case Role::Frozen:
  case Role::Buffer:
    return kFirstModuleSegment;
  case Role::Input:
    return kInputsSegment;
  case Role::Loss:
  case Role::Metric:
  case Role::GradNorm:
  case Role::Skipped:
  case Role::IndexFault:
    return kStatusSegment;
  case Role::Internal:
    return kDerivedSegment;
  default:
    return kStateSegment;
  }
}

/// Lists the part of `whole` that belongs to each member of `bundle`.
static void listMembers(StateOp whole, StateOp bundle, StepEditor &editor) {
  int64_t offset = *whole.getOffset(), start = 0;
  for (auto [name, rows] :
       llvm::zip_equal(bundle.getMemberNames()->getAsValueRange<StringAttr>(),
                       *bundle.getMemberRows())) {
    Shape shape(whole.getWholeType().getShape());
    shape.front() = rows;
    RankedTensorType type =
        whole.getType().clone(whole.getScalars() ? Shape() : shape);
    StateOp member = editor.addState(whole.getRole(), name, type);
    member->moveBefore(whole);
    member.setNumber(whole.getNumber());
    member.setSlot(whole.getSlot());
    member.setOnHost(whole.getOnHost());
    member.setSegment(whole.getSegment());
    member.setOffset(offset);
    if (!whole.getWhole()) {
      offset += bytesOf(type);
      continue;
    }
    // All lie in the bundle's shards.
    member.setType(whole.getType());
    member.setWhole(type);
    member.setWholeStart(std::exchange(start, start + type.getNumElements()));
  }
  whole.setRole(Role::Internal);
}

static void takeBundlesApart(ArrayRef<StateOp> parts, StepEditor &editor) {
  llvm::StringMap<StateOp> bundles;
  for (StateOp part : parts)
    if (part.getMemberNames())
      bundles[part.getDisplayName()] = part;
  for (StateOp part : parts)
    if (StateOp bundle = bundles.lookup(part.getDisplayName()))
      listMembers(part, bundle, editor);
}

namespace {
struct LayOutStatePass : quipc::impl::LayOutStatePassBase<LayOutStatePass> {
  void runOnOperation() override {
    StepEditor editor(getOperation());
    DenseSet<StateOp> accessed;
    getOperation().walk(
        [&](ReadOp read) { accessed.insert(editor.getState(read)); });
    getOperation().walk(
        [&](WriteOp write) { accessed.insert(editor.getState(write)); });

    // A slab lies where its parts belong.
    SmallVector<StateOp> parts, wholes, results;
    DenseMap<StateOp, Segment> slabSegments;
    for (StateOp state :
         llvm::make_early_inc_range(getOperation().getOps<StateOp>())) {
      if (getSegment(state.getRole()) == kFirstModuleSegment &&
          !accessed.contains(state)) {
        editor.symbols.erase(state);
        continue;
      }
      if (state.getChannel()) // A temporary holds its value.
        continue;
      if (state.getRole() == Role::Internal && state.getSlot()) {
        results.push_back(state);
        continue;
      }
      (state.getSlab() ? parts : wholes).push_back(state);
      if (state.getSlab() && state.getRole() != Role::Internal)
        slabSegments[editor.symbols.lookup<StateOp>(*state.getSlab())] =
            getSegment(state.getRole());
    }

    // The random state goes last: it is declared sooner if a function has
    // dropout, and adding a function must not move anything.
    auto *random = llvm::find_if(wholes, [](StateOp state) {
      return state.getRole() == Role::RandomState;
    });
    if (random != wholes.end())
      std::rotate(random, random + 1, wholes.end());

    SmallVector<int64_t> sizes(kFirstModuleSegment);
    // A run has the inputs of one variant, so all variants start at 0.
    llvm::StringMap<int64_t> inputSizes;
    for (StateOp state : wholes) {
      size_t segment =
          slabSegments.lookup_or(state, getSegment(state.getRole()));
      if (segment == kFirstModuleSegment) {
        segment = sizes.size();
        sizes.push_back(0);
      } else if (state.getOnHost()) {
        segment = kHostStateSegment;
      }
      int64_t &size = segment == kInputsSegment ? inputSizes[state.getVariant()]
                                                : sizes[segment];
      int64_t offset = llvm::alignTo(size, segment == kStatusSegment
                                               ? sizeof(double)
                                               : qexec::kBufferAlignment);
      state.setSegment(segment);
      state.setOffset(offset);
      size = offset + state.getCopies() * bytesOf(state.getType());
    }
    // A run has the results of one function, which their slot names.
    llvm::StringMap<int64_t> resultEnds;
    for (StateOp state : results) {
      int64_t &end =
          resultEnds.try_emplace(*state.getSlot(), sizes[kDerivedSegment])
              .first->second;
      state.setSegment(kDerivedSegment);
      state.setOffset(llvm::alignTo(end, qexec::kBufferAlignment));
      end = *state.getOffset() + state.getCopies() * bytesOf(state.getType());
    }
    for (StateOp part : parts) {
      auto slab = editor.symbols.lookup<StateOp>(*part.getSlab());
      part.setOnHost(slab.getOnHost());
      part.setSegment(slab.getSegment());
      part.setOffset(*slab.getOffset() +
                     part.getStart() *
                         elementBytes(part.getType().getElementType()));
    }
    takeBundlesApart(parts, editor);
  }
};
} // namespace
