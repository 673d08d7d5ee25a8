//===- Overhead.cpp - What a GPU takes beside the buffers -----------------===//

#include "quipc/Target/Overhead.h"

using namespace quipc;

int64_t target::getFixedOverheadBytes(int64_t ranks) {
  constexpr int64_t kCodeBytes = 96 << 20, kNcclBytes = 1'600'000'000;
  return kCodeBytes + (ranks > 1 ? kNcclBytes : 0);
}

bool target::runsAsChain(std::string_view program, int64_t commands) {
  constexpr int64_t kMostCheapCommands = 1024;
  return program.starts_with("gradients") && commands > kMostCheapCommands;
}

/// Driver 580 takes 4 KiB for a node, and 115 KiB for each branch. The
/// benchmarks' steps come to 20 to 75 KiB a node.
int64_t target::getGraphBytes(std::string_view program, int64_t commands) {
  return commands * (runsAsChain(program, commands) ? 8 << 10 : 80 << 10);
}

/// Small allocations share a page.
int64_t target::getRoundingBytes(int64_t bytes) {
  constexpr int64_t kPageBytes = 2 << 20;
  return bytes > kPageBytes / 2 ? -bytes & (kPageBytes - 1) : 0;
}
