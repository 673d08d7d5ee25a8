//===- Parking.h - When buffers leave the device and return -----*- C++ -*-===//

#ifndef QUIPC_LIB_MEMORY_PARKING_H
#define QUIPC_LIB_MEMORY_PARKING_H

#include "llvm/ADT/SmallVector.h"

#include <vector>

namespace quipc::parking {

struct Use {
  int64_t command;
  bool writes;
};

struct Buffer {
  int64_t bytes;
  /// Of one copy, either way.
  double copyTime;
  /// Whether it starts on the host, and is never written.
  bool isStaged;
  /// One for each command, in order.
  llvm::SmallVector<Use, 4> uses;
};

struct Problem {
  /// Of each command.
  std::vector<double> times;
  /// Ascending. No copy is moved across the start of one of these commands.
  std::vector<int64_t> borders;
  std::vector<Buffer> buffers;
};

/// A copy goes just before command number `place`.
struct Copy {
  size_t buffer;
  /// The use for which the buffer has to be back.
  size_t use;
  bool leaves;
  int64_t place = 0;
  /// How long the kernels wait for it.
  double stall = 0;
};

/// The copies, in the order of the program, with which at most `limit` bytes
/// are on the device, or else as few as `hostBytes` allows. A buffer returns
/// without having left if the host has its contents already.
std::vector<Copy> plan(const Problem &problem, int64_t limit,
                       int64_t hostBytes);

} // namespace quipc::parking

#endif // QUIPC_LIB_MEMORY_PARKING_H
