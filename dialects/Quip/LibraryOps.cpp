//===- LibraryOps.cpp - Layouts, costs and workspaces ---------------------===//

#include "dialects/Quip/Attention.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/InterleavedRange.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

std::string quip::describeShapes(ValueRange tensors, StringRef separator) {
  return llvm::join(
      llvm::map_range(tensors,
                      [](Value tensor) {
                        return llvm::interleaved_array(shapeOf(tensor)).str();
                      }),
      separator);
}

static Arithmetic multiplyAndAdd(int64_t sums, int64_t depth, Type element) {
  return {2 * static_cast<double>(sums) * static_cast<double>(depth), element};
}

/// cuDNN reads 16 bytes at a time.
static bool isAligned(int64_t elements) { return elements % 8 == 0; }

//===----------------------------------------------------------------------===//
// MatmulOp
//===----------------------------------------------------------------------===//

bool MatmulOp::acceptLayout(unsigned operand, StridedLayout &layout) {
  if (layout.isDense()) {
    layout.strides = StridedLayout::dense(layout.shape).strides;
    return true;
  }
  bool isBatch = layout.shape.size() == 3;
  int64_t rows = layout.shape[isBatch], columns = layout.shape.back();
  int64_t &rowStride = layout.strides[isBatch],
          &columnStride = layout.strides.back();
  if (&(*this)->getOpOperand(operand) == getInPlaceOperand()) {
    // One row for all.
    if (isBatch && layout.shape[0] == 1)
      layout.strides[0] = 0;
    return layout.strides[0] == 0 && rowStride == 0 && columnStride == 1;
  }
  if (columns == 1)
    columnStride = 1;
  if (rows == 1)
    rowStride = columnStride == 1 ? columns : 1;
  return (columnStride == 1 && rowStride >= columns) ||
         (rowStride == 1 && columnStride >= rows);
}

Arithmetic MatmulOp::getArithmetic() {
  return multiplyAndAdd(sizeOf(*this), shapeOf(getLhs()).back(),
                        elementOf(getLhs()));
}

double MatmulOp::getBackwardCost(ArrayRef<bool> wanted) {
  return wanted[0] + wanted[1];
}

int64_t MatmulOp::getWorkspaceBytes() {
  return target::getProductWorkspaceBytes(sizeOf(*this),
                                          shapeOf(getLhs()).back());
}

OpOperand *MatmulOp::getInPlaceOperand() {
  return getAddend() ? &getAddendMutable()[0] : nullptr;
}

/// The backward products read the same operands, transposed.
bool MatmulOp::sharesOperands() { return true; }

std::string MatmulOp::describe() {
  return describeShapes({getLhs(), getRhs()}, " x ");
}

//===----------------------------------------------------------------------===//
// ConvolutionOp
//===----------------------------------------------------------------------===//

bool ConvolutionOp::acceptLayout(unsigned, StridedLayout &layout) {
  return isAligned(layout.offset) && layout.isDense();
}

Arithmetic ConvolutionOp::getArithmetic() {
  auto [input, filter, output] = getTensors();
  return multiplyAndAdd(sizeOf(output), sizeOf(filter) / shapeOf(filter)[0],
                        elementOf(input));
}

double ConvolutionOp::getBackwardCost(ArrayRef<bool> wanted) {
  return wanted[0] + wanted[1];
}

int64_t ConvolutionOp::getWorkspaceBytes() {
  auto [input, filter, output] = getTensors();
  return target::getWorkspaceBytes({bytesOf(input), bytesOf(filter),
                                    bytesOf(output), shapeOf(filter).back(),
                                    shapeOf(output).back()});
}

std::string ConvolutionOp::describe() {
  auto [input, filter, output] = getTensors();
  return stringifyConvolutionKind(getKind()).str() + " of " +
         describeShapes({input, filter}, " * ");
}

//===----------------------------------------------------------------------===//
// FusedAttentionOp and FusedAttentionBackwardOp
//===----------------------------------------------------------------------===//

/// The backward pass has five products to the forward pass's two.
static constexpr double kAttentionBackward = 2.5;
/// On an H100, 400 TFLOP/s against a GEMM's 650.
static constexpr double kAttentionEfficiency = 400.0 / 650;

