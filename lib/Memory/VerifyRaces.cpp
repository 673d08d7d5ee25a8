//===- VerifyRaces.cpp - Proves a graph free of races ---------------------===//
//
// The passes that place buffers and add edges go through time. This one goes
// through addresses and searches the graph for paths, and uses none of their
// data structures.
//
//===----------------------------------------------------------------------===//

#include "Borrowing.h"
#include "dialects/Exec/ExecOps.h"
#include "quipc/Passes.h"
#include "llvm/ADT/MapVector.h"

#include <map>
#include <set>

namespace quipc {
#define GEN_PASS_DEF_VERIFYRACESPASS
#include "quipc/Passes.h.inc"
} // namespace quipc

using namespace mlir;
using namespace quipc;

namespace {
/// Says whether one command waits for another. Distant commands are nearly
/// always joined through the graph's longest path, the spine, which takes one
/// comparison to see. The others are searched for.
class Paths {
public:
  explicit Paths(std::vector<SmallVector<int>> edges)
      : after(std::move(edges)), count(after.size()), lastAbove(count, -1),
        firstBelow(count, count), visits(count) {
    std::vector<int> depths(count), deepest(count, -1);
    for (int command : llvm::seq(count)) {
      for (int earlier : after[command]) {
        if (depths[earlier] >= depths[command]) {
          depths[command] = depths[earlier] + 1;
          deepest[command] = earlier;
        }
      }
    }
    for (int command = count ? llvm::max_element(depths) - depths.begin() : -1;
         command >= 0; command = deepest[command])
      lastAbove[command] = firstBelow[command] = command;

    for (int command : llvm::seq(count))
      for (int earlier : after[command])
        lastAbove[command] = std::max(lastAbove[command], lastAbove[earlier]);
    for (int command : llvm::reverse(llvm::seq(count)))
      for (int earlier : after[command])
        firstBelow[earlier] =
            std::min(firstBelow[earlier], firstBelow[command]);
  }

  /// A command counts as leading to itself.
  bool leads(int early, int late) {
    if (early == late || firstBelow[early] <= lastAbove[late])
      return true;
    ++search;
    SmallVector<int> pending = {late};
    // Breadth first: most paths are short.
    for (size_t next = 0; next < pending.size(); ++next) {
      for (int command : after[pending[next]]) {
        if (command == early)
          return true;
        if (command > early && lastAbove[command] >= lastAbove[early] &&
            firstBelow[command] >= firstBelow[early] &&
            std::exchange(visits[command], search) != search)
          pending.push_back(command);
      }
    }
    return false;
  }

private:
  std::vector<SmallVector<int>> after;
  int count;
  /// The last command of the spine that each waits for, and the first that
  /// waits for it.
  std::vector<int> lastAbove, firstBelow;
  /// The last search that saw each command.
  std::vector<uint64_t> visits;
  uint64_t search = 0;
};

struct Touch {
  int command;
  bool writes;
};

/// Where a buffer's bytes begin or end.
struct Boundary {
  int64_t segment, offset;
  bool begins;
  qexec::BufferOp buffer;
  /// In program order.
  ArrayRef<Touch> touches;
};

/// Holds the touches of one address, and the proof that all of them that
/// conflict are ordered. Waiting is transitive, so a new touch needs checking
/// only as far as the next write on either side, and a touch that leaves takes
/// nothing from the proof.
class Sweep {
public:
  Sweep(ArrayRef<Operation *> commands, Paths paths)
      : commands(commands), paths(std::move(paths)) {}

  LogicalResult enter(const Boundary &boundary) {
    if (!isTemporary(boundary))
      ownersFirstUses.insert(boundary.touches.front().command);
    else if (failed(addTenant(boundary)))
      return failure();
    if (!tenants.empty() && !ownersFirstUses.empty())
      if (const Boundary *last = tenants.rbegin()->second;
          last->touches.back().command >= *ownersFirstUses.begin())
        return report(last->buffer, commands[*ownersFirstUses.begin()],
                      "borrows memory from a state that is already in use");
    for (Touch touch : boundary.touches)
      if (failed(add(touch)))
        return failure();
    return success();
  }

  void leave(const Boundary &boundary) {
    if (isTemporary(boundary))
      tenants.erase(boundary.touches.front().command);
    else
      ownersFirstUses.erase(
          ownersFirstUses.find(boundary.touches.front().command));
    for (Touch touch : boundary.touches) {
      std::multiset<int> &kind = touch.writes ? writes : reads;
      kind.erase(kind.find(touch.command));
    }
  }

private:
  static bool isTemporary(const Boundary &boundary) {
    qexec::BufferOp buffer = boundary.buffer;
    return boundary.segment == qexec::getArenaOf(buffer.getSpace()) ||
           buffer.getBorrows();
  }

