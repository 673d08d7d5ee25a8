//===- ParkBuffers.cpp - Copies to the host and back ----------------------===//
//
// The copies are commands like any other. They start as soon as the memory that
// they touch allows, so their places only say how long buffers live.
//
//===----------------------------------------------------------------------===//

#include "Parking.h"
#include "mlir/IR/Threading.h"
#include "quipc/Analysis/CostModel.h"
#include "quipc/Memory/Lifetimes.h"
#include "quipc/Passes.h"
#include "quipc/Support/Stages.h"

namespace quipc {
#define GEN_PASS_DEF_PARKBUFFERSPASS
#include "quipc/Passes.h.inc"
} // namespace quipc

using namespace mlir;
using namespace quipc;
using namespace quipc::qexec;

namespace {
class Parker {
public:
  Parker(func::FuncOp program, const DenseSet<int64_t> &stagedSegments)
      : program(program), b(program.getLoc(), program.getContext()) {
    CostModel costs(program);
    DenseMap<BufferOp, size_t> numbers;
    for (Operation *command : program.getOps<CommandOpInterface>()) {
      int64_t now = std::ssize(commands);
      commands.push_back(command);
      problem.times.push_back(costs.estimateWithoutHost(command));
      for (auto [buffer, writes] : getAccesses(command)) {
        bool isStaged = buffer.getSegment() &&
                        stagedSegments.contains(*buffer.getSegment());
        if (!isStaged && !isUnplaced(buffer, Space::Device))
          continue;
        auto [entry, isNew] = numbers.try_emplace(buffer, homes.size());
        if (isNew) {
          homes.push_back({buffer, buffer, isStaged ? buffer : BufferOp()});
          problem.buffers.push_back({buffer.getBytes(),
                                     costs.copyOverHostLink(buffer.getBytes()),
                                     isStaged,
                                     {}});
        }
        auto &uses = problem.buffers[entry->second].uses;
        if (uses.empty() || uses.back().command != now)
          uses.push_back({now, false});
        uses.back().writes |= writes;
      }
    }
    for (quip::PartAttr part : getParts(program))
      problem.borders.push_back(part.getFirstCommand());
  }

  void run(int64_t limit, int64_t hostBytes) {
    std::vector<parking::Copy> copies =
        parking::plan(problem, limit, hostBytes);
    if (copies.empty())
      return;
    const parking::Copy *next = copies.data(), *end = next + copies.size();
    for (auto [number, command] : llvm::enumerate(commands)) {
      b.setInsertionPoint(command);
      for (; next != end && std::cmp_equal(next->place, number); ++next)
        insert(*next);
      redirect(command);
    }
    for (ViewOp view : llvm::make_early_inc_range(program.getOps<ViewOp>()))
      if (view->use_empty())
        view.erase();
    renumberParts(copies);
  }

private:
  /// Where a buffer's contents are.
  struct Home {
    BufferOp original, onDevice, onHost;
  };

  BufferOp createBuffer(int64_t bytes, Space space) {
    auto buffer = BufferOp::create(b, b.getType<BufferType>(), bytes,
                                   IntegerAttr(), IntegerAttr());
    buffer.setSpace(space);
    return buffer;
  }

  void insert(const parking::Copy &copy) {
    Home &home = homes[copy.buffer];
    int64_t bytes = home.original.getBytes();
    b.setLoc(home.original.getLoc());
    if (copy.use == 0)
      home.onHost->moveBefore(&program.front(), program.front().begin());
    if (!copy.leaves)
      present[home.original] = home.onDevice =
          createBuffer(bytes, Space::Device);
    else if (!home.onHost)
      home.onHost = createBuffer(bytes, Space::Host);
    auto type = MemRefType::get({bytes}, b.getI8Type());
    Value here = ViewOp::create(b, type, home.onDevice),
          there = ViewOp::create(b, type, home.onHost);
    HostCopyOp::create(b, b.getType<TokenType>(), copy.leaves ? here : there,
                       copy.leaves ? there : here, ValueRange(),
                       std::llround(copy.stall));
  }

  /// Has `command` use the buffers that have returned.
  void redirect(Operation *command) {
    DenseMap<Value, Value> views;
    command->walk([&](Operation *op) {
      for (OpOperand &operand : op->getOpOperands()) {
        auto view = operand.get().getDefiningOp<ViewOp>();
        BufferOp buffer = view ? present.lookup(getBufferOf(view)) : BufferOp();
        if (!buffer)
          continue;
        Value &moved = views[view];
        if (!moved)
          moved = ViewOp::create(b, view.getLoc(), view.getType(), buffer);
        operand.set(moved);
      }
    });
  }

  /// At a border, a copy belongs to the part that uses its buffer.
  void renumberParts(ArrayRef<parking::Copy> copies) {
    SmallVector<quip::PartAttr> parts = quip::kParts.get(program);
    for (quip::PartAttr &part : parts) {
      int64_t first = part.getFirstCommand();
      first += llvm::count_if(copies, [&](const parking::Copy &copy) {
        return copy.place < first + copy.leaves;
      });
      part = quip::PartAttr::get(b.getContext(), first, part.getPhase(),
                                 part.getMicroBatch());
    }
    if (!parts.empty())
      quip::kParts.set(program, parts);
  }

  func::FuncOp program;
  ImplicitLocOpBuilder b;
  parking::Problem problem;
  SmallVector<Operation *> commands;
  std::vector<Home> homes;
  /// By the original buffer, its latest copy on the device.
  DenseMap<BufferOp, BufferOp> present;
};

struct ParkBuffersPass : quipc::impl::ParkBuffersPassBase<ParkBuffersPass> {
  using Base::Base;

  void runOnOperation() override {
    ModuleOp module = getOperation();
    DenseSet<int64_t> stagedSegments;
    for (quip::StateOp state : module.getOps<quip::StateOp>())
      if (state.getStaged() && state.getSegment())
        stagedSegments.insert(*state.getSegment());
    int64_t room = quip::kParks.has(module) ? hostBytes.getValue() : 0;
    if (room == 0 && stagedSegments.empty())
      return markAllAnalysesPreserved();
    parallelForEach(&getContext(),
                    llvm::to_vector(module.getOps<func::FuncOp>()),
                    [&](func::FuncOp program) {
                      Parker(program, stagedSegments).run(liveBytes, room);
                    });
  }
};
} // namespace
