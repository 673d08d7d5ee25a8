//===- Recomputation.h - Trades time for memory -----------------*- C++ -*-===//

#ifndef QUIPC_LIB_FUSION_RECOMPUTATION_H
#define QUIPC_LIB_FUSION_RECOMPUTATION_H

#include "llvm/ADT/SmallVector.h"

#include <vector>

namespace quipc {

/// A schedule as steps that run tasks, which make values. All are numbered from
/// 0.
struct RecomputationProblem {
  struct Value {
    /// 0 if its memory is not a temporary's.
    int64_t bytes;
    unsigned task;
  };
  struct Task {
    llvm::SmallVector<unsigned, 4> inputs, results;
    double time = 0;
    bool canRepeat = true;
    /// Whether a result may take the memory of an input of its size that dies.
    bool worksInPlace = false;
    /// Whether each step that needs it again repeats it for itself.
    bool isFleeting = false;
  };

  std::vector<Value> values;
  std::vector<Task> tasks;
  /// The tasks of a step run as one: a value that no other step reads takes no
  /// memory.
  std::vector<llvm::SmallVector<unsigned, 2>> steps;
  /// Before these steps a pipeline turns to other micro-batches. What lives
  /// across one is held `inFlight` times, beside all else.
  llvm::SmallVector<unsigned> pauses;
  int64_t inFlight = 1;
};

/// For each step, the tasks to run again just before it, so that at most
/// `limit` bytes are live. If that cannot be reached, gives the lowest peak
/// that was found. With `fusesChains`, a forgotten link of a chain is computed
/// for each reader, in the hope that it never reaches memory.
std::vector<llvm::SmallVector<unsigned, 0>>
planRecomputation(const RecomputationProblem &problem, int64_t limit,
                  bool fusesChains);

} // namespace quipc

#endif // QUIPC_LIB_FUSION_RECOMPUTATION_H