/// Only query, key and value may have strides.
static bool acceptAttentionLayout(unsigned operand,
                                  const StridedLayout &layout) {
  bool hasUsableStrides =
      operand < 3 && layout.strides.back() == 1 &&
      llvm::all_of(
          ArrayRef(layout.strides).drop_back(),
          [](int64_t stride) { return stride > 0 && isAligned(stride); });
  return isAligned(layout.offset) && (hasUsableStrides || layout.isDense());
}

/// The share of the scores that lie in the band.
static double getDensity(const AnyAttention &attention) {
  Shape scores = attention.getScoreShape();
  auto queries = static_cast<double>(scores[2]),
       keys = static_cast<double>(scores[3]);
  // The scores left of a diagonal, in the rows up to where it reaches `key`.
  auto areaUpTo = [&](double key) {
    double within = std::clamp(key, 0.0, keys);
    return within * within / 2 + keys * std::max(key - keys, 0.0);
  };
  auto areaLeftOf = [&](int64_t diagonal) {
    auto first = static_cast<double>(diagonal);
    return areaUpTo(first + queries) - areaUpTo(first);
  };
  Band band = attention.getBand();
  return std::max(areaLeftOf(band.highest) - areaLeftOf(band.lowest - 1), 1.0) /
         (queries * keys);
}

template <typename OpT>
static Arithmetic getAttentionArithmetic(OpT op, double passes) {
  Arithmetic arithmetic =
      multiplyAndAdd(sizeOf(op.getQuery()) + sizeOf(op.getOutput()),
                     shapeOf(op.getKey())[1], elementOf(op.getQuery()));
  arithmetic.flops *= passes * getDensity(op);
  arithmetic.efficiency = kAttentionEfficiency;
  return arithmetic;
}

bool FusedAttentionOp::acceptLayout(unsigned operand, StridedLayout &layout) {
  return acceptAttentionLayout(operand, layout);
}

Arithmetic FusedAttentionOp::getArithmetic() {
  return getAttentionArithmetic(*this, 1);
}

double FusedAttentionOp::getBackwardCost(ArrayRef<bool> wanted) {
  return llvm::is_contained(wanted, true) ? kAttentionBackward : 0;
}

/// Attention has no usual kernel, so each provider asks for its own.
int64_t FusedAttentionOp::getWorkspaceBytes() { return 0; }

StringRef FusedAttentionOp::getProfileKind() { return "attention"; }

std::string FusedAttentionOp::describe() {
  return "forward " + describeShapes({getQuery(), getKey()}, " on ");
}

bool FusedAttentionBackwardOp::acceptLayout(unsigned operand,
                                            StridedLayout &layout) {
  return acceptAttentionLayout(operand, layout);
}

Arithmetic FusedAttentionBackwardOp::getArithmetic() {
  return getAttentionArithmetic(*this, getOfTerm() ? 1 : kAttentionBackward);
}

/// Nothing differentiates a backward pass.
double FusedAttentionBackwardOp::getBackwardCost(ArrayRef<bool>) { return 0; }

int64_t FusedAttentionBackwardOp::getWorkspaceBytes() { return 0; }

StringRef FusedAttentionBackwardOp::getProfileKind() { return "attention"; }

std::string FusedAttentionBackwardOp::describe() {
  return (getOfTerm() ? "gradient of a bias, " : "backward ") +
         describeShapes({getQuery(), getKey()}, " on ");
}

//===----------------------------------------------------------------------===//
// Collectives, which only move data
//===----------------------------------------------------------------------===//

bool AllReduceOp::acceptLayout(unsigned, StridedLayout &layout) {
  return layout.isDense();
}
Arithmetic AllReduceOp::getArithmetic() { return {0, elementOf(*this)}; }
double AllReduceOp::getBackwardCost(ArrayRef<bool> wanted) { return wanted[0]; }
int64_t AllReduceOp::getWorkspaceBytes() { return 0; }
OpOperand *AllReduceOp::getInPlaceOperand() { return &getInputMutable(); }

bool AgreeOp::acceptLayout(unsigned, StridedLayout &layout) {
  return layout.isDense();
}
Arithmetic AgreeOp::getArithmetic() { return {0, elementOf(*this)}; }
double AgreeOp::getBackwardCost(ArrayRef<bool>) { return 0; }
int64_t AgreeOp::getWorkspaceBytes() { return 0; }
OpOperand *AgreeOp::getInPlaceOperand() { return &getInputMutable(); }
