//===- Codecs.cpp - How quantized weights are stored ----------------------===//
//
// A codec is a check of its parts and a decoder. No pass knows one from
// another.
//
//===----------------------------------------------------------------------===//

#include "dialects/Quip/Codecs.h"
#include "mlir/IR/BuiltinTypes.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"

#include <cmath>

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;
using llvm::formatv;

using Defect = std::optional<std::string>;

static Defect checkCounts(const Encoding &encoding, size_t parts,
                          size_t numbers) {
  if (encoding.parts.size() == parts && encoding.numbers.size() == numbers)
    return std::nullopt;
  return formatv("{0} takes {1} tensor(s) and {2} number(s)", encoding.codec,
                 parts, numbers);
}

static bool isSize(double number, int64_t multiple) {
  return number >= 1 && number <= (1 << 30) && std::fmod(number, multiple) == 0;
}

/// `element` is spelled as in MLIR.
static Defect checkPart(const Encoding &encoding, size_t number, int64_t size,
                        StringRef element) {
  auto type = cast<ShapedType>(encoding.parts[number]);
  if (type.getNumElements() == size &&
      formatv("{0}", type.getElementType()).str() == element)
    return std::nullopt;
  return formatv("tensor {0} of a {1} x {2} {3} matrix must hold {4} of {5}, "
                 "but is {6}",
                 number, encoding.rows, encoding.columns, encoding.codec, size,
                 element, type);
}

//===----------------------------------------------------------------------===//
// QuIP#'s E8P12, alone or with a residual
//===----------------------------------------------------------------------===//

using Point = std::array<int, kDecodedGroup>;

/// The points with coordinates among `choices` that are `wanted`, in
/// lexicographic order.
static std::vector<Point> listPoints(ArrayRef<int> choices,
                                     function_ref<bool(const Point &)> wanted) {
  std::vector<Point> points = {Point()};
  for (size_t dim : llvm::seq(kDecodedGroup)) {
    for (Point point : std::exchange(points, {})) {
      for (int choice : choices) {
        point[dim] = choice;
        points.push_back(point);
      }
    }
  }
  llvm::erase_if(points, std::not_fn(wanted));
  return points;
}

static int getSquaredNorm(const Point &point) {
  return llvm::sum_of(llvm::map_range(point, [](int x) { return x * x; }));
}

/// Twice the points whose signs a code flips.
static std::vector<Point> getMagnitudes() {
  constexpr StringRef kOfNorm12 =
      "31113333 13113333 11313333 11133333 33313311 33313131 33311331 33313113 "
      "33311313 33311133 33133311 33133131 33131331 33133113 33131313 33131133 "
      "31333311 31333131 31331331 31333113 31331313 13331133 13333311 13333131 "
      "13331331 13333113 13331313 11331333 33113331";
  std::vector<Point> points = listPoints({1, 3, 5}, [](const Point &point) {
    return getSquaredNorm(point) <= 40;
  });
  for (StringRef digits : llvm::split(kOfNorm12, ' '))
    llvm::transform(digits, points.emplace_back().begin(),
                    [](char digit) { return digit - '0'; });
  // The lattice's coordinates have an even sum.
  for (Point &point : points)
    if (llvm::sum_of(point) % 4 != 0)
      point.back() = -point.back();
  return points;
}

/// Twice the points of the 3-bit codebook's residual.
static std::vector<Point> getResiduals() {
  std::vector<Point> points = listPoints({-2, 0, 2}, [](const Point &point) {
    return llvm::is_contained({0, 8}, getSquaredNorm(point));
  });
  llvm::append_range(points, listPoints({-1, 1}, [](const Point &point) {
                       return llvm::count(point, -1) % 2 == 0;
                     }));
  for (int dim = 0; dim < 2 * kDecodedGroup - 1; ++dim)
    points.emplace_back()[dim % kDecodedGroup] = dim < kDecodedGroup ? 4 : -4;
  return points;
}

