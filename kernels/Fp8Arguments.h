// What lib/Providers passes to the kernels that make 8-bit operands, on any
// target.

#ifndef QUIPC_KERNELS_FP8ARGUMENTS_H
#define QUIPC_KERNELS_FP8ARGUMENTS_H

namespace quipc::fp8 {

/// A block of either kernel takes a tile of its input.
constexpr int tileRows = 128, threads = 128, chunksInTile = threads / 32;
constexpr int transposedColumns = 256, decodedColumns = 64;
/// The rows of every 8-bit matrix are a multiple of this long.
constexpr int vectorBytes = 16;

/// In a transposed copy of routed rows, each group starts a tile. This leaves
/// it room without knowing the sizes of the groups before.
constexpr int findFirstTile(int group, int firstPlace) {
  return firstPlace / tileRows + group;
}

/// result[matrix][column][place] = input[matrix][row][column] × factors[row],
/// or zero for a place without a row.
struct Transposition {
  const void *input;
  /// Null, or at most 1. They are applied in f16.
  const float *factors;
  /// As `quip.sort_rows` gives it. Null if each row's place is its number.
  const int *table;
  void *result;
  /// This many adjacent rows are one in the input.
  int share;
  int groups, rows, columns, places;

  /// The positions in the order of the rows that one tile has.
  struct Range {
    int begin, end;
  };

  constexpr Range findRange(int tile) const {
    if (!table)
      return {tile * tileRows, rows};
    int group = 0;
    for (int beyond = groups; beyond - group > 1;) {
      int middle = (group + beyond) / 2;
      (findFirstTile(middle, table[middle]) <= tile ? group : beyond) = middle;
    }
    return {table[group] +
                (tile - findFirstTile(group, table[group])) * tileRows,
            table[group + 1]};
  }
  constexpr int getRow(int position) const {
    return table ? table[groups + 1 + position] : position;
  }
};

/// Blocks are numbered by matrix, then by rows, then by columns.
struct Tile {
  long long matrix;
  int row, left;
};

constexpr Tile findTile(unsigned block, int rows, int columns,
                        int tileColumns) {
  unsigned across = (columns + tileColumns - 1) / tileColumns,
           down = (rows + tileRows - 1) / tileRows;
  return {block / across / down, static_cast<int>(block / across % down),
          static_cast<int>(block % across) * tileColumns};
}

} // namespace quipc::fp8

#endif // QUIPC_KERNELS_FP8ARGUMENTS_H
