//===- HadamardPlan.cpp - How a block transforms a row --------------------===//

#include "HadamardPlan.h"
#include "dialects/Quip/HadamardMatrix.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace quipc;
using llvm::divideCeilSigned;

static constexpr int64_t kWarp = 32, kTile = 16, kLongestPiece = 256,
                         kPaddingBytes = 16;

HadamardPlan::HadamardPlan(qexec::HadamardOp op)
    : element(op.getType()), transposed(op.getTransposed()) {
  int64_t size = op->getParentOfType<qexec::KernelOp>().getColumns();
  pieces = *quip::getFactorOrder(size);
  piece = size / pieces;
  if (!element.isF64())
    element = Float32Type::get(op.getContext());
}

bool HadamardPlan::usesTensorCores(qexec::HadamardOp op) {
  return !op.getType().isF64() && HadamardPlan(op).piece >= kTile;
}

HadamardPlan::HadamardPlan(qexec::HadamardOp op, int64_t width,
                           int64_t registers)
    : HadamardPlan(op) {
  if (!usesTensorCores(op))
    return;
  element = op.getType();
  pieces *= divideCeilSigned(piece, kLongestPiece);
  piece = std::min(piece, kLongestPiece);

  // A product with few terms gains nothing from larger tiles.
  if (pieces <= 4 * kTile)
    registers = std::min<int64_t>(registers, 48);
  // Counts a warp's issue slots: making its left tiles, loading its right ones,
  // and multiplying.
  bool isWide = element.isF32();
  int64_t fewest = std::numeric_limits<int64_t>::max();
  for (int64_t rows = 1; rows <= 4; ++rows) {
    int64_t across = width / kWarp / divideCeilSigned(pieces, rows * kTile);
    for (int64_t columns = 2;
         across > 0 && columns * 8 <= piece && rows * columns * 4 <= registers;
         columns *= 2) {
      int64_t slots = divideCeilSigned(piece / 8 / columns, across) *
                      (8 * rows + columns * (isWide ? 26 : 2) +
                       rows * columns * (isWide ? 12 : 4));
      if (slots < fewest)
        std::tie(fewest, tall, wide) = std::tuple(slots, rows, columns);
    }
  }
}

int64_t HadamardPlan::getSharedBytes() const {
  int64_t bytes = piece * element.getIntOrFloatBitWidth() / 8;
  return static_cast<int64_t>(
      tall ? llvm::alignTo(pieces, kTile) * (bytes + kPaddingBytes)
           : llvm::alignTo(2 * pieces * bytes, kPaddingBytes));
}

std::string HadamardPlan::printSigns() const {
  quip::HadamardMatrix matrix(pieces, transposed);
  int64_t tiles = divideCeilSigned(pieces, kTile);
  std::vector<uint32_t> words(tall ? divideCeilSigned(tiles, tall) * tiles *
                                         kWarp
                                   : divideCeilSigned(pieces * pieces, 32));
  for (int64_t i : llvm::seq(pieces)) {
    for (int64_t j : llvm::seq(pieces)) {
      int64_t word = (i * pieces + j) / 32, bit = (i * pieces + j) % 32;
      if (tall) {
        // The thread and the register in which mma.m16n8k16 expects the entry.
        int64_t lane = i % 8 * 4 + j % 8 / 2,
                part = i % kTile / 8 + j % kTile / 8 * 2;
        word = (i / kTile / tall * tiles + j / kTile) * kWarp + lane;
        bit = 15 - (i / kTile % tall * 4 + part) + j % 2 * 16;
      }
      words[word] |= static_cast<uint32_t>(matrix.isNegative(i, j)) << bit;
    }
  }
  return llvm::formatv("{{{0:@[x]}}", llvm::iterator_range(words));
}
