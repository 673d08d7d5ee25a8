//===- StateLayouts.cpp - What a budget may change in the state -----------===//

#include "StateLayouts.h"
#include "quipc/Memory/HostCandidates.h"
#include "quipc/Support/Names.h"
#include "quipc/Target/Overhead.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace quipc;

static constexpr int64_t kAll = std::numeric_limits<int64_t>::max();

static int64_t addUp(ArrayRef<quip::StateOp> states) {
  return llvm::sum_of(llvm::map_range(states, [](quip::StateOp state) {
    return quip::bytesOf(state.getType());
  }));
}

Movable quipc::measureMovable(ModuleOp device, const CompileOptions &options) {
  Movable movable;
  SmallVector<quip::StateOp> copies = llvm::filter_to_vector(
      device.getOps<quip::StateOp>(), [](quip::StateOp state) {
        return state.getRole() == quip::Role::WorkingCopy;
      });
  // Each becomes two kernels in each of two programs. An adapter's copy is
  // smaller than their nodes.
  if (options.backend == Backend::Cpu || !options.countsOverhead ||
      addUp(copies) >
          2 * target::getGraphBytes(kStepProgram, 4 * std::ssize(copies)))
    movable.copies = addUp(copies);
  if (options.hostBudget == 0)
    return movable;
  HostCandidates candidates = findHostCandidates(device);
  movable.idle = addUp(candidates.idle);
  if (options.hostsState) {
    movable.frozen = addUp(candidates.frozen);
    movable.optimizer = addUp(candidates.optimizer);
  }
  return movable;
}

std::string StateLayout::print() const {
  return llvm::formatv("{0}:{1}:{2}:{3}", keepsCopies ? 1 : 0, idleBytes,
                       frozenBytes, optimizerBytes);
}

std::optional<StateLayout> StateLayout::parse(StringRef text) {
  StateLayout layout;
  int64_t keeps = 0;
  for (int64_t *field : {&keeps, &layout.idleBytes, &layout.frozenBytes,
                         &layout.optimizerBytes}) {
    auto [number, rest] = text.split(':');
    if (number.getAsInteger(10, *field) || *field < 0)
      return std::nullopt;
    text = rest;
  }
  layout.keepsCopies = keeps != 0;
  return text.empty() ? std::optional(layout) : std::nullopt;
}

StateLayout StateLayout::tighten(Movable movable, int64_t bytes) const {
  StateLayout next = *this;
  auto take = [&](int64_t &quota, int64_t available) {
    int64_t taken =
        quota == kAll ? 0 : std::clamp<int64_t>(bytes, 0, available);
    // What has gone may be more than was asked for, so a sum would fall short.
    if (taken > 0)
      quota = quota > 0 || taken == available ? kAll : taken;
    bytes -= taken;
  };
  take(next.idleBytes, movable.idle);
  if (bytes > 0 && movable.copies > 0) {
    next.keepsCopies = false;
    bytes -= movable.copies;
  }
  // Frozen weights arrive beside the kernels, but the update waits for its
  // state.
  take(next.frozenBytes, movable.frozen);
  take(next.optimizerBytes, movable.optimizer);
  return next;
}

StateLayout StateLayout::exhaust(Movable movable) const {
  return tighten(movable, kAll);
}
