// `quip.argsort` as a merge sort, on any target. Level l merges runs of 2^l
// positions, and a thread writes one piece of the merged run.

#ifndef QUIPC_KERNELS_SORT_H
#define QUIPC_KERNELS_SORT_H

namespace quipc::sorting {

using Position = long long;

constexpr int pieceSize = 8, threads = 256;
/// Up to here, runs stay within the pieces of one block.
constexpr int levelsInBlock = 11;
static_assert(1 << levelsInBlock == pieceSize * threads);

struct Problem {
  const void *keys;
  /// The result and the workspace. Levels write them in turn.
  Position *orders[2];
  Position rows, size;
  int levels;
  /// Unnamed, these bytes would differ from one compile to the next.
  int padding = 0;
};

struct Arguments {
  Problem problem;
  /// It divides a block's threads, or is a multiple of them.
  Position threadsOfRow;
  int firstLevel, endLevel;
};

constexpr Position least(Position a, Position b) { return a < b ? a : b; }

template <typename Key>
constexpr bool isLess(Key a, Key b) {
  // NOLINTNEXTLINE(misc-redundant-expression): NaN comes last.
  return a < b || (a == a && b != b);
}

/// Writes the places from `place` on of one row's order after that level.
template <typename Key, bool Descends>
void mergePiece(const Problem &problem, Position row, int level,
                Position place) {
  Position size = problem.size, run = Position{1} << level;
  const Key *keys = static_cast<const Key *>(problem.keys) + row * size;
  const Position *from =
      problem.orders[(problem.levels - level) % 2] + row * size;
  Position *to = problem.orders[(problem.levels - level - 1) % 2] + row * size;
  auto read = [&](Position at) { return level == 0 ? at : from[at]; };
  auto overtakes = [&](Position right, Position left) {
    Key later = keys[read(right)], earlier = keys[read(left)];
    return Descends ? isLess(earlier, later) : isLess(later, earlier);
  };

  for (Position last = least(place + pieceSize, size); place < last;) {
    Position begin = place & -(2 * run), middle = least(begin + run, size),
             end = least(middle + run, size);
    // Bisects for how much of the left run the earlier places have taken.
    Position left = place - least(place - begin, end - middle);
    for (Position most = least(place, middle); left < most;) {
      Position guess = (left + most) / 2;
      if (overtakes(middle + place - guess - 1, guess))
        most = guess;
      else
        left = guess + 1;
    }
    for (Position right = middle + place - left; place < least(last, end);
         ++place) {
      bool isRight = left == middle || (right < end && overtakes(right, left));
      to[place] = read(isRight ? right++ : left++);
    }
  }
}

#ifdef __CUDA_ARCH__
template <typename Key, bool Descends>
void mergeLevels(const Arguments &args) {
  Position thread = Position{blockIdx.x} * threads + threadIdx.x,
           row = thread / args.threadsOfRow;
  for (int level = args.firstLevel; level < args.endLevel; ++level) {
    if (row < args.problem.rows)
      mergePiece<Key, Descends>(args.problem, row, level,
                                thread % args.threadsOfRow * pieceSize);
    __syncthreads();
  }
}
#else
template <typename Key, bool Descends>
void sortRow(const Problem &problem, Position row) {
  for (int level = 0; level < problem.levels; ++level)
    for (Position place = 0; place < problem.size; place += pieceSize)
      mergePiece<Key, Descends>(problem, row, level, place);
}
#endif

} // namespace quipc::sorting

#endif // QUIPC_KERNELS_SORT_H
