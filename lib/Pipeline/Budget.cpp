//===- Budget.cpp - Fits a step into a memory budget ----------------------===//
//
// Only a packed plan says for certain what a step needs. So this plans trial
// copies of the module, with ever smaller chunks of logits and ever more
// recomputation.
//
//===----------------------------------------------------------------------===//

#include "Phases.h"
#include "Plan.h"
#include "quipc/Support/Annotations.h"
#include "quipc/Support/Location.h"

using namespace mlir;
using namespace quipc;

/// A chunk of logits may take these fractions of the arena.
static constexpr std::array<int64_t, 3> kChunkFractions = {8, 32, 128};
static constexpr int kTriesPerChunkSize = 4;
/// As a last resort a chunk takes this fraction of the unconstrained arena.
static constexpr int64_t kSmallestChunkFraction = 512;

static std::string describeBytes(int64_t bytes) {
  unsigned unit = bytes >= 1 << 30 ? 3 : bytes >= 1 << 20 ? 2 : 1;
  return llvm::formatv("{0:F2} {1}iB",
                       static_cast<double>(bytes) / (1 << 10 * unit),
                       " KMG"[unit]);
}

/// Leaves a little room for the programs that are added later, such as
/// evaluation.
static int64_t roundUpBudget(int64_t bytes) {
  return static_cast<int64_t>(llvm::alignTo(bytes + bytes / 1000 + 4096, 4096));
}

/// Gives its module path.
static StringRef findLargestTemporary(ModuleOp planned) {
  qexec::BufferOp largest;
  planned.walk([&](qexec::BufferOp buffer) {
    if (buffer.getSegment() == kArenaSegment &&
        (!largest || buffer.getBytes() > largest.getBytes()))
      largest = buffer;
  });
  return largest ? getModulePath(largest.getLoc()) : "";
}

static LogicalResult refuse(ModuleOp planned, const CompileOptions &options) {
  MemoryUse use = measureMemory(planned, options.target);
  int64_t least = roundUpBudget(use.getTotal());
  InFlightDiagnostic error = emitError(UnknownLoc::get(planned.getContext()));
  error << "the step does not fit in "
        << describeBytes(options.memoryBudgets[0])
        << ": the least that would do is " << least << " bytes ("
        << describeBytes(least)
        << "). With all the recomputation that helps, the room goes to";
  std::array<std::pair<int64_t, StringRef>, 7> parts = {
      {{use.frozen, "frozen tensors"},
       {use.parameters, "trainable weights"},
       {use.gradients, "gradients"},
       {use.optimizer, "optimizer state"},
       {use.derived, "tensors derived from frozen ones"},
       {use.inputs, "inputs"},
       {use.arena, "activations, which shrink with more micro-batches"}}};
  llvm::sort(parts, std::greater());
  for (auto [bytes, what] : parts)
    if (bytes * 200 >= least)
      error << "\n  " << describeBytes(bytes) << ": " << what;
  if (StringRef path = findLargestTemporary(planned); !path.empty())
    error << "\nThe largest activation is in " << path;
  return error;
}

namespace {
class BudgetSearch {
public:
  BudgetSearch(ModuleOp prepared, const CompileOptions &options)
      : prepared(prepared), options(options) {}

  FailureOr<FittedModule> run() {
    if (!plan({}))
      return failure();
    if (getExcess() <= 0)
      return FittedModule{{}, std::move(planned)};

    // These do not depend on the budget, so a budget of what they need is
    // always met.
    int64_t smallestChunk = use.arena / kSmallestChunkFraction;
    MemoryLimits lastResort = {smallestChunk, 0};
    int64_t room = use.arena - getExcess();
    for (int64_t fraction :
         ArrayRef(kChunkFractions)
             .take_front(room > 0 ? kChunkFractions.size() : 0)) {
      MemoryLimits limits = {std::max(room / fraction, smallestChunk), room};
      for (int tries = 0; tries < kTriesPerChunkSize; ++tries) {
        int64_t arenaBefore = use.arena;
        if (!plan(limits))
          return failure();
        if (getExcess() <= 0)
          return FittedModule{limits, std::move(planned)};
        if (tries > 1 && use.arena >= arenaBefore)
          break;
        // Holes and workspaces are not known to recomputation: aim lower by the
        // miss.
        limits.liveBytes = std::max<int64_t>(
            *limits.liveBytes - (getExcess() << tries) - room / 200, 0);
      }
    }

    if (!plan(lastResort))
      return failure();
    if (getExcess() > 0)
      return refuse(*planned, options);
    return FittedModule{lastResort, std::move(planned)};
  }

private:
  int64_t getExcess() const {
    return use.getTotal() - options.memoryBudgets[0];
  }

  bool plan(MemoryLimits limits) {
    if (!optimized || limits.chunkBytes != optimizedFor) {
      optimized = prepared.clone();
      optimizedFor = limits.chunkBytes;
      if (failed(runPhases(*optimized, options, limits, Phase::Differentiate,
                           Phase::Optimize)))
        return false;
    }
    planned = optimized->clone();
    if (failed(runPhases(*planned, options, limits, Phase::Fuse, Phase::Pack)))
      return false;
    use = measureMemory(*planned, options.target);
    return true;
  }

  ModuleOp prepared;
  const CompileOptions &options;
  OwningOpRef<ModuleOp> optimized, planned;
  std::optional<int64_t> optimizedFor;
  MemoryUse use;
};
} // namespace

FailureOr<FittedModule> quipc::fitBudget(ModuleOp module,
                                         const CompileOptions &options) {
  return BudgetSearch(module, options).run();
}
