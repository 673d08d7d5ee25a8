//===- Recomputation.h - Trades time for memory -----------------*- C++ -*-===//

#ifndef QUIPC_LIB_FUSION_RECOMPUTATION_H
#define QUIPC_LIB_FUSION_RECOMPUTATION_H

#include "mlir/IR/MLIRContext.h"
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

  struct Host {
    double getCopyTime(int64_t copied) const {
      return latency + timePerByte * static_cast<double>(copied);
    }

    /// The most that may wait there. 0 for none.
    int64_t bytes = 0;
    double latency = 0, timePerByte = 0;
    /// What is computed again in less time than this, for each byte, is not
    /// worth the host's memory.
    double cheapTimePerByte = 0;
  } host;
};

struct RecomputationPlan {
  /// For each step, the tasks to run again just before it.
  std::vector<llvm::SmallVector<unsigned, 0>> repeats;
  /// Whether it counts on values waiting on the host.
  bool parks = false;
};

/// Keeps at most `limit` bytes live. If that cannot be reached, gives the
/// lowest peak that was found. With `fusesChains`, a forgotten link of a chain
/// is computed for each reader, in the hope that it never reaches memory.
RecomputationPlan planRecomputation(mlir::MLIRContext *context,
                                    const RecomputationProblem &problem,
                                    int64_t limit, bool fusesChains);

} // namespace quipc

#endif // QUIPC_LIB_FUSION_RECOMPUTATION_H
