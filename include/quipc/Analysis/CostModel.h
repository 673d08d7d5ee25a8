//===- CostModel.h - Rough times, in nanoseconds on one card ----*- C++ -*-===//

#ifndef QUIPC_ANALYSIS_COSTMODEL_H
#define QUIPC_ANALYSIS_COSTMODEL_H

#include "dialects/Quip/QuipOps.h"

namespace quipc {

/// A roofline: a kernel takes a launch, and the longer of its arithmetic and
/// its memory traffic. Stages, recomputation and the plan's timeline all ask
/// it.
class CostModel {
public:
  static constexpr double kLinkBytesPerNs = 25;

  /// For the card that `op` is planned for.
  explicit CostModel(mlir::Operation *op);

  /// From one device to another.
  static double cross(int64_t bytes);
  /// To the host's memory, or back. Both can happen at once.
  double copyOverHostLink(int64_t bytes) const;
  double move(int64_t bytes) const;
  double compute(quip::Arithmetic arithmetic) const;

  /// A kernel that moves that many bytes. Only a library's arithmetic counts.
  double estimate(int64_t bytes,
                  std::optional<quip::Arithmetic> arithmetic) const;
  /// A quip op, as a kernel of its own that reads `inputs`.
  double estimateOp(mlir::Operation *op, mlir::ValueRange inputs) const;
  /// A qexec command. A link takes none of its device's time, and a copy only
  /// what the kernels wait for it.
  double estimateCommand(mlir::Operation *command) const;
  /// A launch, a call or a link, if all its operands were on the device.
  double estimateWithoutHost(mlir::Operation *command) const;

private:
  double hostBytesPerNs, bytesPerNs, halfFlopsPerNs, wideFlopsPerNs;
};

/// What a launch or a call reads and writes, apart from its workspace.
int64_t countTraffic(mlir::Operation *command);

} // namespace quipc

#endif // QUIPC_ANALYSIS_COSTMODEL_H
