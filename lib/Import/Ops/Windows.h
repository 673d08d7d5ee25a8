//===- Windows.h - Sliding windows along a dimension ------------*- C++ -*-===//

#ifndef QUIPC_LIB_IMPORT_OPS_WINDOWS_H
#define QUIPC_LIB_IMPORT_OPS_WINDOWS_H

#include "Ops/Formulas.h"

namespace quipc::importer {

/// Tap t of window i is at position i * stride + t * dilation - padding.
struct Window {
  int64_t span() const { return (taps - 1) * dilation + 1; }
  /// From the first window's start to the last one's end.
  int64_t reach() const { return (count - 1) * stride + span(); }

  int64_t taps = 1, stride = 1, padding = 0, dilation = 1;
  /// Of the dimension, without padding.
  int64_t length = 1;
  int64_t count = 1;
};
using Windows = SmallVector<Window, 3>;

/// An argument with one number for all `rank` dimensions or one for each, none
/// below `least`. Absent or empty, it is `ifNone`.
FailureOr<Shape> readPerDimension(Call &call, StringRef name, int64_t rank,
                                  int64_t least, Dims ifNone = {});

/// Windows of `taps` over `lengths`, by the arguments stride, padding, dilation
/// and ceil_mode. Without the argument, the stride is `taps` if `tiles`, and
/// else 1.
FailureOr<Windows> readWindows(Call &call, Dims lengths, Dims taps, bool tiles,
                               bool roundsUp = false);
Shape countWindows(ArrayRef<Window> windows);

/// Pads or crops `dim` to just what the windows reach.
Value padToReach(TensorBuilder &b, Value x, int64_t dim, const Window &window,
                 double filler);
/// For each tap, its element of every window. `x` is padded to their reach.
SmallVector<Value> sliceTaps(TensorBuilder &b, Value x, int64_t dim,
                             const Window &window);
/// The transpose of `padToReach` and `sliceTaps`: adds each tap back at its
/// place.
Value addTapsBack(TensorBuilder &b, ArrayRef<Value> taps, int64_t dim,
                  const Window &window);

/// Moves dimension 1 to the end.
Value toChannelsLast(TensorBuilder &b, Value x);
/// Undoes that, in a way that `keepChannelsLast` finds.
Value fromChannelsLast(Call &call, Value x);

} // namespace quipc::importer

#endif // QUIPC_LIB_IMPORT_OPS_WINDOWS_H
