//===- PackBuffers.cpp - Places temporaries in the arena ------------------===//

#include "Lifetimes.h"
#include "quipc/Passes.h"
#include "quipc/Support/Annotations.h"

namespace quipc {
#define GEN_PASS_DEF_PACKBUFFERSPASS
#include "quipc/Passes.h.inc"
} // namespace quipc

using namespace mlir;
using namespace quipc;

/// Reusing memory at once forces an order on commands that could run side by
/// side. After this many commands, data flow has usually ordered them anyway.
static constexpr std::array<int64_t, 3> kRestingTimes = {32, 8, 0};
/// Only buffers of at most this fraction of the peak rest: larger ones leave
/// holes.
static constexpr int64_t kRestingFraction = 32;

namespace {
struct Temporary {
  qexec::BufferOp buffer;
  Lifetime lifetime;
  int64_t bytes;
  int64_t offset = 0;
};
} // namespace

static int64_t findPeak(ArrayRef<Temporary> temporaries) {
  std::vector<std::pair<int64_t, int64_t>> changes;
  for (const Temporary &temporary : temporaries) {
    changes.emplace_back(temporary.lifetime.first, temporary.bytes);
    changes.emplace_back(temporary.lifetime.last + 1, -temporary.bytes);
  }
  llvm::sort(changes);
  int64_t live = 0, peak = 0;
  for (auto [time, bytes] : changes)
    peak = std::max(peak, live += bytes);
  return peak;
}

/// `placed` is ordered by offset.
static int64_t findLowestGap(ArrayRef<Temporary> placed, Lifetime lifetime,
                             int64_t bytes) {
  int64_t offset = 0;
  for (const Temporary &other : placed) {
    if (other.offset >= offset + bytes)
      break;
    if (other.lifetime.meets(lifetime))
      offset = std::max(offset, other.offset + other.bytes);
  }
  return offset;
}

/// Places the largest first. Gives the height.
static int64_t pack(MutableArrayRef<Temporary> temporaries, int64_t peak) {
  SmallVector<Temporary *> bySize =
      llvm::to_vector(llvm::make_pointer_range(temporaries));
  llvm::sort(bySize, [](Temporary *lhs, Temporary *rhs) {
    return std::tuple(-lhs->bytes, -lhs->lifetime.last, lhs) <
           std::tuple(-rhs->bytes, -rhs->lifetime.last, rhs);
  });
  std::vector<Temporary> placed;
  int64_t height = 0;
  for (Temporary *temporary : bySize) {
    auto [first, last] = temporary->lifetime;
    for (int64_t rest :
         ArrayRef(kRestingTimes)
             .take_back(temporary->bytes * kRestingFraction > peak ? 1 : 3)) {
      temporary->offset =
          findLowestGap(placed, {first - rest, last + rest}, temporary->bytes);
      if (temporary->offset + temporary->bytes <= std::max(height, peak))
        break;
    }
    height = std::max(height, temporary->offset + temporary->bytes);
    placed.insert(llvm::partition_point(placed,
                                        [&](const Temporary &other) {
                                          return other.offset <
                                                 temporary->offset;
                                        }),
                  *temporary);
    temporary->buffer.setSegment(kArenaSegment);
    temporary->buffer.setOffset(temporary->offset);
  }
  return height;
}

namespace {
struct PackBuffersPass : quipc::impl::PackBuffersPassBase<PackBuffersPass> {
  void runOnOperation() override {
    // Stretches of a program that no buffer outlives, such as micro-batches.
    std::vector<std::vector<Temporary>> stretches;
    for (func::FuncOp program : getOperation().getOps<func::FuncOp>()) {
      int64_t end = -1;
      for (auto [buffer, lifetime] : computeLifetimes(program)) {
        if (buffer.getSegment())
          continue;
        if (lifetime.first > end)
          stretches.emplace_back();
        end = std::max(end, lifetime.last);
        stretches.back().push_back({buffer, lifetime,
                                    static_cast<int64_t>(llvm::alignTo(
                                        buffer.getBytes(), kBufferAlignment))});
      }
    }

    int64_t peak = 0, height = 0;
    for (ArrayRef<Temporary> stretch : stretches)
      peak = std::max(peak, findPeak(stretch));
    for (MutableArrayRef<Temporary> stretch : stretches)
      height = std::max(height, pack(stretch, peak));
    Builder builder(&getContext());
    getOperation()->setAttr(kPeakLiveBytesAttr,
                            builder.getI64IntegerAttr(peak));
    getOperation()->setAttr(kArenaBytesAttr, builder.getI64IntegerAttr(height));
  }
};
} // namespace