/// A word per point, with 8 plus a coordinate in each nibble, in the order of a
/// code's sign bits: the even dimensions, then the odd ones.
static std::string printPoints(StringRef name, ArrayRef<Point> points) {
  SmallVector<std::string> words;
  for (const Point &point : points) {
    uint32_t word = 0;
    for (auto [dim, x] : llvm::enumerate(point))
      word |= static_cast<uint32_t>(8 + x) << 4 * (dim / 2 + dim % 2 * 4);
    words.push_back(formatv("{0:x}", word));
  }
  return formatv("static const u32 {0}[] = {{{1}};\n", name,
                 llvm::join(words, ", "));
}

/// A word of `Qidxs` holds four codes, for 2 rows and 16 columns, and 32 words
/// make a tile of 16 x 64. A row of the tensor has `words` words, of which the
/// first `columns / 32` continue the tiles of the row before.
static constexpr StringRef kE8pDecoder = R"(
const Index row = group / (columns / 8), inRow = group % (columns / 8);
const auto getE8p = [&](Index firstWord, auto &point) {
  const Index tiled = (row / 16 * (columns / 64) + inRow / 8) * 32 + row % 16 / 2 * 4 + inRow % 8 / 2;
  const u64 word = p0[tiled + tiled / (columns / 32) * (words - columns / 32) + firstWord];
  const u32 slot = row % 2 + inRow % 2 * 2, signs = u32(word >> 32) >> slot & 0x11111111;
  const u32 parity = signs * 0x11111111 >> 28 & 1;
  // 8 + x becomes 8 - x, for an odd x, by flipping three bits.
  setNibbles(point, magnitudes[u32(word) >> slot * 8 & 255] ^ (signs ^ parity) * 14, parity ? -0.25f : 0.25f);
};
)";

template <int Bits>
static Defect checkE8p(const Encoding &encoding) {
  if (Defect defect = checkCounts(encoding, 1, Bits == 2 ? 0 : 1))
    return defect;
  if (encoding.rows % 16 != 0 || encoding.columns % 64 != 0)
    return formatv("{0} needs whole tiles of 16 x 64, not {1} x {2}",
                   encoding.codec, encoding.rows, encoding.columns);
  if (Bits > 2 && !std::isnormal(encoding.numbers[0]))
    return "the residual's divisor must be finite and not 0";
  return checkPart(encoding, 0, encoding.rows * encoding.columns / 64 * Bits,
                   "i64");
}

template <int Bits>
static std::string printE8p(const Encoding &encoding) {
  static const std::string magnitudes =
      printPoints("magnitudes", getMagnitudes());
  std::string text =
      magnitudes +
      formatv("constexpr Index columns = {0}, words = columns / 64 * {1};",
              encoding.columns, Bits)
          .str() +
      kE8pDecoder.str();
  if (Bits == 2)
    return text + "getE8p(0, values);\n";
  static const std::string residuals = printPoints("residuals", getResiduals());
  text += "float first[8], point[8];\ngetE8p(0, first);\n";
  text += Bits == 4
              ? "getE8p(columns / 32, point);\n"
              : residuals +
                    "const u64 codes = p0[row * words + columns / 32 + inRow / "
                    "8];\n"
                    "setNibbles(point, residuals[codes >> inRow % 8 * 8 & "
                    "255], 0);\n";
  return text + formatv("for (int lane = 0; lane < 8; ++lane)\n"
                        "  values[lane] = first[lane] + point[lane] * Real(1 / "
                        "{0:e17});\n",
                        encoding.numbers[0])
                    .str();
}

//===----------------------------------------------------------------------===//
// NF4, as bitsandbytes stores it
//===----------------------------------------------------------------------===//

/// A byte holds two weights, the first in its high half.
static constexpr StringRef kNf4Decoder = R"(
static const float levels[] = {-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
  -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
  0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0};
setLevels<true>(values, levels, loadWord(p0 + group * 4), scale);
)";

