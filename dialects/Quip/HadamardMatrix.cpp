//===- HadamardMatrix.cpp - QuIP#'s Hadamard matrices ---------------------===//

#include "dialects/Quip/HadamardMatrix.h"
#include "llvm/Support/MathExtras.h"

#include <array>

using namespace llvm;
using namespace quipc;
using namespace quipc::quip;

/// The first rows of the four circulant matrices of each Williamson factor.
static constexpr std::array<std::array<StringRef, 4>, 5> kFirstRows = {{
    {"+-+--++++--+-", "+---++++++---", "++-+--++--+-+", "+----+--+----"},
    {"++--+--+-+++-++++-+++-+--+--+", "++++-++-+---++++++---+-++-+++",
     "+-+---++--+-++++++-+--++---+-", "+++---++--+-+----+-+--++---++"},
    {"+--+++-+--+----++----+--+-+++--", "+--+++-+--+----++----+--+-+++--",
     "+-----+++-+-+--++--+-+-+++-----", "++++++---+-+-++--++-+-+---+++++"},
    {"+++--+-+-----+--++----++--+-----+-+--++",
     "++++---+--++----+-+--+-+----++--+---+++",
     "+++--++-+---+-+--+----+--+-+---+-++--++",
     "+---++-+-+-----+++-++-+++-----+-+-++---"},
    {"+---++--++++-+-+++-++--++-+++-+-++++--++---",
     "++-++++++----+-+--++-++-++--+-+----++++++-+",
     "+++-+-++--+-+-++++-+----+-++++-+-+--++-+-++",
     "++---++++-+--+--++--------++--+--+-++++---+"},
}};

static int getLegendreSymbol(int64_t number, int64_t prime) {
  number = mod(number, prime);
  for (int64_t root = 0; root < prime; ++root)
    if (root * root % prime == number)
      return root == 0 ? 0 : 1;
  return -1;
}

static int getPaleyOneEntry(int64_t order, int64_t row, int64_t column) {
  if (row == column || column == 0)
    return 1;
  return row == 0 ? -1 : getLegendreSymbol(row - column, order - 1);
}

static int getPaleyTwoEntry(int64_t order, int64_t row, int64_t column) {
  int64_t half = order / 2, i = row % half, j = column % half;
  if (i == j)
    return row < half && column < half ? 1 : -1;
  int entry = i == 0 || j == 0 ? 1 : getLegendreSymbol(i - j, half - 1);
  return row >= half && column >= half ? -entry : entry;
}

static int getWilliamsonEntry(int64_t order, int64_t row, int64_t column) {
  // The blocks multiply as the quaternions do.
  constexpr std::array<StringRef, 4> kBlockSigns = {"++++", "-+-+", "-++-",
                                                    "--++"};
  size_t quarter = order / 4, i = row / quarter, j = column / quarter;
  const auto &firstRows = *find_if(
      kFirstRows, [&](const auto &rows) { return rows[0].size() == quarter; });
  return firstRows[i ^ j][mod(column - row, order / 4)] == kBlockSigns[i][j]
             ? 1
             : -1;
}

using Construction = int (*)(int64_t order, int64_t row, int64_t column);

static Construction getConstruction(int64_t order) {
  if (is_contained({1, 12, 20, 60, 108, 140}, order))
    return getPaleyOneEntry;
  if (is_contained({28, 36}, order))
    return getPaleyTwoEntry;
  if (is_contained({52, 116, 124, 156, 172}, order))
    return getWilliamsonEntry;
  return nullptr;
}

std::optional<int64_t> quip::getFactorOrder(int64_t size) {
  int64_t odd = size >> countr_zero<uint64_t>(size),
          order = odd == 1 ? 1 : 4 * odd;
  if (size % order != 0 || !getConstruction(order))
    return std::nullopt;
  return order;
}

HadamardMatrix::HadamardMatrix(int64_t size, bool transposed)
    : order(*getFactorOrder(size)), sylvesterSize(size / order) {
  Construction getEntry = getConstruction(order);
  for (int64_t i = 0; i < order; ++i)
    for (int64_t j = 0; j < order; ++j)
      factorIsNegative.push_back(
          (transposed ? getEntry(order, j, i) : getEntry(order, i, j)) < 0);
}

bool HadamardMatrix::isNegative(int64_t row, int64_t column) const {
  bool inFactor =
      factorIsNegative[row / sylvesterSize * order + column / sylvesterSize];
  bool inSylvester =
      popcount<uint64_t>(row & column & (sylvesterSize - 1)) % 2 != 0;
  return inFactor != inSylvester;
}
