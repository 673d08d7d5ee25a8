//===- PackBuffers.cpp - Places temporaries in the arena ------------------===//

#include "Packing.h"
#include "quipc/Memory/Lifetimes.h"
#include "quipc/Passes.h"
#include "quipc/Support/Annotations.h"

#include <map>

namespace quipc {
#define GEN_PASS_DEF_PACKBUFFERSPASS
#include "quipc/Passes.h.inc"
} // namespace quipc

using namespace mlir;
using namespace quipc;

namespace {
/// A part of a program that no temporary outlives, such as a micro-batch.
struct Stretch {
  std::vector<qexec::BufferOp> buffers;
  /// Commands count from the stretch's first, so that equal stretches have
  /// equal blocks.
  std::vector<packing::Block> blocks;
};
} // namespace

static std::vector<Stretch> findStretches(ModuleOp module) {
  std::vector<Stretch> stretches;
  for (func::FuncOp program : module.getOps<func::FuncOp>()) {
    int64_t start = 0, end = -1;
    for (auto [buffer, lifetime] : computeLifetimes(program)) {
      if (buffer.getSegment())
        continue;
      if (lifetime.first > end) {
        stretches.emplace_back();
        start = lifetime.first;
      }
      end = std::max(end, lifetime.last);
      stretches.back().buffers.push_back(buffer);
      stretches.back().blocks.push_back(
          {lifetime.first - start, lifetime.last - start,
           static_cast<int64_t>(
               llvm::alignTo(buffer.getBytes(), kBufferAlignment))});
    }
  }
  return stretches;
}

namespace {
struct PackBuffersPass : quipc::impl::PackBuffersPassBase<PackBuffersPass> {
  void runOnOperation() override {
    std::vector<Stretch> stretches = findStretches(getOperation());
    std::map<std::vector<packing::Block>, packing::Placement> placements;
    int64_t peak = 0;
    for (const Stretch &stretch : stretches)
      if (placements.try_emplace(stretch.blocks).second)
        peak = std::max(peak, packing::findPeak(stretch.blocks));

    int64_t height = peak;
    for (auto &[blocks, placement] : placements) {
      placement = packing::pack(blocks, peak);
      height = std::max(height, placement.height);
    }
    for (auto &[blocks, placement] : placements)
      packing::spreadOut(blocks, placement.offsets, height);

    for (Stretch &stretch : stretches) {
      for (auto [buffer, offset] : llvm::zip_equal(
               stretch.buffers, placements.at(stretch.blocks).offsets)) {
        buffer.setSegment(kArenaSegment);
        buffer.setOffset(offset);
      }
    }
    Builder builder(&getContext());
    getOperation()->setAttr(kPeakLiveBytesAttr,
                            builder.getI64IntegerAttr(peak));
    getOperation()->setAttr(kArenaBytesAttr, builder.getI64IntegerAttr(height));
  }
};
} // namespace