/// The parts are the weights and the scale of each block. Nested scales are
/// bytes, followed by their own blocks' scales, their levels and their offset.
static Defect checkNf4(const Encoding &encoding) {
  bool isNested = encoding.parts.size() > 2;
  if (Defect defect = checkCounts(encoding, isNested ? 5 : 2, isNested ? 2 : 1))
    return defect;
  if (!isSize(encoding.numbers[0], kDecodedGroup))
    return "nf4's block size must be a positive multiple of 8";
  int64_t size = encoding.rows * encoding.columns,
          blocks =
              llvm::divideCeilSigned(size, std::llround(encoding.numbers[0]));
  if (Defect defect = checkPart(encoding, 0, size / 2, "ui8"))
    return defect;
  if (!isNested)
    return checkPart(encoding, 1, blocks, "f32");
  if (!isSize(encoding.numbers[1], 1))
    return "nf4's scales need a positive block size";
  if (Defect defect = checkPart(encoding, 1, blocks, "ui8"))
    return defect;
  if (Defect defect = checkPart(encoding, 3, 256, "f32"))
    return defect;
  if (Defect defect = checkPart(encoding, 4, 1, "f32"))
    return defect;
  return checkPart(
      encoding, 2,
      llvm::divideCeilSigned(blocks, std::llround(encoding.numbers[1])), "f32");
}

static std::string printNf4(const Encoding &encoding) {
  ArrayRef<double> numbers = encoding.numbers;
  std::string scale =
      numbers.size() == 1
          ? "p1[scaled]"
          : formatv("p3[p1[scaled] & 255] * p2[scaled / {0}] + p4[0]",
                    std::llround(numbers[1]))
                .str();
  return formatv(
      "const Index scaled = group / {0};\nconst float scale = {1};{2}",
      std::llround(numbers[0]) / kDecodedGroup, scale, kNf4Decoder);
}

//===----------------------------------------------------------------------===//
// MXFP4, as gpt-oss stores it
//===----------------------------------------------------------------------===//

static constexpr int64_t kMxfp4Block = 32;

/// A byte holds two E2M1 numbers, the first in its low half. A block's scale is
/// the exponent of an f32.
static constexpr StringRef kMxfp4Decoder = R"(
static const float levels[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
const u32 exponent = p1[group / 4] & 255;
const Real scale = floatOfBits(exponent == 0 ? 1 << 22 : exponent << 23);
setLevels<false>(values, levels, loadWord(p0 + group * 4), scale);
)";

static Defect checkMxfp4(const Encoding &encoding) {
  if (Defect defect = checkCounts(encoding, 2, 0))
    return defect;
  if (encoding.columns % kMxfp4Block != 0)
    return formatv("mxfp4 needs rows of whole blocks of {0}, not of {1}",
                   kMxfp4Block, encoding.columns);
  int64_t size = encoding.rows * encoding.columns;
  if (Defect defect = checkPart(encoding, 0, size / 2, "ui8"))
    return defect;
  return checkPart(encoding, 1, size / kMxfp4Block, "ui8");
}

static std::string printMxfp4(const Encoding &) { return kMxfp4Decoder.str(); }

//===----------------------------------------------------------------------===//
// FP8 with a scale for each block, as DeepSeek and Qwen publish it
//===----------------------------------------------------------------------===//

/// With its exponent in an f16's, an e4m3 number is 256 times too small.
static constexpr StringRef kFp8Decoder = R"(
const Index row = group / (columns / 8), column = group % (columns / 8) * 8;
const Real scale = p1[(row / ownRows * ownBlocks + row % ownRows / blockRows) * blocksInRow + column / blockColumns];
const u32 codes[] = {loadWord(p0 + group * 8), loadWord(p0 + group * 8 + 4)};
for (int lane = 0; lane < 8; ++lane) {
  const u32 code = codes[lane / 4] >> lane % 4 * 8, size = code & 127;
  values[lane] = unpack(f16{(unsigned short)((code & 128) << 8 | (size == 127 ? 255 : size) << 7)}) * 256 * scale;
}
)";

