//===- OrderHazards.cpp - Edges from conflicts in memory ------------------===//
//
// Data flow and the reuse of memory are the same thing here: a command waits
// for the last writer of each byte that it touches, and for the readers of each
// byte that it writes.
//
//===----------------------------------------------------------------------===//

#include "RangeSet.h"
#include "dialects/Exec/ExecOps.h"
#include "quipc/Passes.h"

#include <map>
#include <set>

namespace quipc {
#define GEN_PASS_DEF_ORDERHAZARDSPASS
#include "quipc/Passes.h.inc"
} // namespace quipc

using namespace mlir;
using namespace quipc;

namespace {
/// Who last touched each range of bytes.
class History {
public:
  using Commands = std::set<unsigned, std::greater<>>;

  void record(qexec::Access access, unsigned command, Commands &conflicts) {
    int64_t segment = *access.buffer.getSegment(),
            offset = *access.buffer.getOffset();
    auto begin = splitAt({segment, offset}),
         end = splitAt({segment, offset + access.buffer.getBytes()});
    for (auto &[place, range] : llvm::make_range(begin, end)) {
      if (range.writer)
        conflicts.insert(*range.writer);
      if (access.writes)
        conflicts.insert(range.readers.begin(), range.readers.end());
      else
        range.readers.push_back(command);
    }
    if (access.writes) {
      ranges.erase(std::next(begin), end);
      begin->second = {command, {}};
    }
  }

private:
  /// A segment and an offset.
  using Place = std::pair<int64_t, int64_t>;
  struct Range {
    std::optional<unsigned> writer;
    SmallVector<unsigned> readers;
  };

  std::map<Place, Range>::iterator splitAt(Place place) {
    return ranges
        .try_emplace(place, std::prev(ranges.upper_bound(place))->second)
        .first;
  }

  /// Each range lasts until the next begins.
  std::map<Place, Range> ranges = {{{-1, 0}, {}}};
};

struct OrderHazardsPass : quipc::impl::OrderHazardsPassBase<OrderHazardsPass> {
  void runOnOperation() override {
    History history;
    SmallVector<Value> tokens;
    std::optional<unsigned> lastLink;
    // By the space that they write.
    std::map<qexec::Space, unsigned> lastCopies;
    // A command follows nearly all that came before it, so these stay small.
    std::vector<RangeSet<int32_t>> ancestors;
    for (qexec::CommandOpInterface command :
         getOperation().getOps<qexec::CommandOpInterface>()) {
      unsigned number = tokens.size();
      History::Commands conflicts;
      for (qexec::Access access : qexec::getAccesses(command)) {
        if (!access.buffer.getOffset()) {
          access.buffer.emitOpError("should have been packed");
          return signalPassFailure();
        }
        history.record(access, number, conflicts);
      }
      conflicts.erase(number);
      // CUDA may run a graph's branches in any order, so waits form one chain.
      if (qexec::isLink(command)) {
        if (lastLink)
          conflicts.insert(*lastLink);
        lastLink = number;
      }
      // A copy that is needed late must not take the link from an urgent one.
      if (auto copy = dyn_cast<qexec::HostCopyOp>(*command)) {
        auto [last, isFirst] = lastCopies.try_emplace(
            qexec::getBufferOf(copy.getDestination()).getSpace(), number);
        if (!isFirst)
          conflicts.insert(std::exchange(last->second, number));
      }

      // Latest first, so that an edge which another implies is seen to be
      // implied.
      RangeSet<int32_t> &reached = ancestors.emplace_back();
      SmallVector<Value> after;
      for (unsigned earlier : conflicts) {
        if (reached.contains(earlier))
          continue;
        reached.insert(ancestors[earlier]);
        after.push_back(tokens[earlier]);
      }
      reached.insert(number, number + 1);
      command.getAfterMutable().assign(after);
      tokens.push_back(command->getResult(0));
    }
  }
};
} // namespace
