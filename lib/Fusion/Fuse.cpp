//===- Fuse.cpp - Outlines each kernel's ops into a fusion ----------------===//

#include "Grouping.h"
#include "Roots.h"
#include "quipc/Analysis/Indexing.h"
#include "quipc/Passes.h"
#include "quipc/Transforms/StepEditor.h"

namespace quipc {
#define GEN_PASS_DEF_FUSEPASS
#include "quipc/Passes.h.inc"
} // namespace quipc

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

/// `moved` leads from the old ops' results to the new ones'.
static void outline(Inserter &b, const Group &group, const KernelDomain &domain,
                    const DenseSet<Value> &stored, IRMapping &moved) {
  SmallVector<Value> results;
  SmallVector<Attribute> levels;
  for (auto [member, level] : llvm::zip_equal(group.members, domain.levels)) {
    if (!stored.contains(member->getResult(0)))
      continue;
    results.push_back(member->getResult(0));
    levels.push_back(LevelAttr::get(member->getContext(), level));
  }
  SmallVector<Value> inputs = llvm::map_to_vector(
      group.inputs, [&](Value input) { return moved.lookup(input); });
  auto fusion = FusionOp::create(b.builder, group.members.back()->getLoc(),
                                 ValueRange(results).getTypes(), inputs,
                                 domain.rows, domain.columns, domain.chunk,
                                 b.builder.getArrayAttr(levels));
  moved.map(results, fusion.getResults());

  Block &body = fusion.getBodyRegion().emplaceBlock();
  IRMapping inside;
  for (Value input : group.inputs)
    inside.map(input, body.addArgument(input.getType(), input.getLoc()));
  auto atEnd = OpBuilder::atBlockEnd(&body);
  auto yield = YieldOp::create(atEnd, fusion.getLoc(), ValueRange());
  Inserter inBody(yield);
  for (Value result : results)
    yield.getValuesMutable().append(inBody.cloneComputation(result, inside));
}

namespace {
struct FusePass : quipc::impl::FusePassBase<FusePass> {
  void runOnOperation() override {
    func::FuncOp function = getOperation();
    std::vector<Group> groups = groupRoots(function);
    SmallVector<WriteOp> writes = llvm::to_vector(function.getOps<WriteOp>());
    DenseSet<Value> stored;
    for (const Group &group : groups)
      stored.insert_range(group.inputs);
    for (WriteOp write : writes)
      stored.insert(stripReshapes(write.getValue()));

    for (Operation &op : function.front()) {
      kRoot.remove(&op);
      kRecomputed.remove(&op);
    }

    // Build the function anew at its end. The old ops are then dead.
    Inserter b = Inserter::atEnd(function);
    IRMapping moved;
    for (const Group &group : groups) {
      if (group.domain)
        outline(b, group, *group.domain, stored, moved);
      else
        b.cloneComputation(group.members.front()->getResult(0), moved);
    }
    for (WriteOp write : writes) {
      write.getValueMutable().assign(
          b.cloneComputation(write.getValue(), moved));
      write->moveBefore(function.front().getTerminator());
    }
    eraseDeadOps(function);
  }
};
} // namespace
