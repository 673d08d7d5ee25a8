// What lib/Providers passes to GroupedHopper.h.

#ifndef QUIPC_KERNELS_GROUPEDHOPPERARGUMENTS_H
#define QUIPC_KERNELS_GROUPEDHOPPERARGUMENTS_H

#include "Arguments.h"
#include "GroupedArguments.h"

namespace quipc::grouped::sm90 {

constexpr int tileRows = 128, tileColumns = 256, tileDepth = 64;
constexpr int threads = 384, mostGroups = 1024;
/// Rows that need no gathering come through the copy engine, and two blocks
/// share their rhs.
constexpr int getClusterBlocks(bool isRouted) { return isRouted ? 1 : 2; }

/// Whether blocks take their tiles from a counter, which `resetDraws` clears.
constexpr bool drawsTiles(Form form) { return form.isRouted && !form.isOuter; }

/// Whether the copy engine stores the result, in boxes of one warp's rows.
constexpr bool mapsResult(Form form) { return !form.isRouted && !form.isOuter; }
constexpr int storedRows = 16;

/// The tiles that are left after the last full round are each split in depth.
struct Split {
  int wholeTiles, splitTiles, parts;
};
/// The parts start this far behind it.
constexpr int splitBytes = 256;
/// One part of a cluster's tile, in f32.
constexpr int slotBytes = getClusterBlocks(false) * tileRows * tileColumns * 4;
/// A block that adds up the parts takes this many rows.
constexpr int finishedRows = 16, finishingThreads = 256;

struct Arguments {
  hopper::TensorMap lhs, rhs, result;
  Problem problem;
  /// Null, or the workspace, where `slots` parts follow it.
  Split *split;
  int slots;
  /// Null, or the workspace.
  int *drawnTiles;
};

} // namespace quipc::grouped::sm90

#endif // QUIPC_KERNELS_GROUPEDHOPPERARGUMENTS_H
