//===- CostModel.cpp - Rough times, in nanoseconds on one card ------------===//

#include "quipc/Analysis/CostModel.h"
#include "dialects/Exec/ExecOps.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

static constexpr double kLaunch = 1000, kLibraryLaunch = 3000,
                        kLinkLatency = 10000, kHostLatency = 3000;

/// Unless it was measured: PCIe 5 from Hopper on, and PCIe 4 before.
static double findHostLinkRate(Operation *op) {
  for (Operation *outer = op; outer; outer = outer->getParentOp())
    if (auto module = dyn_cast<ModuleOp>(outer);
        module && kHostLinkRate.has(module))
      return static_cast<double>(kHostLinkRate.getOr(module, 0)) / 1000;
  return TargetAttr::of(op).findCard().capability >= 90 ? 44 : 22;
}

/// The rates were measured on an H100. Other cards are taken to reach the same
/// share of their peaks.
CostModel::CostModel(Operation *op) : hostBytesPerNs(findHostLinkRate(op)) {
  target::Peaks peaks = TargetAttr::of(op).findCard().peaks,
                h100 = target::getDefaultCard().peaks;
  bytesPerNs = 2500 * (peaks.gigabytesPerSecond / h100.gigabytesPerSecond);
  halfFlopsPerNs = 650e3 * (peaks.halfTeraflops / h100.halfTeraflops);
  wideFlopsPerNs = 50e3 * (peaks.floatTeraflops / h100.floatTeraflops);
}

double CostModel::cross(int64_t bytes) {
  return kLinkLatency + static_cast<double>(bytes) / kLinkBytesPerNs;
}

double CostModel::copyOverHostLink(int64_t bytes) const {
  return kHostLatency + static_cast<double>(bytes) / hostBytesPerNs;
}

double CostModel::move(int64_t bytes) const {
  return static_cast<double>(bytes) / bytesPerNs;
}

double CostModel::compute(Arithmetic arithmetic) const {
  double flopsPerNs = arithmetic.element.isFloat(8) ? 2 * halfFlopsPerNs
                      : isHalf(arithmetic.element)  ? halfFlopsPerNs
                                                    : wideFlopsPerNs;
  return arithmetic.flops / arithmetic.efficiency / flopsPerNs;
}

double CostModel::estimate(int64_t bytes,
                           std::optional<Arithmetic> arithmetic) const {
  return arithmetic
             ? kLibraryLaunch + std::max(move(bytes), compute(*arithmetic))
             : kLaunch + move(bytes);
}

double CostModel::estimateOp(Operation *op, ValueRange inputs) const {
  int64_t bytes = 0;
  for (Value result : op->getResults())
    bytes += bytesOf(result);
  for (Value input : inputs) {
    int64_t size = sizeOf(input);
    // It takes a slice of a larger input, or gathers from it.
    if (op->hasTrait<OpTrait::Elementwise>())
      size = std::min(size, sizeOf(op->getResult(0)));
    bytes += size * elementBytes(elementOf(input));
  }
  auto call = dyn_cast<LibraryOpInterface>(op);
  return estimate(bytes,
                  call ? std::optional(call.getArithmetic()) : std::nullopt);
}

int64_t quipc::countTraffic(Operation *command) {
  auto call = dyn_cast<qexec::CallOp>(command);
  int64_t bytes = 0;
  for (Value view : command->getOperands())
    if (auto type = dyn_cast<MemRefType>(view.getType());
        type && (!call || view != call.getWorkspace()))
      // A broadcast view is larger than its buffer.
      bytes += std::min(bytesOf(type), qexec::getBufferOf(view).getBytes());
  return bytes;
}

/// What a kernel reads in the host's memory. It gathers no more than it writes.
static int64_t countHostTraffic(Operation *command) {
  int64_t onHost = 0, written = 0;
  for (auto [buffer, writes] : qexec::getAccesses(command)) {
    if (writes)
      written += buffer.getBytes();
    else if (buffer.getSpace() == qexec::Space::Host)
      onHost += buffer.getBytes();
  }
  return std::min(onHost, written);
}

double CostModel::estimateCommand(Operation *command) const {
  if (auto copy = dyn_cast<qexec::HostCopyOp>(command))
    return static_cast<double>(copy.getStall());
  return estimateWithoutHost(command) +
         static_cast<double>(countHostTraffic(command)) / hostBytesPerNs;
}

double CostModel::estimateWithoutHost(Operation *command) const {
  if (qexec::isLink(command))
    return 0;
  double time = 0;
  for (Operation *step : qexec::getSteps(command)) {
    if (auto call = dyn_cast<qexec::CallOp>(step))
      time += estimate(countTraffic(step), call.getOp().getArithmetic());
    else if (qexec::WorkAttr work = cast<qexec::LaunchOp>(step).getWorkAttr())
      time += static_cast<double>(work.getNanoseconds());
    else
      time += estimate(countTraffic(step), std::nullopt);
  }
  return time;
}