  /// The tenants' lifetimes are apart, so only the last that starts in time can
  /// meet the new one.
  LogicalResult addTenant(const Boundary &boundary) {
    int first = boundary.touches.front().command;
    auto next = tenants.upper_bound(boundary.touches.back().command);
    if (next != tenants.begin())
      if (const Boundary *other = std::prev(next)->second;
          other->touches.back().command >= first)
        return report(boundary.buffer, other->buffer,
                      "shares memory with a buffer that is still in use");
    tenants.emplace(first, &boundary);
    return success();
  }

  LogicalResult add(Touch touch) {
    auto next = writes.upper_bound(touch.command);
    SmallVector<int> others;
    if (next != writes.begin())
      others.push_back(*std::prev(next));
    if (touch.writes)
      others.append(
          others.empty() ? reads.begin() : reads.lower_bound(others.front()),
          next == writes.end() ? reads.end() : reads.upper_bound(*next));
    if (next != writes.end())
      others.push_back(*next);
    for (int other : others) {
      auto [early, late] = std::minmax(other, touch.command);
      if (!paths.leads(early, late))
        return report(commands[late], commands[early],
                      "races with an earlier command");
    }
    (touch.writes ? writes : reads).insert(touch.command);
    return success();
  }

  static LogicalResult report(Operation *op, Operation *other,
                              StringRef message) {
    InFlightDiagnostic diagnostic = op->emitOpError(message);
    diagnostic.attachNote(other->getLoc()) << "this is the other one";
    return diagnostic;
  }

  ArrayRef<Operation *> commands;
  Paths paths;
  std::multiset<int> reads, writes, ownersFirstUses;
  /// The temporaries at this address, by their first command.
  std::map<int, const Boundary *> tenants;
};

struct VerifyRacesPass : quipc::impl::VerifyRacesPassBase<VerifyRacesPass> {
  void runOnOperation() override {
    if (failed(verify()))
      signalPassFailure();
    markAllAnalysesPreserved();
  }

  static LogicalResult verifyChain(ArrayRef<Operation *> commands,
                                   Paths &paths) {
    std::optional<int> last;
    for (int number : llvm::seq<int>(commands.size())) {
      if (!qexec::isLink(commands[number]))
        continue;
      if (last && !paths.leads(*last, number))
        return commands[number]->emitOpError(
            "does not wait for the link before it");
      last = number;
    }
    return success();
  }

  LogicalResult verify() {
    SmallVector<Operation *> commands;
    DenseMap<Value, int> numbers;
    std::vector<SmallVector<int>> after;
    llvm::MapVector<qexec::BufferOp, SmallVector<Touch, 4>> touches;
    for (qexec::CommandOpInterface command :
         getOperation().getOps<qexec::CommandOpInterface>()) {
      int number = numbers[command->getResult(0)] = commands.size();
      commands.push_back(command);
      after.emplace_back();
      for (Value token : command.getAfter()) {
        if (!numbers.contains(token))
          return command.emitOpError("waits for something that is no command");
        after.back().push_back(numbers.at(token));
      }
      for (qexec::Access access : qexec::getAccesses(command))
        touches[access.buffer].push_back({number, access.writes});
    }

    std::vector<Boundary> boundaries;
    for (auto &[buffer, list] : touches) {
      if (!buffer.getOffset())
        return buffer.emitOpError("should have been packed");
      int64_t segment = *buffer.getSegment(), offset = *buffer.getOffset();
      boundaries.push_back({segment, offset, true, buffer, list});
      boundaries.push_back(
          {segment, offset + buffer.getBytes(), false, buffer, list});
    }
    llvm::sort(boundaries, [](const Boundary &lhs, const Boundary &rhs) {
      return std::tie(lhs.segment, lhs.offset, lhs.begins,
                      lhs.touches.front().command) <
             std::tie(rhs.segment, rhs.offset, rhs.begins,
                      rhs.touches.front().command);
    });

    Paths paths(std::move(after));
    if (failed(verifyChain(commands, paths)))
      return failure();
    Sweep sweep(commands, std::move(paths));
    for (const Boundary &boundary : boundaries) {
      if (!boundary.begins)
        sweep.leave(boundary);
      else if (failed(sweep.enter(boundary)))
        return failure();
    }
    return success();
  }
};
} // namespace