namespace {
/// The matrix is a stack of ones with `ownRows` rows, each of which may end in
/// partial blocks.
struct Fp8Blocks {
  explicit Fp8Blocks(const Encoding &encoding)
      : rows(std::llround(encoding.numbers[0])),
        columns(std::llround(encoding.numbers[1])),
        ownRows(std::llround(encoding.numbers[2])),
        ownBlocks(llvm::divideCeilSigned(ownRows, rows)),
        inRow(llvm::divideCeilSigned(encoding.columns, columns)) {}

  int64_t rows, columns, ownRows, ownBlocks, inRow;
};
} // namespace

static Defect checkFp8(const Encoding &encoding) {
  if (Defect defect = checkCounts(encoding, 2, 3))
    return defect;
  ArrayRef<double> numbers = encoding.numbers;
  if (!isSize(numbers[0], 1) || !isSize(numbers[1], kDecodedGroup) ||
      encoding.columns % kDecodedGroup != 0)
    return "fp8_blocks needs blocks and rows of a positive multiple of 8 "
           "columns";
  if (!isSize(numbers[2], 1) || encoding.rows % std::llround(numbers[2]) != 0)
    return formatv("{0} rows are no stack of matrices with {1}", encoding.rows,
                   numbers[2]);
  Fp8Blocks blocks(encoding);
  if (Defect defect =
          checkPart(encoding, 0, encoding.rows * encoding.columns, "ui8"))
    return defect;
  return checkPart(
      encoding, 1,
      encoding.rows / blocks.ownRows * blocks.ownBlocks * blocks.inRow, "f32");
}

static std::string printFp8(const Encoding &encoding) {
  Fp8Blocks blocks(encoding);
  // Weights of different heights then have the same text.
  if (blocks.ownRows % blocks.rows == 0)
    std::tie(blocks.ownRows, blocks.ownBlocks) = std::pair(blocks.rows, 1);
  return formatv("constexpr Index columns = {0}, blockRows = {1}, blockColumns "
                 "= {2}, ownRows = {3}, ownBlocks = {4}, blocksInRow = {5};{6}",
                 encoding.columns, blocks.rows, blocks.columns, blocks.ownRows,
                 blocks.ownBlocks, blocks.inRow, kFp8Decoder);
}

//===----------------------------------------------------------------------===//
// All codecs
//===----------------------------------------------------------------------===//

namespace {
struct Codec {
  StringRef name;
  Defect (*check)(const Encoding &);
  std::string (*print)(const Encoding &);
  std::optional<Grid> grid = {};
};
} // namespace

static constexpr std::array kCodecs = {
    Codec{"e8p12", checkE8p<2>, printE8p<2>, Grid{-2.75, 0.5, 12}},
    Codec{"e8p12rvq3b", checkE8p<3>, printE8p<3>},
    Codec{"e8p12rvq4b", checkE8p<4>, printE8p<4>},
    Codec{"fp8_blocks", checkFp8, printFp8},
    Codec{"mxfp4", checkMxfp4, printMxfp4},
    Codec{"nf4", checkNf4, printNf4}};

static const Codec *findCodec(StringRef name) {
  return llvm::find_if(kCodecs,
                       [&](const Codec &codec) { return codec.name == name; });
}

Defect quip::findDefect(const Encoding &encoding) {
  const Codec *codec = findCodec(encoding.codec);
  if (codec == kCodecs.end())
    return formatv("there is no codec named '{0}'", encoding.codec);
  if (encoding.rows * encoding.columns % kDecodedGroup != 0)
    return formatv("the size of a {0} x {1} matrix is not a multiple of {2}",
                   encoding.rows, encoding.columns, kDecodedGroup);
  return codec->check(encoding);
}

std::string quip::printDecoder(const Encoding &encoding) {
  return findCodec(encoding.codec)->print(encoding);
}

std::optional<Grid> quip::findGrid(StringRef codec) {
  return findCodec(codec)->grid;
}
