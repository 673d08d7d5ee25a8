//===- PackBuffers.cpp - Places temporaries in the arena ------------------===//

#include "Borrowing.h"
#include "Packing.h"
#include "mlir/IR/Threading.h"
#include "quipc/Memory/Lifetimes.h"
#include "quipc/Passes.h"
#include "quipc/Support/Stages.h"

#include <map>

namespace quipc {
#define GEN_PASS_DEF_PACKBUFFERSPASS
#include "quipc/Passes.h.inc"
} // namespace quipc

using namespace mlir;
using namespace quipc;

namespace {
/// Temporaries that are packed together: a part of a program that none of them
/// outlives, or all that one phase of a micro-batch keeps for a later one.
struct Stretch {
  void add(qexec::BufferOp buffer, Lifetime lifetime) {
    if (buffers.empty())
      whole = lifetime;
    whole.last = std::max(whole.last, lifetime.last);
    buffers.push_back(buffer);
    Lifetime own = isKept ? Lifetime{0, 0}
                          : Lifetime{lifetime.first - whole.first,
                                     lifetime.last - whole.first};
    blocks.push_back({own.first, own.last, getAlignedBytes(buffer)});
  }

  static int64_t getAlignedBytes(qexec::BufferOp buffer) {
    return static_cast<int64_t>(
        llvm::alignTo(buffer.getBytes(), qexec::kBufferAlignment));
  }

  bool isKept = false;
  Lifetime whole = {0, -1};
  std::vector<qexec::BufferOp> buffers;
  /// Commands count from the stretch's first, so that equal stretches have
  /// equal blocks.
  std::vector<packing::Block> blocks;
};

struct Program {
  Program(func::FuncOp function, qexec::Space space) {
    SmallVector<quip::PartAttr> parts = getParts(function);
    auto findPart = [&](int64_t command) {
      return llvm::partition_point(parts, [&](quip::PartAttr part) {
        return part.getFirstCommand() <= command;
      });
    };
    std::map<std::pair<quip::PartAttr *, quip::PartAttr *>, size_t> kept;
    std::optional<size_t> present;
    std::vector<packing::Block> all;
    for (auto [buffer, lifetime] : computeLifetimes(function)) {
      if (!isUnplaced(buffer, space))
        continue;
      std::pair span(findPart(lifetime.first), findPart(lifetime.last));
      bool isKept = span.first != span.second;
      if (!isKept &&
          (!present || lifetime.first > stretches[*present].whole.last))
        present = stretches.size();
      size_t number =
          isKept ? kept.try_emplace(span, stretches.size()).first->second
                 : *present;
      if (number == stretches.size())
        stretches.emplace_back().isKept = isKept;
      stretches[number].add(buffer, lifetime);
      all.push_back(
          {lifetime.first, lifetime.last, Stretch::getAlignedBytes(buffer)});
    }
    isPipelined = !kept.empty();
    peak = packing::findPeak(all);
  }

  /// In order of their first commands. They overlap only in a pipeline.
  std::vector<Stretch> stretches;
  bool isPipelined;
  int64_t peak;
};

/// Packs equal stretches once.
class Packer {
public:
  Packer(MLIRContext *context, int64_t goal) : context(context), goal(goal) {}

  void add(const Program &program) {
    for (const Stretch &stretch : program.stretches)
      placements.try_emplace({program.isPipelined, stretch.blocks});
  }

  void packStretches() {
    parallelForEach(context, placements, [&](auto &entry) {
      const auto &[isPipelined, blocks] = entry.first;
      entry.second =
          packing::pack(blocks, isPipelined ? packing::findPeak(blocks) : goal);
    });
  }

  /// Gives each stretch's offset, and the height of them all.
  packing::Placement stack(const Program &program) const {
    std::vector<packing::Block> wholes;
    wholes.reserve(program.stretches.size());
    for (const Stretch &stretch : program.stretches)
      wholes.push_back(
          {stretch.whole.first, stretch.whole.last,
           placements.at({program.isPipelined, stretch.blocks}).height});
    return packing::pack(wholes, packing::findPeak(wholes));
  }

  void spreadOut(int64_t height) {
    parallelForEach(context, placements, [&](auto &entry) {
      auto &[key, placement] = entry;
      packing::spreadOut(key.second, placement.offsets,
                         key.first ? placement.height : height);
    });
  }

  void place(Program &program, ArrayRef<int64_t> bases) const {
    for (auto [stretch, base] : llvm::zip_equal(program.stretches, bases)) {
      for (auto [buffer, offset] : llvm::zip_equal(
               stretch.buffers,
               placements.at({program.isPipelined, stretch.blocks}).offsets)) {
        buffer.setSegment(qexec::getArenaOf(buffer.getSpace()));
        buffer.setOffset((program.isPipelined ? base : 0) + offset);
      }
    }
  }

private:
  MLIRContext *context;
  int64_t goal;
  std::map<std::pair<bool, std::vector<packing::Block>>, packing::Placement>
      placements;
};

struct PackBuffersPass : quipc::impl::PackBuffersPassBase<PackBuffersPass> {
  using Base::Base;

  void runOnOperation() override {
    ModuleOp module = getOperation();
    if (int64_t borrowed = borrow())
      quip::kBorrowedBytes.set(module, borrowed);
    auto [peak, height] = pack(qexec::Space::Device);
    quip::kPeakLiveBytes.set(module, peak);
    quip::kArenaBytes.set(module, height);
    if (int64_t onHost = pack(qexec::Space::Host).second)
      quip::kHostArenaBytes.set(module, onHost);
  }

  /// Gives the most bytes that a program borrows.
  int64_t borrow() {
    auto functions = llvm::to_vector(getOperation().getOps<func::FuncOp>());
    if (borrowAbove != 0 &&
        llvm::none_of(functions, [&](func::FuncOp function) {
          return Program(function, qexec::Space::Device).peak > borrowAbove;
        }))
      return 0;
    SmallVector<quip::StateOp> gradients = llvm::filter_to_vector(
        getOperation().getOps<quip::StateOp>(), [](quip::StateOp state) {
          return state.getRole() == quip::Role::Gradient;
        });
    SmallVector<int64_t> borrowed(functions.size());
    parallelFor(&getContext(), 0, functions.size(), [&](size_t number) {
      borrowed[number] = borrowGradients(functions[number], gradients);
    });
    return borrowed.empty() ? 0 : *llvm::max_element(borrowed);
  }

  /// Gives the most bytes that are live at once, and the arena's size.
  std::pair<int64_t, int64_t> pack(qexec::Space space) {
    std::vector<Program> programs;
    int64_t peak = 0;
    for (func::FuncOp function : getOperation().getOps<func::FuncOp>())
      if (llvm::any_of(function.getOps<qexec::BufferOp>(),
                       [&](auto buffer) { return isUnplaced(buffer, space); }))
        peak = std::max(peak, programs.emplace_back(function, space).peak);

    Packer packer(&getContext(), peak);
    for (const Program &program : programs)
      packer.add(program);
    packer.packStretches();
    std::vector<packing::Placement> layouts;
    int64_t height = peak;
    for (const Program &program : programs)
      height =
          std::max(height, layouts.emplace_back(packer.stack(program)).height);
    packer.spreadOut(height);
    for (auto [program, layout] : llvm::zip_equal(programs, layouts))
      packer.place(program, layout.offsets);
    return {peak, height};
  }
};
} // namespace
