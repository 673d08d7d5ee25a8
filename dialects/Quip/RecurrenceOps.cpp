//===- RecurrenceOps.cpp - Linear attention with decay --------------------===//

#include "dialects/Quip/RecurrenceOps.h"
#include "kernels/RecurrenceArguments.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

#define GET_OP_CLASSES
#include "dialects/Quip/RecurrenceOps.cpp.inc"

/// The chunked kernels copy this many elements at once.
static constexpr int64_t kCopied = 8;

StringRef RecurrenceOperands::findMisfit() const {
  if (llvm::any_of(std::array{query, key, value, decay, rate},
                   [](Value tensor) { return tensor && rankOf(tensor) != 4; }))
    return "needs tensors of [batch, length, heads, size]";
  ArrayRef<int64_t> keys = shapeOf(key), values = shapeOf(value);
  if (query.getType() != key.getType() || elementOf(key) != elementOf(value) ||
      keys.take_front(2) != values.take_front(2) || values[2] % keys[2] != 0)
    return "has queries, keys and values that do not fit";
  auto getWideType = [&](int64_t size) {
    return RankedTensorType::get({values[0], values[1], values[2], size},
                                 isHalf(elementOf(value))
                                     ? Float32Type::get(value.getContext())
                                     : elementOf(value));
  };
  if (typeOf(decay) != getWideType(decaysByKey() ? keys[3] : 1) ||
      (rate && typeOf(rate) != getWideType(1)))
    return "has decays or rates that do not fit its values";
  if (std::max(keys[3], values[3]) > recurrence::largestHead)
    return "has heads of more than 512 elements";
  // Kernels count blocks and tokens in 32 bits.
  if (countSequences() * getLength() > int64_t{1} << 36 ||
      std::max(countSequences(), getLength()) > 1 << 26)
    return "has too many tokens or heads";
  return "";
}

bool RecurrenceOperands::isChunkable() const {
  return isHalf(elementOf(value)) && !decaysByKey() &&
         getKeySize() <= recurrence::chunked::largestKey &&
         getKeySize() % kCopied == 0 && getValueSize() % kCopied == 0;
}

RankedTensorType RecurrenceOperands::getTypeOfKeysByHead() const {
  Shape shape(shapeOf(key));
  shape[2] = getHeads();
  return typeOf(key).clone(shape);
}

/// For queries, keys, values and the result's gradient.
static bool acceptRows(const RecurrenceOperands &operands,
                       StridedLayout &layout) {
  for (auto [stride, size] : llvm::zip_equal(layout.strides, layout.shape))
    if (size == 1)
      stride = 0;
  if (layout.shape.back() == 1)
    layout.strides.back() = 1;
  auto isAligned = [&](int64_t step) {
    return !operands.isChunkable() || step % kCopied == 0;
  };
  return layout.strides.back() == 1 && isAligned(layout.offset) &&
         llvm::all_of(ArrayRef(layout.strides).drop_back(), isAligned);
}

/// As measured on an H200, with 16 heads of 128.
static constexpr double kChunkedEfficiency = 0.06, kPlainEfficiency = 0.008,
                        kChunkedBackwardCost = 2, kPlainBackwardCost = 8;

static double getCostOfBackward(const RecurrenceOperands &operands) {
  return operands.isChunkable() ? kChunkedBackwardCost : kPlainBackwardCost;
}

static Arithmetic getPassArithmetic(const RecurrenceOperands &operands,
                                    double cost) {
  double products = operands.rate ? 3 : 2;
  return {cost * 2 * products * static_cast<double>(sizeOf(operands.value)) *
              static_cast<double>(operands.getKeySize()),
          elementOf(operands.isChunkable() ? operands.value : operands.decay),
          operands.isChunkable() ? kChunkedEfficiency : kPlainEfficiency};
}

static DimensionRule getPassRule(Operation *op,
                                 const RecurrenceOperands &operands) {
  DimensionRule rule;
  rule.keep(PerOperand(op->getNumOperands(), 0), 0);
  if (shapeOf(operands.key)[2] == operands.getHeads())
    rule.keep(PerOperand(op->getNumOperands(), 2), 2);
  return rule;
}

static std::string describePass(const RecurrenceOperands &operands) {
  return (operands.rate ? "delta rule " : "scan ") +
         describeShapes({operands.key, operands.value}, " to ");
}

//===----------------------------------------------------------------------===//
// RecurrenceOp
//===----------------------------------------------------------------------===//

LogicalResult RecurrenceOp::verify() {
  StringRef misfit = getNamedOperands().findMisfit();
  return misfit.empty() ? success() : emitOpError(misfit);
}

DimensionRule RecurrenceOp::getDimensionRule() {
  return getPassRule(*this, getNamedOperands());
}
bool RecurrenceOp::acceptLayout(unsigned operand, StridedLayout &layout) {
  return operand < 3 ? acceptRows(getNamedOperands(), layout)
                     : layout.isDense();
}
Arithmetic RecurrenceOp::getArithmetic() {
  return getPassArithmetic(getNamedOperands(), 1);
}
double RecurrenceOp::getBackwardCost(ArrayRef<bool> wanted) {
  return llvm::is_contained(wanted, true)
             ? getCostOfBackward(getNamedOperands())
             : 0;
}
/// Its provider asks for what its kernels need.
int64_t RecurrenceOp::getWorkspaceBytes() { return 0; }
StringRef RecurrenceOp::getProfileKind() { return "recurrence"; }
std::string RecurrenceOp::describe() {
  return "forward " + describePass(getNamedOperands());
}

//===----------------------------------------------------------------------===//
// RecurrenceBackwardOp
//===----------------------------------------------------------------------===//

LogicalResult RecurrenceBackwardOp::verify() {
  if (StringRef misfit = getNamedOperands().findMisfit(); !misfit.empty())
    return emitOpError(misfit);
  auto getType = [](Value tensor) {
    return tensor ? tensor.getType() : Type();
  };
  if (getGradKey().getType() != getNamedOperands().getTypeOfKeysByHead() ||
      getType(getGradRate()) != getType(getRate()))
    return emitOpError("has gradients that do not fit its operands");
  return success();
}

DimensionRule RecurrenceBackwardOp::getDimensionRule() {
  return getPassRule(*this, getNamedOperands());
}
bool RecurrenceBackwardOp::acceptLayout(unsigned operand,
                                        StridedLayout &layout) {
  return operand < 4 ? acceptRows(getNamedOperands(), layout)
                     : layout.isDense();
}
Arithmetic RecurrenceBackwardOp::getArithmetic() {
  return getPassArithmetic(getNamedOperands(),
                           getCostOfBackward(getNamedOperands()));
}
/// Nothing differentiates a backward pass.
double RecurrenceBackwardOp::getBackwardCost(ArrayRef<bool>) { return 0; }
int64_t RecurrenceBackwardOp::getWorkspaceBytes() { return 0; }
StringRef RecurrenceBackwardOp::getProfileKind() { return "recurrence"; }
std::string RecurrenceBackwardOp::describe() {
  return "backward " + describePass(getNamedOperands());
}
