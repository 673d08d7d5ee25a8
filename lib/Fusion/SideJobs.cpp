//===- SideJobs.cpp - Makes an operand behind an earlier call -------------===//
//
// Decoding and transposing only move memory, which a large GEMM leaves nearly
// idle. The price is that the result waits in the arena for longer.
//
//===----------------------------------------------------------------------===//

#include "SideJobs.h"
#include "dialects/Quip/Fp8Ops.h"
#include "quipc/Codegen/Emitters.h"
#include "quipc/Memory/Lifetimes.h"

#include <numeric>

using namespace mlir;
using namespace quipc;
using namespace quipc::qexec;

/// More than lie between two large GEMMs of a layer.
static constexpr int kMostCommandsPassed = 48;

static bool isSideJob(Operation *command, SymbolTable &symbols) {
  auto call = dyn_cast<CallOp>(command);
  return call ? isa<quip::TransposeFp8Op, quip::DecodeFp8Op>(*call.getOp())
              : findDecode(command, symbols) != nullptr;
}

static BufferOp getResult(Operation *job) {
  SmallVector<Access> accesses = getAccesses(job);
  return llvm::find_if(accesses, std::mem_fn(&Access::writes))->buffer;
}

LiveBytes::LiveBytes(func::FuncOp function) {
  for (Operation *command : function.getOps<CommandOpInterface>())
    numbers.try_emplace(command, numbers.size());
  bytes.resize(numbers.size() + 1);
  for (auto [buffer, lifetime] : computeLifetimes(function)) {
    if (!isUnplaced(buffer, Space::Device))
      continue;
    bytes[lifetime.first] += buffer.getBytes();
    bytes[lifetime.last + 1] -= buffer.getBytes();
  }
  std::partial_sum(bytes.begin(), bytes.end(), bytes.begin());
}

int64_t LiveBytes::getPeak() const { return *llvm::max_element(bytes); }

bool LiveBytes::extend(Operation *job, Operation *from, int64_t mostBytes) {
  int64_t added = getResult(job).getBytes();
  MutableArrayRef<int64_t> range = MutableArrayRef(bytes)
                                       .take_front(numbers.at(job))
                                       .drop_front(numbers.at(from));
  if (*llvm::max_element(range) + added > mostBytes)
    return false;
  for (int64_t &live : range)
    live += added;
  return true;
}

bool quipc::canRunBefore(Operation *command, Operation *earlier,
                         SymbolTable &symbols) {
  auto writesOperand = [&](Access access) {
    return access.writes && llvm::any_of(getAccesses(command), [&](Access own) {
             return overlap(own.buffer, access.buffer);
           });
  };
  // A phase of a pipeline begins at a link.
  return isSideJob(command, symbols) &&
         isUnplaced(getResult(command), Space::Device) && !isLink(earlier) &&
         llvm::none_of(getAccesses(earlier), writesOperand);
}

/// It goes behind the calls, as an offer may leave the last launch to itself.
static bool join(Operation *job, CallOp call, LiveBytes &live,
                 int64_t mostBytes, const Providers &providers,
                 SymbolTable &symbols) {
  SmallVector<Operation *> steps = getSteps(call);
  Operation *last = steps.back();
  bool staysLast = isa<LaunchOp>(last) && !isSideJob(last, symbols);
  steps.insert(steps.end() - staysLast, job);
  if (!providers.canJoin(steps, symbols) || !live.extend(job, call, mostBytes))
    return false;

  // After each move, isBeforeInBlock would number the whole block again.
  DenseSet<Operation *> between(llvm::from_range,
                                llvm::make_pointer_range(llvm::make_range(
                                    call->getIterator(), job->getIterator())));
  for (Value view : job->getOperands())
    for (Operation *op :
         {getBufferOf(view).getOperation(), view.getDefiningOp()})
      if (between.erase(op))
        op->moveBefore(call);
  Region &epilogue = call.getEpilogue();
  Block &block = epilogue.empty() ? epilogue.emplaceBlock() : epilogue.front();
  job->moveBefore(&block, staysLast ? last->getIterator() : block.end());
  return true;
}

void quipc::joinSideJobs(func::FuncOp function, int64_t mostBytes,
                         const Providers &providers, SymbolTable &symbols) {
  LiveBytes live(function);
  SmallVector<Operation *> passed;
  for (Operation *command :
       llvm::to_vector(function.getOps<CommandOpInterface>())) {
    for (Operation *earlier :
         llvm::reverse(ArrayRef(passed).take_back(kMostCommandsPassed))) {
      if (!canRunBefore(command, earlier, symbols))
        break;
      if (auto call = dyn_cast<CallOp>(earlier);
          call && join(command, call, live, mostBytes, providers, symbols))
        break;
    }
    if (command->getParentOp() == function)
      passed.push_back(command);
  }
}
