
// Reads a row from the second half of `row`, and leaves its transform in the first.
// Bit `i * Order + j` of `signs` says that the dense factor is negative there.
template <int Size, int Order, typename Real> void transformRow(Real *row, const u32 *signs, Real scale) {
  constexpr int kPiece = Size / Order;
  Real *input = row + Size;
  for (int distance = 1; distance < kPiece; distance *= 2)
    for (Real *low = input; low < input + Size; low += 2 * distance)
#pragma omp simd
      for (int i = 0; i < distance; ++i) {
        Real x = low[i], y = low[i + distance];
        low[i] = x + y;
        low[i + distance] = x - y;
      }
  for (int piece = 0; piece < Order; ++piece) {
    Real *sums = row + piece * kPiece;
    for (int i = 0; i < kPiece; ++i)
      sums[i] = 0;
    for (int other = 0, bit = piece * Order; other < Order; ++other, ++bit) {
      Real entry = signs[bit / 32] >> bit % 32 & 1 ? -scale : scale;
#pragma omp simd
      for (int i = 0; i < kPiece; ++i)
        sums[i] += entry * input[other * kPiece + i];
    }
  }
}
