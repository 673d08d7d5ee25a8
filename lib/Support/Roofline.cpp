//===- Roofline.cpp - Rough times, in nanoseconds on one card -------------===//

#include "quipc/Support/Roofline.h"

using namespace mlir;
using namespace quipc;

target::Card quipc::getCard(Operation *op) {
  for (; op; op = op->getParentOp())
    if (auto name =
            dyn_cast_or_null<StringAttr>(op->getDiscardableAttr(kCardAttr)))
      if (std::optional<target::Card> card = target::findCard(name.getValue()))
        return *card;
  return target::getDefaultCard();
}

/// The rates were measured on an H100. Other cards are taken to reach the same
/// share of their peaks.
Roofline::Roofline(Operation *op) {
  target::Peaks peaks = getCard(op).peaks,
                h100 = target::getDefaultCard().peaks;
  double halfShare = peaks.halfTeraflops / h100.halfTeraflops;
  bytesPerNs = 2500 * (peaks.gigabytesPerSecond / h100.gigabytesPerSecond);
  halfFlopsPerNs = 650e3 * halfShare;
  wideFlopsPerNs = 50e3 * (peaks.floatTeraflops / h100.floatTeraflops);
  attentionFlopsPerNs = 400e3 * halfShare;
}

double Roofline::multiply(int64_t elements, int64_t depth, Type element) const {
  return 2 * static_cast<double>(elements) * static_cast<double>(depth) /
         (element.getIntOrFloatBitWidth() == 16 ? halfFlopsPerNs
                                                : wideFlopsPerNs);
}

double Roofline::attend(Value query, Value key, bool causal) const {
  return (causal ? 2 : 4) *
         static_cast<double>(
             cast<ShapedType>(query.getType()).getNumElements()) *
         static_cast<double>(cast<ShapedType>(key.getType()).getDimSize(1)) /
         attentionFlopsPerNs;
}
