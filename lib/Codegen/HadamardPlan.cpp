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
    : element(op.getType().getElementType()), transposed(op.getTransposed()) {
  int64_t size = op.getType().getNumElements();
  pieces = *quip::getFactorOrder(size);
  piece = size / pieces;
  if (!element.isF64())
    element = Float32Type::get(op.getContext());
}

bool HadamardPlan::usesTensorCores(qexec::HadamardOp op) {
  return !op.getType().getElementType().isF64() &&
         HadamardPlan(op).piece >= kTile;
}

HadamardPlan::HadamardPlan(qexec::HadamardOp op, int64_t width,
                           int64_t registers)
    : HadamardPlan(op) {
  if (!usesTensorCores(op))
    return;
  element = op.getType().getElementType();
  pieces *= divideCeilSigned(piece, kLongestPiece);
  piece = std::min(piece, kLongestPiece);
  // The first two products have an index bit to spare below the longest piece.
  isSparse = piece < kLongestPiece && pieces > kTile;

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

/// Bit `i * pieces + j` is the sign of that entry.
static std::vector<uint32_t> listSigns(const quip::HadamardMatrix &matrix,
                                       int64_t pieces) {
  std::vector<uint32_t> words(divideCeilSigned(pieces * pieces, 32));
  for (int64_t at : llvm::seq(pieces * pieces))
    words[at / 32] |=
        static_cast<uint32_t>(matrix.isNegative(at / pieces, at % pieces))
        << at % 32;
  return words;
}

namespace {
/// An entry of a left operand of 16 x 16, of which four share their words. It
/// sets the bits in which the instructions expect it, among those of the four
/// threads that have its row. Their words lie `stride` apart.
struct Entry {
  void setNegative(uint32_t *words, int64_t stride) const {
    words[column % 8 / 2 * stride] |=
        1U << (15 - (tile * 4 + isLower + column / 8 * 2) + column % 2 * 16);
  }
  /// In a sparse operand, it stands for the second of its two places.
  void setSecond(uint32_t *words, int64_t stride) const {
    words[(tile % 2 * 2 + column / 8) * stride] |=
        1U << (isLower * 16 + column % 8 * 2 + tile / 2);
  }

  int64_t tile, isLower, column;
};
} // namespace

/// Each step of each group of `tall` tiles has a word of signs for each thread.
/// A sparse one has a second, which says whether an entry takes its pair's sum
/// or its difference.
static std::vector<uint32_t> listTiledSigns(const quip::HadamardMatrix &matrix,
                                            const HadamardPlan &plan) {
  int64_t spread = plan.isSparse ? 2 : 1, tall = plan.tall,
          steps = divideCeilSigned(plan.pieces, spread * kTile);
  std::vector<uint32_t> words(divideCeilSigned(plan.pieces, tall * kTile) *
                              steps * kWarp * spread);
  for (int64_t i : llvm::seq(plan.pieces)) {
    for (int64_t j : llvm::seq(plan.pieces / spread)) {
      Entry entry = {i / kTile % tall, i % kTile / 8, j % kTile};
      uint32_t *quad =
          &words[((i / kTile / tall * steps + j / kTile) * kWarp + i % 8 * 4) *
                 spread];
      bool isNegative = matrix.isNegative(i, j * spread);
      if (isNegative)
        entry.setNegative(quad, spread);
      if (plan.isSparse && isNegative != matrix.isNegative(i, j * 2 + 1))
        entry.setSecond(quad + 1, spread);
    }
  }
  return words;
}

static std::string print(const std::vector<uint32_t> &words) {
  return llvm::formatv("{{{0:@[x]}}", llvm::iterator_range(words));
}

std::string quipc::printGroupSigns(qexec::HadamardOp op, int64_t threads) {
  constexpr int64_t kWords = 4, kPanelColumns = 64;
  int64_t pieces = std::ssize(op.getPieces()),
          pairs = op.getType().getNumElements() / pieces / kPanelColumns / 2;
  quip::HadamardMatrix matrix(2 * pairs, op.getTransposed());
  auto findRow = [&](int64_t pair, int64_t isLower) {
    return pieces == 2 ? pair + isLower * pairs : 2 * pair + isLower;
  };
  std::vector<uint32_t> words(threads * kWords);
  for (int64_t own : llvm::seq(2 * pairs)) {
    int64_t i = findRow(own / 2, own % 2);
    for (int64_t pair : llvm::seq(pairs)) {
      Entry entry = {pair / kTile % 4, own % 2, pair % kTile};
      uint32_t *quad = &words[own / 2 * 4 * kWords + pair / kTile / 4];
      bool isNegative = matrix.isNegative(i, findRow(pair, 0)),
           takesDifference =
               isNegative != matrix.isNegative(i, findRow(pair, 1));
      if (isNegative)
        entry.setNegative(quad, kWords);
      if (takesDifference != (pair % 8 >= 4))
        entry.setSecond(quad + 2, kWords);
    }
  }
  return print(words);
}

std::string HadamardPlan::printSigns() const {
  quip::HadamardMatrix matrix(pieces, transposed);
  return print(tall ? listTiledSigns(matrix, *this)
                    : listSigns(matrix, pieces));
}
