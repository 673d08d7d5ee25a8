//===- VerifyRaces.cpp - Proves a graph free of races ---------------------===//
//
// Compares all pairs of accesses that overlap, and so shares no reasoning with
// the passes that place buffers and add edges.
//
//===----------------------------------------------------------------------===//

#include "Lifetimes.h"
#include "quipc/Passes.h"
#include "quipc/Support/Annotations.h"
#include "llvm/ADT/BitVector.h"

namespace quipc {
#define GEN_PASS_DEF_VERIFYRACESPASS
#include "quipc/Passes.h.inc"
} // namespace quipc

using namespace mlir;
using namespace quipc;

namespace {
struct Touch {
  int64_t segment, begin, end;
  unsigned command;
  qexec::Access access;
  Lifetime lifetime;
};

struct VerifyRacesPass : quipc::impl::VerifyRacesPassBase<VerifyRacesPass> {
  void runOnOperation() override {
    if (failed(verify()))
      signalPassFailure();
    markAllAnalysesPreserved();
  }

  LogicalResult verify() {
    auto lifetimes = computeLifetimes(getOperation());
    SmallVector<Operation *> commands;
    DenseMap<Value, unsigned> numbers;
    std::vector<llvm::BitVector> waitsFor;
    std::vector<Touch> touches;
    for (qexec::CommandOpInterface command :
         getOperation().getOps<qexec::CommandOpInterface>()) {
      unsigned number = numbers[command->getResult(0)] = commands.size();
      commands.push_back(command);
      waitsFor.emplace_back(number);
      for (Value token : command.getAfter()) {
        waitsFor.back() |= waitsFor[numbers.at(token)];
        waitsFor.back().set(numbers.at(token));
      }
      for (qexec::Access access : qexec::getAccesses(command)) {
        std::optional<int64_t> segment = access.buffer.getSegment(),
                               offset = access.buffer.getOffset();
        if (!segment || !offset)
          return access.buffer.emitOpError("should have been packed");
        touches.push_back({*segment, *offset,
                           *offset + access.buffer.getBytes(), number, access,
                           lifetimes[access.buffer]});
      }
    }

    llvm::sort(touches, [](const Touch &lhs, const Touch &rhs) {
      return std::tie(lhs.segment, lhs.begin, lhs.command) <
             std::tie(rhs.segment, rhs.begin, rhs.command);
    });
    for (auto [index, one] : llvm::enumerate(touches)) {
      for (Touch &other : llvm::drop_begin(touches, index + 1)) {
        if (other.segment != one.segment || other.begin >= one.end)
          break;
        if (one.segment == kArenaSegment &&
            one.access.buffer != other.access.buffer &&
            one.lifetime.meets(other.lifetime))
          return report(other.access.buffer, one.access.buffer,
                        "shares memory with a buffer that is still in use");
        auto [early, late] = std::minmax(one.command, other.command);
        if ((one.access.writes || other.access.writes) && early != late &&
            !waitsFor[late].test(early))
          return report(commands[late], commands[early],
                        "races with an earlier command");
      }
    }
    return success();
  }

  static LogicalResult report(Operation *op, Operation *other,
                              StringRef message) {
    InFlightDiagnostic diagnostic = op->emitOpError(message);
    diagnostic.attachNote(other->getLoc()) << "this is the other one";
    return diagnostic;
  }
};
} // namespace
