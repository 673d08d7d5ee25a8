// Transposes 8-bit matrices on the CPU, and decodes weights to them. The
// prelude and Fp8Arguments.h come first.

namespace quipc::fp8 {

/// As rounding to f16 does with all that e4m3 tells from zero, but faster.
QUIP_FUNCTION float keepElevenBits(float x) {
  float split = x * (0x1p13F + 1);
  return split - (split - x);
}

inline void transpose(const Transposition &problem, unsigned block) {
  Tile tile =
      findTile(block, problem.places, problem.columns, transposedColumns);
  auto [begin, end] = problem.findRange(tile.row);
  int top = tile.row * tileRows,
      height = Min::of(problem.places - top, tileRows),
      width = Min::of(problem.columns - tile.left, transposedColumns);
  e4m3 turned[transposedColumns][tileRows + vectorBytes] = {};
  for (int at = 0; at < Min::of(end - begin, height); ++at) {
    int row = problem.getRow(begin + at);
    const e4m3 *source =
        static_cast<const e4m3 *>(problem.input) +
        (tile.matrix * problem.rows + row / problem.share) * problem.columns +
        tile.left;
    if (!problem.factors) {
      for (int column = 0; column < width; ++column)
        turned[column][at] = source[column];
      continue;
    }
    float factor = roundToF16(problem.factors[row]);
    e4m3 scaled[transposedColumns];
#pragma omp simd
    for (int column = 0; column < width; ++column)
      pack(scaled[column], keepElevenBits(unpack(source[column]) * factor));
    for (int column = 0; column < width; ++column)
      turned[column][at] = scaled[column];
  }
  for (int column = 0; column < width; ++column)
    __builtin_memcpy(static_cast<e4m3 *>(problem.result) +
                         (tile.matrix * problem.columns + tile.left + column) *
                             problem.places +
                         top,
                     turned[column], height);
}

template <int Rows, int Columns, bool IsTransposed, typename Decoder>
void decode(e4m3 *result, unsigned block, Decoder decodeGroup) {
  Tile tile = findTile(block, Rows, Columns, decodedColumns);
  int top = tile.row * tileRows;
  for (int row = top; row < Min::of(top + tileRows, Rows); ++row)
    for (int left = tile.left;
         left < Min::of(tile.left + decodedColumns, Columns); left += 8) {
      i64 first = (tile.matrix * Rows + row) * Columns + left;
      float values[8];
      decodeGroup(first / 8, values);
      for (int at = 0; at < 8; ++at)
        pack(result[IsTransposed
                        ? (tile.matrix * Columns + left + at) * Rows + row
                        : first + at],
             values[at]);
    }
}

} // namespace quipc::fp8
